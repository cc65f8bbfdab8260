import type { LockNode } from './names.js';

/** A node in the queue, and what this process knows about it. */
export interface Place<T> {
  readonly node: LockNode;
  /** Set if the node is this process's. */
  readonly ticket: T | undefined;
  /** Whether the node was there when a watch was set on it, which has not fired since. */
  watched: boolean;
  /** For a hold: until when it is known to last, on the monotonic clock. */
  lasts: number;
}

/** Where the first waiters of this process stand. Those behind them are blocked for as long as `blockers` are there. */
export interface Survey<T> {
  /** Waiters that all the known nodes ahead allow. */
  readonly free: Place<T>[];
  /** The first waiter that they don't. */
  readonly blocked: Place<T> | undefined;
  /** Until one of these goes, no other waiter becomes free. */
  readonly blockers: Place<T>[];
  /** Every place up to the last waiter that was looked at. */
  readonly passed: Place<T>[];
}

/** Follows the queue discipline along a queue, one node after another. */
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

  pass(place: P): void {
    this.passed.push(place);
    if (place.node.kind !== 'shared') this.#lastNotShared = place;
    if (place.node.kind !== 'limited') this.#lastNotLimited = place;
  }
}

/**
 * What this process knows of one lock's queue, in order. A new request goes to the back, so one listing serves every
 * waiter that it shows: of the nodes ahead of them some may have gone since, but only a hold can have been added.
 */
export class KnownQueue<T> {
  /** Every request up to this sequence number is here, unless it has gone. */
  completeTo = -1;
  #places = new Map<string, Place<T>>();
  #highestLimit = 1;

  get size(): number {
    return this.#places.size;
  }

  get(name: string): Place<T> | undefined {
    return this.#places.get(name);
  }

  /** Adds a node that this process has just created. */
  append(node: LockNode, ticket: T): void {
    if (node.sequence === this.completeTo + 1) this.completeTo++;
    this.#add({ node, ticket, watched: false, lasts: 0 });
  }

  /** Takes in a listing. */
  replace(nodes: readonly LockNode[], ticketOf: (node: LockNode) => T | undefined): void {
    const known = this.#places;
    this.clear();
    for (const node of nodes)
      this.#add(known.get(node.name) ?? { node, ticket: ticketOf(node), watched: false, lasts: 0 });
    this.completeTo = nodes.at(-1)?.sequence ?? -1;
  }

  remove(name: string): void {
    this.#places.delete(name);
  }

  clear(): void {
    this.#places = new Map();
    this.completeTo = -1;
    this.#highestLimit = 1;
  }

  /** A new connection has no watches, and has missed whatever happened meanwhile. */
  forgetWatches(): void {
    for (const place of this.#places.values()) place.watched = false;
    this.completeTo = -1;
  }

  /** Looks no further than it has to, so a long queue costs no more than a short one. */
  survey(waiting: ReadonlySet<T>): Survey<T> {
    const discipline = new Discipline<Place<T>>();
    const free: Place<T>[] = [];
    const blockers: Place<T>[] = [];
    let blocked: Place<T> | undefined;
    let blockedLimit = 0;
    let unseen = waiting.size;
    for (const place of this.#places.values()) {
      const { node, ticket } = place;
      const waits = ticket !== undefined && waiting.has(ticket);
      const ahead = waits && node.limit > blockedLimit ? discipline.blockersOf(node) : undefined;
      discipline.pass(place);
      if (ahead?.length === 0) free.push(place);
      else if (ahead) {
        blocked ??= place;
        blockedLimit = node.limit;
        for (const blocker of ahead) blockers.push(blocker);
        // Only a request with a higher limit can pass one that is blocked, and only one that is blocked by its limit.
        if (ahead.length === 1 || blockedLimit >= this.#highestLimit) break;
      }
      if (waits && --unseen === 0) break;
    }
    return { free, blocked, blockers, passed: discipline.passed };
  }

  #add(place: Place<T>): void {
    this.#places.set(place.node.name, place);
    if (place.ticket) this.#highestLimit = Math.max(this.#highestLimit, place.node.limit);
  }
}
