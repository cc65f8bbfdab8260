import type { LockNode } from '../names.js';
import type { ZooKeeperTicket } from './ticket.js';

/** Walks along a queue, one node after another, and tells which of the nodes ahead block the next one. */
export class Discipline<P extends { readonly node: LockNode }> {
  readonly passed: P[] = [];
  #lastNotShared: P | undefined;
  #lastNotLimited: P | undefined;

  /** The nearest of the nodes passed that between them block `node`; none if it is granted. */
  blockersOf({ kind, limit }: LockNode): P[] {
    const rival =
      kind === 'exclusive' ? this.passed.at(-1) : kind === 'shared' ? this.#lastNotShared : this.#lastNotLimited;
    if (rival) return [rival];
    return kind === 'limited' && this.passed.length >= limit ? this.passed.slice(-limit) : [];
  }

  pass(entry: P): void {
    this.passed.push(entry);
    if (entry.node.kind !== 'shared') this.#lastNotShared = entry;
    if (entry.node.kind !== 'limited') this.#lastNotLimited = entry;
  }
}

/** A node in the queue, and what this process knows about it. */
export interface KnownNode {
  readonly node: LockNode;
  /** Set if the node is this process's. */
  readonly ticket: ZooKeeperTicket | undefined;
  /** Whether the node was there when a watch was set on it, which has not fired since. */
  watched: boolean;
  /** For a hold: until when it is known to last, on the monotonic clock. */
  lasts: number;
}

/** Where the first waiters of this process stand. Those behind them are blocked for as long as `blockers` are there. */
export interface Survey {
  /** Waiters that all the known nodes ahead allow. */
  readonly free: KnownNode[];
  /** The first waiter that they don't. */
  readonly blocked: KnownNode | undefined;
  /** Until one of these goes, no other waiter becomes free. */
  readonly blockers: KnownNode[];
  /** Every node up to the last waiter that the survey reached. */
  readonly passed: KnownNode[];
}

/**
 * What this process knows of one lock's queue, in order. A new request goes to the back, so one listing serves every
 * waiter that it shows: of the nodes ahead of them some may have gone since, but only a hold can have been added.
 */
export class KnownQueue {
  /** Every request up to this sequence number is here, unless it has gone. */
  completeTo = -1;
  /** By name. */
  nodes = new Map<string, KnownNode>();
  #highestLimit = 1;

  /** Adds a node that this process has just created. */
  append(node: LockNode, ticket: ZooKeeperTicket): void {
    if (node.sequence === this.completeTo + 1) this.completeTo++;
    this.#add({ node, ticket, watched: false, lasts: 0 });
  }

  /** Takes in a listing. Our own nodes are known from their creation, so any new one is another's. */
  replace(nodes: readonly LockNode[]): void {
    const before = this.nodes;
    this.clear();
    for (const node of nodes) this.#add(before.get(node.name) ?? { node, ticket: undefined, watched: false, lasts: 0 });
    this.completeTo = nodes.at(-1)?.sequence ?? -1;
  }

  clear(): void {
    this.nodes = new Map();
    this.completeTo = -1;
    this.#highestLimit = 1;
  }

  /** A new connection has no watches, and has missed whatever happened meanwhile. */
  forgetWatches(): void {
    for (const known of this.nodes.values()) known.watched = false;
    this.completeTo = -1;
  }

  /** Stops at the first waiter that nobody can pass, so a long queue costs no more than a short one. */
  survey(waiting: ReadonlySet<ZooKeeperTicket>): Survey {
    const discipline = new Discipline<KnownNode>();
    const free: KnownNode[] = [];
    const blockers: KnownNode[] = [];
    let blocked: KnownNode | undefined;
    let blockedLimit = 0;
    let unseen = waiting.size;
    for (const known of this.nodes.values()) {
      const { node, ticket } = known;
      const waits = ticket !== undefined && waiting.has(ticket);
      const ahead = waits && node.limit > blockedLimit ? discipline.blockersOf(node) : undefined;
      discipline.pass(known);
      if (ahead?.length === 0) free.push(known);
      else if (ahead) {
        blocked ??= known;
        blockedLimit = node.limit;
        for (const blocker of ahead) blockers.push(blocker);
        // Only a request with a higher limit can pass one that is blocked, and only one that is blocked by its limit.
        if (ahead.length === 1 || blockedLimit >= this.#highestLimit) break;
      }
      if (waits && --unseen === 0) break;
    }
    return { free, blocked, blockers, passed: discipline.passed };
  }

  #add(known: KnownNode): void {
    this.nodes.set(known.node.name, known);
    if (known.ticket) this.#highestLimit = Math.max(this.#highestLimit, known.node.limit);
  }
}
