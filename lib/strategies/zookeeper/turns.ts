import type { BackendUnavailableError } from '../../errors.js';
import { type Connection, NO_NODE, OK, type Stat } from './connection.js';
import type { Holds } from './holds.js';
import { KnownQueue, type Place, type Survey } from './known-queue.js';
import type { LoneNodes } from './lone-nodes.js';
import { type LockNode, parseQueue } from './names.js';
import type { Session } from './session.js';
import type { ZooKeeperTicket } from './ticket.js';

/** Asking after one node costs about as much as listing this many. */
const NAMES_PER_REQUEST = 32;

/** A lock that is released within so many milliseconds may never need a watch. */
const WATCH_DELAY = 50;

/** What `Turns` needs of the queue that it serves. */
export interface Membership {
  readonly path: string;
  /** Undefined while no request should be made. */
  readonly connection: Connection | undefined;
  /** Sets a listing against this process's tickets, and returns the names that count. */
  reconcile(names: string[]): string[];
  ticketOf(node: LockNode): ZooKeeperTicket | undefined;
  vanished(ticket: ZooKeeperTicket): void;
  refused(error: BackendUnavailableError): void;
}

export interface TurnsContext {
  readonly session: Session;
  readonly holds: Holds;
  readonly loneNodes: LoneNodes;
}

type OwnPlace = Place<ZooKeeperTicket>;

/**
 * Works out when it is the turn of this process's waiters for one key. Only the first waiter that is blocked watches
 * anything, and then only the nodes that block it.
 *
 * A waiter is granted when the line is complete up to it, the nodes ahead allow it, no node of another process has gone
 * since we last looked for holds, and its own node is known to be there.
 */
export class Turns {
  readonly #known = new KnownQueue<ZooKeeperTicket>();
  readonly #waiting = new Set<ZooKeeperTicket>();
  /** Waiters that have yet to hear `busy`. */
  #unanswered: ZooKeeperTicket[] = [];
  /** Requests whose replies the next decision waits for. */
  #reading = 0;
  /** Another process's node has gone: more may have, and it may have left a hold. */
  #doubt = false;
  #justListed = false;
  /** Of the lock's own node at the last listing. Every hold raises it. */
  #version = -1;
  /** Our first blocked waiter, once its watches are set. Until they fire, who comes and goes behind it changes nothing. */
  #settled: LockNode | undefined;
  #scheduled = false;
  #holdTimer: NodeJS.Timeout | undefined;
  #watchTimer: NodeJS.Timeout | undefined;

  constructor(
    private readonly queue: Membership,
    private readonly context: TurnsContext,
  ) {}

  join(ticket: ZooKeeperTicket, node: LockNode): void {
    this.#known.append(node, ticket);
    this.#waiting.add(ticket);
    this.#unanswered.push(ticket);
    if (this.#settled && node.limit <= this.#settled.limit) this.#answerBusy(Infinity);
    else this.schedule();
  }

  /** Our next waiter needn't wait for the node's deletion: until then it only keeps other processes out. */
  leave(ticket: ZooKeeperTicket, node: LockNode): void {
    this.#stopWaiting(ticket);
    this.#known.remove(node.name);
    if (!this.#settled || node.sequence <= this.#settled.sequence) this.schedule();
  }

  /** With no node of ours in it, the lock's path may be removed, and its sequence numbers start again. */
  reset(): void {
    this.#known.clear();
    this.#unanswered = [];
    clearTimeout(this.#holdTimer);
    clearTimeout(this.#watchTimer);
  }

  /** Has the queue listed again before the next grant. */
  distrust(): void {
    this.#known.completeTo = -1;
  }

  /** The waiters were told of a failure, so they are told again once it is plain contention. */
  failed(): void {
    this.#unanswered = [...this.#waiting];
  }

  connected(): void {
    this.#reading = 0;
    this.#known.forgetWatches();
  }

  /**
   * Watches the node of that name, if there is one, and reads the token of one that is ours. Our own is watched from about
   * the time of its grant, so that a holder hears at once if someone deletes it.
   */
  watch(connection: Connection, name: string): void {
    this.#reading++;
    connection.get(`${this.queue.path}/${name}`, true, (code, stat) => {
      const place = this.#known.get(name);
      if (!this.#answered(code) || !place) return;
      if (code === NO_NODE) return this.#gone(place);
      place.watched = true;
      if (place.ticket) place.ticket.token = stat.czxid;
    });
  }

  watched(name: string, deleted: boolean): void {
    const place = this.#known.get(name);
    if (!place) return;
    place.watched = false;
    if (deleted) this.#gone(place);
    else if (place.ticket && this.context.session.connection)
      this.watch(this.context.session.connection, place.node.name);
    this.schedule();
  }

  /** `created` is a ticket whose create was the request just before this one. */
  list(connection: Connection, created?: ZooKeeperTicket): void {
    this.#reading++;
    connection.list(this.queue.path, (code, names, stat) => {
      if (!this.#answered(code)) return;
      const nodes = parseQueue(this.queue.reconcile(code === OK ? names : []));
      this.#known.replace(nodes, (node) => this.queue.ticketOf(node));
      if (!nodes.some((node) => this.queue.ticketOf(node))) this.#known.clear();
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
    queueMicrotask(() => {
      this.#scheduled = false;
      this.#settled = undefined;
      const { connection } = this.queue;
      if (connection && this.#reading === 0 && this.#waiting.size > 0) this.#decide(connection);
      this.#justListed = false;
    });
  }

  #decide(connection: Connection): void {
    const survey = this.#known.survey(this.#waiting);
    const { free, blocked, blockers } = survey;
    const { completeTo } = this.#known;
    const listed = (place: OwnPlace): boolean => place.node.sequence <= completeTo;
    const foreign = blockers.filter((place) => !place.ticket);
    const holds = foreign.filter((place) => place.node.until !== undefined);
    const unwatched = foreign.filter((place) => !place.watched);

    if (free[0] && listed(free[0]) && !this.#doubt) {
      for (const place of free.filter(listed)) {
        if (place.watched) this.#grant(place.ticket!);
        else this.watch(connection, place.node.name);
      }
      return this.schedule();
    }
    if (free[0] ? !listed(free[0]) : foreign.length > 0 && !listed(blocked!)) return this.list(connection);
    if (free[0] || (this.#doubt && unwatched.length > 0)) return this.#refresh(connection, survey);

    const unchecked = holds.filter((place) => place.lasts <= performance.now());
    if (unwatched.length === 0 && unchecked.length === 0) this.#answerBusy(Infinity);
    // A listing shows as well as a watch that the blockers are there, and who tries once then needs no watch.
    else if (this.#justListed && unchecked.length === 0) this.#answerBusy(completeTo);
    if (!this.#waiting.has(blocked!.ticket!)) return this.schedule();

    if (unwatched.length + holds.length === 0 && survey.passed.at(-1) === blocked) this.#settled = blocked!.node;
    for (const place of unwatched) this.watch(connection, place.node.name);
    for (const place of unchecked) this.#checkHold(connection, place);
    // Behind our own nodes alone, so get ready to take over with no round trip.
    if (foreign.length === 0 && !blocked!.watched) this.watch(connection, blocked!.node.name);
    clearTimeout(this.#holdTimer);
    if (holds.length > unchecked.length) {
      const end = Math.min(...holds.map((place) => place.lasts));
      this.#holdTimer = setTimeout(() => this.schedule(), Math.min(end - performance.now() + 1, 2 ** 31 - 1));
    }
  }

  #grant(ticket: ZooKeeperTicket): void {
    if (!this.#waiting.has(ticket)) return;
    this.#stopWaiting(ticket);
    ticket.state = 'granted';
    this.context.session.extend(ticket);
  }

  #alone(ticket: ZooKeeperTicket, stat: Stat): void {
    const node = ticket.node!;
    const token = this.context.loneNodes.tokenOf(this.queue.path, node, stat);
    if (token === undefined) return;
    ticket.token = token;
    this.#watchTimer = setTimeout(() => {
      const { connection } = this.context.session;
      if (connection && this.#known.get(node.name)) this.watch(connection, node.name);
    }, WATCH_DELAY);
    this.#grant(ticket);
  }

  #stopWaiting(ticket: ZooKeeperTicket): void {
    this.#waiting.delete(ticket);
    // A key that is never free and never busy, as under a flow of readers, mustn't collect them.
    if (this.#unanswered.length > 2 * this.#waiting.size) {
      this.#unanswered = this.#unanswered.filter((other) => this.#waiting.has(other));
    }
  }

  #answerBusy(upTo: number): void {
    const tickets = this.#unanswered;
    this.#unanswered = [];
    for (const ticket of tickets) {
      if (!this.#waiting.has(ticket)) continue;
      if (ticket.node!.sequence > upTo) this.#unanswered.push(ticket);
      else {
        if (!ticket.waits) this.#waiting.delete(ticket);
        ticket.observer?.busy();
      }
    }
  }

  /** Learns in one round trip which nodes ahead are left, whether there is a new hold, and that our own node is there. */
  #refresh(connection: Connection, { free, blocked, passed }: Survey<ZooKeeperTicket>): void {
    const first = free[0] ?? blocked!;
    if (!first.watched) this.watch(connection, first.node.name);
    const ahead = passed.filter((place) => !place.ticket);
    if ((ahead.length + 1) * NAMES_PER_REQUEST > this.#known.size) return this.list(connection);

    this.#reading += ahead.length + 1;
    for (const place of ahead) {
      connection.stat(this.#pathOf(place), (code) => this.#answered(code) && code === NO_NODE && this.#gone(place));
    }
    // Last, because a holder raises the version before its node goes.
    connection.stat(this.queue.path, (code, stat) => {
      if (!this.#answered(code)) return;
      if (code === OK && stat.version === this.#version) this.#doubt = false;
      else this.distrust();
    });
  }

  /** A hold that is over is deleted, and its watch then tells us so. */
  #checkHold(connection: Connection, place: OwnPlace): void {
    this.#reading++;
    void this.context.holds
      .remaining(this.#pathOf(place), place.node.until!)
      .then(
        (left) => void (place.lasts = performance.now() + left),
        (error: BackendUnavailableError) => connection.open && this.queue.refused(error),
      )
      .then(() => connection.open && this.#answered(OK));
  }

  #gone(place: OwnPlace): void {
    if (this.#known.get(place.node.name) !== place) return;
    this.#known.remove(place.node.name);
    this.#doubt = true;
    if (!place.ticket) return;
    this.distrust();
    this.queue.vanished(place.ticket);
  }

  /** False for a refusal. */
  #answered(code: number): boolean {
    this.#reading--;
    this.schedule();
    if (code === OK || code === NO_NODE) return true;
    this.queue.refused(this.context.session.refusal(code, this.queue.path));
    return false;
  }

  #pathOf(place: OwnPlace): string {
    return `${this.queue.path}/${place.node.name}`;
  }
}
