import type { BackendUnavailableError } from '../../../core/errors.js';
import { type Connection, NO_NODE, OK } from '../client/connection.js';
import type { Stat } from '../client/driver.js';
import { clearTimeout, now, setTimeout, soon } from '../../shared/real-time.js';
import { type LockNode, parseData, parseQueue } from '../names.js';
import { type KnownNode, KnownQueue, type Survey } from './known-queue.js';
import type { LockPath } from './lock-path.js';
import type { TicketQueue, ZooKeeperTicket } from './ticket.js';

/** Asking after one node costs about as much as listing this many. */
const NAMES_PER_REQUEST = 32;

/** A lock that is released within so many milliseconds may never need a watch. */
const WATCH_DELAY = 50;

/** What the decider needs of the queue that it serves. */
export interface DecidedQueue extends TicketQueue {
  readonly lockPath: LockPath;
  /** Undefined while no request should be made. */
  readonly connection: Connection | undefined;
  /** Compares a listing with our tickets. It returns the names that count, which leaves out our own nodes that are leaving. */
  reconcile(names: string[]): string[];
  vanished(ticket: ZooKeeperTicket): void;
  refused(error: BackendUnavailableError): void;
}

/**
 * Works out when it is the turn of this process's waiters for one key. Only the first waiter that is blocked watches
 * anything, and then only the nodes that block it.
 *
 * A waiter is granted when the known queue is complete up to it, the nodes ahead allow it, no node of another process has gone
 * since we last checked for holds, and its own node is known to be there.
 */
export class GrantDecider {
  /** How many of our nodes are in the queue to stay. Any one keeps the server from removing the lock's path. */
  ownNodes = 0;
  readonly #known = new KnownQueue();
  /** The tickets that have a node and no grant, and those of them that have yet to hear `busy`. */
  readonly #waiters = new Set<ZooKeeperTicket>();
  readonly #untold = new Set<ZooKeeperTicket>();
  /** Requests whose replies the next decision waits for. */
  #reading = 0;
  /** Set when another process's node has gone. It may have left a hold, and more nodes may have gone with it. */
  #doubt = false;
  /** Whether the reply that led to this decision was a listing. */
  #justListed = false;
  /** The version of the lock's path at the last listing. Every hold raises it. */
  #version = -1;
  /** Our first blocked waiter, once its watches are set. Until they fire, who comes and goes behind it changes nothing. */
  #settled: LockNode | undefined;
  #scheduled = false;
  #holdTimer: NodeJS.Timeout | undefined;
  #watchTimer: NodeJS.Timeout | undefined;

  constructor(private readonly queue: DecidedQueue) {}

  join(ticket: ZooKeeperTicket, node: LockNode): void {
    this.ownNodes++;
    this.#known.append(node, ticket);
    this.#waiters.add(ticket);
    this.#untold.add(ticket);
    if (this.#settled && node.limit <= this.#settled.limit) this.#tellBusy(Infinity);
    else this.schedule();
  }

  /** Our next waiter needn't wait for the node's deletion: until then it only keeps other processes out. */
  leave(ticket: ZooKeeperTicket, node: LockNode): void {
    this.#stopWaiting(ticket);
    this.#known.nodes.delete(node.name);
    if (!this.#settled || node.sequence <= this.#settled.sequence) this.schedule();
    if (--this.ownNodes > 0) return;
    // With no node of ours in it, the lock's path may be removed, and its sequence numbers start again.
    this.#known.clear();
    this.stopTimers();
  }

  stopTimers(): void {
    clearTimeout(this.#holdTimer);
    clearTimeout(this.#watchTimer);
  }

  /** Has the queue listed again before the next grant. */
  distrust(): void {
    this.#known.completeTo = -1;
  }

  /** The waiters were told of a failure, so they are told again once it is plain contention. */
  failed(): void {
    for (const ticket of this.#waiters) this.#untold.add(ticket);
  }

  connected(): void {
    this.#reading = 0;
    this.#known.forgetWatches();
  }

  /**
   * Watches the node of that name, if there is one, and reads the token of one that is ours. Our own is watched from about
   * the time of its grant, so that a holder hears at once if someone deletes or revokes it.
   */
  watch(connection: Connection, name: string): void {
    this.#reading++;
    connection.get(`${this.queue.path}/${name}`, true, (code, stat, data) => {
      const entry = this.#known.nodes.get(name);
      if (!this.#answered(code) || !entry) return;
      if (code === NO_NODE) return this.#gone(entry);
      entry.watched = true;
      if (!entry.ticket) return;
      entry.ticket.token = stat.czxid;
      if (stat.version === 0 || !parseData(data?.toString() ?? '').revoked) return;
      this.#stopWaiting(entry.ticket);
      entry.ticket.lose('revoked');
    });
  }

  watched(name: string, deleted: boolean): void {
    const entry = this.#known.nodes.get(name);
    if (!entry) return;
    entry.watched = false;
    if (deleted) this.#gone(entry);
    else if (entry.ticket && this.queue.session.connection) this.watch(this.queue.session.connection, entry.node.name);
    this.schedule();
  }

  /** `created` is a ticket whose create was the request just before this one. */
  list(connection: Connection, created?: ZooKeeperTicket): void {
    this.#reading++;
    connection.list(this.queue.path, (code, names, stat) => {
      if (!this.#answered(code)) return;
      const nodes = parseQueue(this.queue.reconcile(code === OK ? names : []));
      this.#known.replace(this.ownNodes > 0 ? nodes : []);
      this.#version = code === OK ? stat.version : -1;
      this.#doubt = false;
      this.#justListed = true;
      if (created?.node && nodes[0]?.name === created.node.name && names.length === 1) this.#alone(created, stat);
    });
  }

  /** Decides in a microtask: after the reply at hand and whatever observers did about it, and before the next reply. */
  schedule(): void {
    if (this.#scheduled) return;
    this.#scheduled = true;
    soon(() => {
      this.#scheduled = false;
      this.#settled = undefined;
      const { connection } = this.queue;
      if (connection && this.#reading === 0 && this.#waiters.size > 0) this.#decide(connection);
      this.#justListed = false;
    });
  }

  #decide(connection: Connection): void {
    const survey = this.#known.survey(this.#waiters);
    const [first] = survey.free;
    if (!first) return this.#keepWaiting(connection, survey);
    const { completeTo } = this.#known;
    if (first.node.sequence > completeTo) return this.list(connection);
    if (this.#doubt) return this.#refresh(connection, survey);
    for (const { node, ticket, watched } of survey.free) {
      if (node.sequence > completeTo) break;
      // The read that sets the watch shows that the node is there, and gives its token.
      if (watched) this.#grant(ticket!);
      else this.watch(connection, node.name);
    }
    this.schedule();
  }

  /** Makes sure that the first waiter's blockers are there, tells the waiters so, and arranges to hear when the blockers go. */
  #keepWaiting(connection: Connection, survey: Survey): void {
    const blocked = survey.blocked!;
    const { completeTo } = this.#known;
    const foreign = survey.blockers.filter((entry) => !entry.ticket);
    const unwatched = foreign.filter((entry) => !entry.watched);
    if (foreign.length > 0 && blocked.node.sequence > completeTo) return this.list(connection);
    if (this.#doubt && unwatched.length > 0) return this.#refresh(connection, survey);

    const holds = foreign.filter((entry) => entry.node.until !== undefined);
    const unchecked = holds.filter((entry) => entry.lasts <= now());
    if (unwatched.length === 0 && unchecked.length === 0) this.#tellBusy(Infinity);
    // A fresh listing also proves that the blockers are there, so a request that tries once needs no watch.
    else if (this.#justListed && unchecked.length === 0) this.#tellBusy(completeTo);
    if (!this.#waiters.has(blocked.ticket!)) return this.schedule();

    if (unwatched.length + holds.length === 0 && survey.passed.at(-1) === blocked) this.#settled = blocked.node;
    for (const entry of unwatched) this.watch(connection, entry.node.name);
    for (const entry of unchecked) this.#checkHold(connection, entry);
    // Only our own nodes are ahead. Watching this one now lets it take over later with no round trip.
    if (foreign.length === 0 && !blocked.watched) this.watch(connection, blocked.node.name);
    clearTimeout(this.#holdTimer);
    if (holds.length > unchecked.length) {
      const end = Math.min(...holds.map((entry) => entry.lasts));
      this.#holdTimer = setTimeout(() => this.schedule(), Math.min(end - now() + 1, 2 ** 31 - 1));
    }
  }

  /** Tells the waiters up to that sequence number that the key is busy. One that tries once then stops waiting. */
  #tellBusy(upTo: number): void {
    for (const ticket of Array.from(this.#untold)) {
      if (ticket.node!.sequence > upTo || !this.#untold.delete(ticket)) continue;
      if (!ticket.request.queue) this.#waiters.delete(ticket);
      ticket.busy();
    }
  }

  /** False if it wasn't waiting. */
  #stopWaiting(ticket: ZooKeeperTicket): boolean {
    this.#untold.delete(ticket);
    return this.#waiters.delete(ticket);
  }

  #grant(ticket: ZooKeeperTicket): void {
    if (this.#stopWaiting(ticket)) ticket.grant();
  }

  /** Grants a new node that a listing shows alone, if the listing also gives its token. */
  #alone(ticket: ZooKeeperTicket, stat: Stat): void {
    const node = ticket.node!;
    const token = this.queue.lockPath.tokenFrom(stat);
    if (token === undefined) return;
    ticket.token = token;
    this.#watchTimer = setTimeout(() => {
      const { connection } = this.queue.session;
      if (connection && this.#known.nodes.has(node.name)) this.watch(connection, node.name);
    }, WATCH_DELAY);
    this.#grant(ticket);
  }

  /** Learns in one round trip which nodes ahead are left, whether there is a new hold, and that our own node is there. */
  #refresh(connection: Connection, { free, blocked, passed }: Survey): void {
    const first = free[0] ?? blocked!;
    if (!first.watched) this.watch(connection, first.node.name);
    const ahead = passed.filter((entry) => !entry.ticket);
    if ((ahead.length + 1) * NAMES_PER_REQUEST > this.#known.nodes.size) return this.list(connection);

    this.#reading += ahead.length + 1;
    for (const entry of ahead) {
      connection.stat(this.#pathOf(entry), (code) => this.#answered(code) && code === NO_NODE && this.#gone(entry));
    }
    // This is read last, because a holder raises the version before its node goes.
    connection.stat(this.queue.path, (code, stat) => {
      if (!this.#answered(code)) return;
      if (code === OK && stat.version === this.#version) this.#doubt = false;
      else this.distrust();
    });
  }

  /** A hold that is over is deleted, and its watch then tells us so. */
  #checkHold(connection: Connection, entry: KnownNode): void {
    this.#reading++;
    void this.queue.holds
      .remaining(this.#pathOf(entry), entry.node.until!)
      .then(
        (left) => void (entry.lasts = now() + left),
        (error: BackendUnavailableError) => connection.open && this.queue.refused(error),
      )
      .then(() => connection.open && this.#answered(OK));
  }

  #gone(entry: KnownNode): void {
    if (this.#known.nodes.get(entry.node.name) !== entry) return;
    this.#known.nodes.delete(entry.node.name);
    this.#doubt = true;
    if (!entry.ticket) return;
    this.distrust();
    this.queue.vanished(entry.ticket);
  }

  /** Notes that a request has had its reply, and gives false if that was a refusal. */
  #answered(code: number): boolean {
    this.#reading--;
    this.schedule();
    if (code === OK || code === NO_NODE) return true;
    this.queue.refused(this.queue.session.refusal(code, this.queue.path));
    return false;
  }

  #pathOf(entry: KnownNode): string {
    return `${this.queue.path}/${entry.node.name}`;
  }
}
