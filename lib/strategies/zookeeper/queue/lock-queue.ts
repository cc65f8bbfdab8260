import { posix } from 'node:path';
import { backOff } from '../../../core/server/back-off.js';
import type { BackendUnavailableError } from '../../../core/errors.js';
import { type Connection, EPHEMERAL_SEQUENTIAL, NO_NODE, OK } from '../client/connection.js';
import { clearTimeout, now, setTimeout } from '../../shared/real-time.js';
import type { Session } from '../client/session.js';
import type { Tree } from '../client/tree.js';
import type { Grant, Holds } from '../holds.js';
import { type LockNode, parseNode } from '../names.js';
import { type DecidedQueue, GrantDecider } from './grant-decider.js';
import type { CreateLimit } from './limits.js';
import type { LockPath } from './lock-path.js';
import type { TicketQueue, ZooKeeperTicket } from './ticket.js';

/** What all the queues of one session share. */
export interface QueueContext {
  readonly session: Session;
  readonly creates: CreateLimit;
  readonly tree: Tree;
  /** The data of our nodes. */
  readonly owner: string;
  /** How the name of each of our request nodes begins. */
  readonly signature: string;
  /** Holds are made through the main session, whichever session has the holder's node. */
  holds(): Holds;
  gone(ticket: ZooKeeperTicket): void;
  emptied(queue: LockQueue): void;
}

/** One session's tickets for one key. It creates and deletes their nodes, and finds them again after a disconnect. */
export class LockQueue implements TicketQueue, DecidedQueue {
  /** The tickets that are not gone yet, by their stem. */
  readonly #tickets = new Map<string, ZooKeeperTicket>();
  readonly #decider = new GrantDecider(this);
  #unsent: ZooKeeperTicket[] = [];
  #creating = 0;
  /** How many of our nodes are there to stay. Any one keeps the server from removing the lock's path. */
  #placed = 0;
  /** Replies to creates were lost. Nothing more is created until a listing has shown which were applied. */
  #searching = false;
  #pause: { error: BackendUnavailableError; timer: NodeJS.Timeout } | undefined;
  #refusals = 0;

  constructor(
    readonly lockPath: LockPath,
    private readonly context: QueueContext,
  ) {}

  get path(): string {
    return this.lockPath.path;
  }

  get session(): Session {
    return this.context.session;
  }

  holds(): Holds {
    return this.context.holds();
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
    if (ticket.state === 'unsent') this.#forget(ticket);
    if (ticket.state === 'gone') return Promise.resolve(ticket.outcome);
    this.#unplace(ticket);
    const { outage } = this.session;
    if (outage) return Promise.reject(outage);
    if (ticket.departure) return ticket.departure.done;
    let settle!: Omit<NonNullable<ZooKeeperTicket['departure']>, 'done'>;
    const done = new Promise<'gone' | void>((resolve, reject) => (settle = { resolve, reject }));
    ticket.departure = { done, ...settle };
    this.#delete(ticket);
    return done;
  }

  async keep(ticket: ZooKeeperTicket, makeHold: (grant: Grant) => Promise<boolean>): Promise<boolean> {
    try {
      return await makeHold({ lock: this.path, node: ticket.node!, token: ticket.token });
    } finally {
      this.#decider.distrust();
    }
  }

  watched(name: string, deleted: boolean): void {
    this.#decider.watched(name, deleted);
  }

  connected(connection: Connection): void {
    this.#creating = 0;
    this.#decider.connected();
    for (const ticket of this.#tickets.values()) {
      if (ticket.state === 'sent') this.#searching = true;
      else if (ticket.leaving) this.#delete(ticket);
      else if (ticket.state === 'granted') this.#decider.watch(connection, ticket.node!.name);
    }
    this.#resume();
  }

  unreachable(error: BackendUnavailableError): void {
    clearTimeout(this.#pause?.timer);
    this.#pause = undefined;
    this.#decider.failed();
    for (const ticket of Array.from(this.#tickets.values())) {
      this.#failDeparture(ticket, error);
      ticket.fail(error, this.session.disconnectedAt);
    }
  }

  expired(): void {
    this.#searching = false;
    for (const ticket of Array.from(this.#tickets.values())) {
      if (ticket.state === 'sent') this.#notCreated(ticket);
      else if (ticket.node) this.vanished(ticket);
    }
  }

  close(): void {
    clearTimeout(this.#pause?.timer);
    this.#decider.reset();
  }

  ticketOf(node: LockNode): ZooKeeperTicket | undefined {
    const ticket = this.#tickets.get(node.stem);
    return ticket?.node?.name === node.name ? ticket : undefined;
  }

  reconcile(names: string[]): string[] {
    const { signature, session } = this.context;
    const own = new Map<string, ZooKeeperTicket>();
    for (const name of names.filter((name) => name.startsWith(signature))) {
      const node = parseNode(name);
      const ticket = node && this.#tickets.get(node.stem);
      if (this.#searching && ticket?.state === 'sent') this.#place(ticket, node!);
      if (ticket?.node?.name === name) own.set(name, ticket);
      // A create that the server applied after we had given up on it. Nobody else would ever delete it.
      else session.connection?.delete(`${this.path}/${name}`);
    }
    for (const ticket of Array.from(this.#tickets.values())) {
      if (this.#searching && ticket.state === 'sent') this.#notCreated(ticket);
      else if (ticket.node && !own.has(ticket.node.name)) this.vanished(ticket);
    }
    if (this.#searching) {
      this.#searching = false;
      // The server removes only a container that has had a child.
      if (names.length === 0 && this.#tickets.size === 0) session.connection?.delete(this.path);
      this.send();
    }
    return names.filter((name) => !name.startsWith(signature) || own.get(name)?.leaving === false);
  }

  vanished(ticket: ZooKeeperTicket): void {
    if (ticket.state === 'granted' && (ticket.deletedOn?.open ?? true)) ticket.outcome = 'gone';
    this.#forget(ticket);
    ticket.lose();
  }

  /** Tells the waiters, and tries again after a pause. */
  refused(error: BackendUnavailableError): void {
    if (this.#pause || this.#tickets.size === 0) return;
    const { minDelay, maxDelay } = this.session.context.settings;
    const timer = setTimeout(() => this.#resume(), backOff(++this.#refusals, minDelay, maxDelay));
    this.#pause = { error, timer };
    this.#decider.failed();
    for (const ticket of Array.from(this.#tickets.values())) if (ticket.state !== 'granted') ticket.fail(error);
  }

  /** Creates the nodes that are due, as far as the session has room for the requests. */
  send(): void {
    const { connection, lockPath } = this;
    const { creates } = this.context;
    const first = this.#placed === 0;
    // While the lock's path may be missing, a create could fail and a later one overtake it. So one goes first.
    if (!connection || this.#unsent.length === 0 || ((first || lockPath.mayBeMissing) && this.#creating > 0)) return;
    if (creates.room <= 0) return creates.whenRoom(this);
    this.#unsent = this.#unsent.filter(({ state }) => state === 'unsent').sort((a, b) => a.number - b.number);
    if (this.#unsent.length === 0) return;
    if (lockPath.mayBeMissing && lockPath.restricted) return this.#createPath(connection);

    // With no rival, all that a grant needs comes in this one round trip.
    const due = this.#unsent.splice(0, first || lockPath.mayBeMissing ? 1 : creates.room);
    if (first) lockPath.readBefore(connection);
    if (lockPath.mayBeMissing) this.#createPath(connection);
    for (const ticket of due) this.#create(connection, ticket);
    if (first) this.#decider.list(connection, due[0]);
  }

  #resume(): void {
    clearTimeout(this.#pause?.timer);
    this.#pause = undefined;
    const { connection } = this.session;
    if (connection && this.#searching) this.#decider.list(connection);
    this.send();
    this.#decider.schedule();
  }

  #createPath(connection: Connection): void {
    const { restricted } = this.lockPath;
    if (restricted) this.#sent();
    else this.lockPath.mayBeMissing = false;
    this.lockPath.create(connection, (parentMissing) => {
      if (parentMissing)
        this.context.tree
          .ensure(posix.dirname(this.path))
          .catch((error: BackendUnavailableError) => this.refused(error));
      if (!restricted) return;
      this.lockPath.mayBeMissing = false;
      this.#answered();
    });
  }

  #sent(): void {
    this.#creating++;
    this.context.creates.sent();
  }

  #answered(): void {
    this.#creating--;
    this.context.creates.answered();
    this.send();
  }

  #create(connection: Connection, ticket: ZooKeeperTicket): void {
    const { session, owner } = this.context;
    const sent = now();
    ticket.state = 'sent';
    this.#sent();
    connection.create(`${this.path}/${ticket.stem}`, owner, EPHEMERAL_SEQUENTIAL, (code, path) => {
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

  /** Sequence numbers start again only in a new path, which the last request to leave the old one makes way for. */
  #exhausted(connection: Connection, node: string): BackendUnavailableError {
    connection.delete(node);
    connection.delete(this.path);
    return this.session.unavailable(`${this.path} has no sequence numbers left until its queue has emptied`);
  }

  #place(ticket: ZooKeeperTicket, node: LockNode): void {
    ticket.state = 'placed';
    ticket.node = node;
    if (ticket.leaving) return this.#delete(ticket);
    this.#placed++;
    this.context.tree.created(`${this.path}/${node.name}`, true);
    this.#decider.join(ticket, node);
  }

  #notCreated(ticket: ZooKeeperTicket): void {
    if (ticket.leaving) return this.#forget(ticket);
    ticket.state = 'unsent';
    this.#unsent.push(ticket);
  }

  #unplace(ticket: ZooKeeperTicket): void {
    if (ticket.leaving) return;
    ticket.enter('leaving');
    if (!ticket.node) return;
    this.#decider.leave(ticket, ticket.node);
    if (--this.#placed === 0) this.#decider.reset();
  }

  /** If there is no connection or no node yet, this is called again once there is. */
  #delete(ticket: ZooKeeperTicket): void {
    const { session } = this.context;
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
    this.#unplace(ticket);
    ticket.state = 'gone';
    this.context.gone(ticket);
    ticket.enter('gone');
    ticket.departure?.resolve(ticket.outcome);
    // Requests that give up during an outage mustn't pile up.
    if (this.#unsent.length > 2 * this.#tickets.size) this.#unsent = this.#unsent.filter(({ leaving }) => !leaving);
    if (this.#tickets.size > 0) return;
    this.close();
    this.context.emptied(this);
  }
}
