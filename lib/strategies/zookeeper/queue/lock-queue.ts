import { randomUUID } from 'node:crypto';
import { posix } from 'node:path';
import type { BackendUnavailableError } from '../../../core/errors.js';
import { backOff } from '../../../core/server/back-off.js';
import { now, realTimer } from '../../shared/real-time.js';
import { type Connection, EPHEMERAL_SEQUENTIAL, NO_NODE, OK } from '../client/connection.js';
import type { Session } from '../client/session.js';
import type { Tree } from '../client/tree.js';
import type { Holds } from '../holds.js';
import { describeRequest, type LockNode, parseNode, requestStem } from '../names.js';
import { type DecidedQueue, GrantDecider } from './grant-decider.js';
import { IdlePaths, type LockPath } from './lock-path.js';
import { Departure, type TicketQueue, type ZooKeeperTicket } from './ticket.js';

/**
 * The paths of one session's nodes, in bytes. Ending a session writes them all in one transaction, and past 2 MiB that stops
 * every server and leaves a database that none can load (ZOOKEEPER-4306).
 */
export const SESSION_BYTES = 512 * 1024;
/**
 * A renewal or a release waits behind every create that was sent before it, so only this many may be unanswered. The core sees
 * to that for new requests, and each session for those that gathered during an outage or in a backlog.
 */
export const MAX_UNANSWERED = 128;

/** One session's queues, one for each key in which it has nodes. To them, our other sessions look like other processes. */
export class QueueSession {
  readonly idlePaths: IdlePaths;
  readonly nodeData = describeRequest();
  /** Our requests' UUIDs share this much and end in a count, so that we know our own nodes in any listing. */
  readonly #uuidStart = randomUUID().slice(0, -12);
  readonly signature = `_c_${this.#uuidStart}`;
  /** The size of the nodes that it has or may get. */
  bytes = 0;
  usedAt = now();
  /** How many more creates may be sent before one is answered, and the queues that wait for that. */
  createsLeft = MAX_UNANSWERED;
  readonly heldBack = new Set<LockQueue>();
  /** By path. */
  readonly #queues = new Map<string, LockQueue>();
  #requests = 0;

  constructor(
    readonly tree: Tree,
    /** Holds are made through the main session, whichever session has the holder's node. */
    readonly holds: Holds,
  ) {
    this.idlePaths = new IdlePaths(tree);
    tree.session
      .on('connected', (connection) => {
        // What was sent on the last connection will never be answered.
        this.createsLeft = MAX_UNANSWERED;
        this.heldBack.clear();
        this.#each((queue) => queue.connected(connection));
      })
      .on('unreachable', (error) => this.#each((queue) => queue.unreachable(error)))
      .on('expired', () => this.#each((queue) => queue.expired()))
      .on('watched', (path, deleted) => {
        const slash = path.lastIndexOf('/');
        this.#queues.get(path.slice(0, slash))?.decider.watched(path.slice(slash + 1), deleted);
      });
  }

  hasRoom(bytes: number): boolean {
    return !this.tree.session.closed && this.bytes + bytes <= SESSION_BYTES;
  }

  enter(path: string, ticket: ZooKeeperTicket): void {
    let queue = this.#queues.get(path);
    if (!queue) this.#queues.set(path, (queue = new LockQueue(this.idlePaths.take(path), this)));
    this.bytes += ticket.bytes;
    ticket.queue = queue;
    ticket.stem = requestStem(this.#uuidStart + (++this.#requests).toString(16).padStart(12, '0'), ticket.request);
    queue.enter(ticket);
  }

  createAnswered(): void {
    this.createsLeft++;
    if (this.heldBack.size === 0) return;
    for (const queue of this.heldBack) {
      if (this.createsLeft <= 0) return;
      this.heldBack.delete(queue);
      queue.send();
    }
  }

  emptied({ lockPath }: LockQueue): void {
    this.usedAt = now();
    this.#queues.delete(lockPath.path);
    this.idlePaths.add(lockPath);
  }

  /** Goes over a copy, since an observer may add a queue meanwhile. */
  #each(step: (queue: LockQueue) => void): void {
    for (const queue of Array.from(this.#queues.values())) step(queue);
  }
}

/** One session's tickets for one key. It creates and deletes their nodes, and finds them again after a disconnect. */
class LockQueue implements TicketQueue, DecidedQueue {
  readonly path: string;
  readonly session: Session;
  readonly holds: Holds;
  readonly decider = new GrantDecider(this);
  /** The tickets that are not gone yet, by their stem. */
  readonly #tickets = new Map<string, ZooKeeperTicket>();
  /** The tickets whose node has yet to be asked for, in their order. */
  readonly #unsent: ZooKeeperTicket[] = [];
  /** How many of its creates are unanswered. */
  #creating = 0;
  /** Replies to creates were lost. Nothing more is created until a listing has shown which were applied. */
  #searching = false;
  /** The server has refused a request. Only deletes are sent until the pause is over. */
  #pause: { error: BackendUnavailableError; cancel(): void } | undefined;
  #refusals = 0;

  constructor(
    readonly lockPath: LockPath,
    private readonly owner: QueueSession,
  ) {
    this.path = lockPath.path;
    this.session = owner.tree.session;
    this.holds = owner.holds;
  }

  get connection(): Connection | undefined {
    return this.#pause || this.#searching ? undefined : this.session.connection;
  }

  enter(ticket: ZooKeeperTicket): void {
    this.#tickets.set(ticket.stem, ticket);
    this.#unsent.push(ticket);
    const error = this.session.outage ?? this.#pause?.error;
    if (error) ticket.fail(error, this.session.disconnectedAt);
    else this.send();
  }

  leave(ticket: ZooKeeperTicket): Promise<'gone' | void> {
    const unsent = !ticket.leaving && !ticket.creating && !ticket.node;
    if (unsent) {
      this.#unsent.splice(this.#unsent.indexOf(ticket), 1);
      this.#forget(ticket);
    }
    if (ticket.phase === 'gone') return Promise.resolve(ticket.outcome);
    this.#withdraw(ticket);
    if (this.session.outage) return Promise.reject(this.session.outage);
    if (!ticket.departure) {
      ticket.departure = new Departure();
      this.#delete(ticket);
    }
    return ticket.departure.done;
  }

  distrust(): void {
    this.decider.distrust();
  }

  connected(connection: Connection): void {
    this.#creating = 0;
    this.decider.connected();
    for (const ticket of this.#tickets.values()) {
      if (ticket.creating) this.#searching = true;
      else if (ticket.leaving) this.#delete(ticket);
      else if (ticket.granted) this.decider.watch(connection, ticket.node!.name);
    }
    this.#resume();
  }

  unreachable(error: BackendUnavailableError): void {
    this.#endPause();
    // This may be the close, after which no timer may be left. After a reconnect, `connected` does what they were set for.
    this.decider.stopTimers();
    this.decider.failed();
    for (const ticket of Array.from(this.#tickets.values())) {
      this.#failDeparture(ticket, error);
      ticket.fail(error, this.session.disconnectedAt);
    }
  }

  expired(): void {
    this.#searching = false;
    for (const ticket of Array.from(this.#tickets.values())) {
      if (ticket.creating) this.#notCreated(ticket);
      else if (ticket.node) this.vanished(ticket);
    }
  }

  reconcile(names: string[]): string[] {
    const { signature } = this.owner;
    const own = new Map<string, ZooKeeperTicket>();
    for (const name of names.filter((name) => name.startsWith(signature))) {
      const node = parseNode(name);
      const ticket = node && this.#tickets.get(node.stem);
      if (this.#searching && ticket?.creating) this.#place(ticket, node!);
      if (ticket?.node?.name === name) own.set(name, ticket);
      // A create that the server applied after we had given up on it. Nobody else would ever delete it.
      else this.session.connection?.delete(`${this.path}/${name}`);
    }
    for (const ticket of Array.from(this.#tickets.values())) {
      if (this.#searching && ticket.creating) this.#notCreated(ticket);
      else if (ticket.node && !own.has(ticket.node.name)) this.vanished(ticket);
    }
    if (this.#searching) {
      this.#searching = false;
      // The server removes only a container that has had a child.
      if (names.length === 0 && this.#tickets.size === 0) this.session.connection?.delete(this.path);
      this.send();
    }
    return names.filter((name) => !name.startsWith(signature) || own.get(name)?.leaving === false);
  }

  vanished(ticket: ZooKeeperTicket): void {
    if (ticket.phase === 'gone') return;
    // A delete of ours on a connection that has since ended may have been applied, and would explain the missing node.
    if (ticket.granted && (ticket.deletedOn?.open ?? true)) ticket.outcome = 'gone';
    this.#forget(ticket);
    ticket.lose();
  }

  /** Tells the waiters, and tries again after a pause. */
  refused(error: BackendUnavailableError): void {
    if (this.#pause || this.#tickets.size === 0) return;
    const { minDelay, maxDelay } = this.session.context.settings;
    const cancel = realTimer(backOff(++this.#refusals, minDelay, maxDelay), () => this.#resume());
    this.#pause = { error, cancel };
    this.decider.failed();
    for (const ticket of Array.from(this.#tickets.values())) if (!ticket.granted) ticket.fail(error);
  }

  /** Creates the nodes that are due, as far as the session has room for the requests. */
  send(): void {
    const { connection, lockPath, owner } = this;
    if (!connection || this.#unsent.length === 0) return;
    // Unless a node of ours keeps the lock's path there, a create could fail and a later one overtake it. So one goes alone.
    const first = this.decider.ownNodes === 0;
    const alone = first || lockPath.mayBeMissing;
    if (alone && this.#creating > 0) return;
    if (owner.createsLeft <= 0) return void owner.heldBack.add(this);
    if (lockPath.mayBeMissing && lockPath.restricted) return this.#createPath(connection);

    // With no rival, all that a grant needs comes in this one round trip.
    const due = this.#unsent.splice(0, alone ? 1 : owner.createsLeft);
    if (first) lockPath.readBefore(connection);
    if (lockPath.mayBeMissing) this.#createPath(connection);
    for (const ticket of due) this.#create(connection, ticket);
    if (first) this.decider.list(connection, due[0]);
  }

  #endPause(): void {
    this.#pause?.cancel();
    this.#pause = undefined;
  }

  #resume(): void {
    this.#endPause();
    const { connection } = this.session;
    if (connection && this.#searching) this.decider.list(connection);
    this.send();
    this.decider.schedule();
  }

  #createPath(connection: Connection): void {
    const { restricted } = this.lockPath;
    if (restricted) this.#sent();
    else this.lockPath.mayBeMissing = false;
    this.lockPath.create(connection, (parentMissing) => {
      if (parentMissing)
        this.owner.tree.ensure(posix.dirname(this.path)).catch((error: BackendUnavailableError) => this.refused(error));
      if (!restricted) return;
      this.lockPath.mayBeMissing = false;
      this.#answered();
    });
  }

  #sent(): void {
    this.#creating++;
    this.owner.createsLeft--;
  }

  #answered(): void {
    this.#creating--;
    this.owner.createAnswered();
    this.send();
  }

  #create(connection: Connection, ticket: ZooKeeperTicket): void {
    const { session, owner } = this;
    const sent = now();
    ticket.creating = true;
    this.#sent();
    connection.create(`${this.path}/${ticket.stem}`, owner.nodeData, EPHEMERAL_SEQUENTIAL, (code, path) => {
      const node = code === OK ? parseNode(path.slice(this.path.length + 1)) : undefined;
      if (node) {
        session.renewals.wrote(sent);
        this.#refusals = 0;
        this.#place(ticket, node);
      } else {
        this.#notCreated(ticket);
        if (code === NO_NODE) this.lockPath.mayBeMissing = true;
        const refusal = code === NO_NODE ? this.lockPath.refusal : code;
        if (refusal === OK) this.refused(this.#exhausted(connection, path));
        else if (refusal) this.refused(session.refusal(refusal, this.path));
      }
      this.#answered();
    });
  }

  /** Sequence numbers start again only in a new path. So we try to delete this one, which works once its queue is empty. */
  #exhausted(connection: Connection, node: string): BackendUnavailableError {
    connection.delete(node);
    connection.delete(this.path);
    return this.session.unavailable(`${this.path} has no sequence numbers left until its queue has emptied`);
  }

  #place(ticket: ZooKeeperTicket, node: LockNode): void {
    ticket.creating = false;
    ticket.node = node;
    if (ticket.leaving) return this.#delete(ticket);
    this.owner.tree.created(`${this.path}/${node.name}`, true);
    this.decider.join(ticket, node);
  }

  #notCreated(ticket: ZooKeeperTicket): void {
    ticket.creating = false;
    if (ticket.leaving) return this.#forget(ticket);
    this.#unsent.push(ticket);
    // It goes back to its place, since stems sort in the order of the requests.
    this.#unsent.sort((a, b) => (a.stem < b.stem ? -1 : 1));
  }

  /** From now on the ticket neither waits nor blocks our other waiters. */
  #withdraw(ticket: ZooKeeperTicket): void {
    if (ticket.leaving) return;
    ticket.moveTo('leaving');
    if (ticket.node) this.decider.leave(ticket, ticket.node);
  }

  /** If there is no connection or no node yet, this is called again once there is. */
  #delete(ticket: ZooKeeperTicket): void {
    const { session } = this;
    if (!ticket.node) return;
    const sent = now();
    ticket.deletedOn ??= session.connection;
    session.connection?.delete(`${this.path}/${ticket.node.name}`, (code) => {
      if (code !== OK && code !== NO_NODE) return this.#failDeparture(ticket, session.refusal(code, this.path));
      session.renewals.wrote(sent);
      if (code === OK) this.#forget(ticket);
      else this.vanished(ticket);
    });
  }

  #failDeparture(ticket: ZooKeeperTicket, error: BackendUnavailableError): void {
    ticket.departure?.reject(error);
    ticket.departure = undefined;
  }

  #forget(ticket: ZooKeeperTicket): void {
    if (!this.#tickets.delete(ticket.stem)) return;
    this.#withdraw(ticket);
    this.owner.bytes -= ticket.bytes;
    ticket.moveTo('gone');
    ticket.departure?.resolve(ticket.outcome);
    if (this.#tickets.size > 0) return;
    this.#endPause();
    this.owner.emptied(this);
  }
}
