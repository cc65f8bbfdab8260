import { posix } from 'node:path';
import type { BackendUnavailableError } from '../../errors.js';
import { type Connection, CONTAINER, EPHEMERAL_SEQUENTIAL, NO_NODE, NODE_EXISTS, OK } from './connection.js';
import { type LockNode, nodeName, parseNode } from './names.js';
import type { TicketQueue, ZooKeeperTicket } from './ticket.js';
import type { Tree } from './tree.js';
import { type Membership, Turns, type TurnsContext } from './turns.js';

/** What all the queues of one backend share. */
export interface QueueContext extends TurnsContext {
  readonly tree: Tree;
  /** The data of our nodes. */
  readonly owner: string;
  /** How the name of each of our request nodes begins. */
  readonly signature: string;
  emptied(queue: LockQueue): void;
}

/** This process's tickets for one key. It creates and deletes their nodes, and finds them again after a disconnect. */
export class LockQueue implements TicketQueue, Membership {
  /** By stem, until they are gone. */
  readonly #tickets = new Map<string, ZooKeeperTicket>();
  readonly #turns: Turns;
  #unsent: ZooKeeperTicket[] = [];
  #creating = 0;
  /** How many of our nodes are there to stay. Any one keeps the server from removing the lock's path. */
  #placed = 0;
  #pathMissing = false;
  /** Replies to creates were lost. Nothing more is created until a listing has shown which were applied. */
  #searching = false;
  #pause: { error: BackendUnavailableError; timer: NodeJS.Timeout } | undefined;
  #refusals = 0;

  constructor(
    readonly path: string,
    private readonly context: QueueContext,
  ) {
    this.#turns = new Turns(this, context);
  }

  get connection(): Connection | undefined {
    return this.#pause || this.#searching ? undefined : this.context.session.connection;
  }

  enter(ticket: ZooKeeperTicket): void {
    this.#tickets.set(ticket.stem, ticket);
    this.#unsent.push(ticket);
    const error = this.context.session.outage ?? this.#pause?.error;
    if (error) ticket.fail(error);
    else this.#send();
  }

  leave(ticket: ZooKeeperTicket): Promise<void> {
    if (ticket.state === 'unsent') this.#forget(ticket);
    if (ticket.state === 'gone') return Promise.resolve();
    this.#unplace(ticket);
    const { outage } = this.context.session;
    if (outage) return Promise.reject(outage);
    if (ticket.departure) return ticket.departure.done;
    let settle!: Omit<NonNullable<ZooKeeperTicket['departure']>, 'done'>;
    const done = new Promise<void>((resolve, reject) => (settle = { resolve, reject }));
    ticket.departure = { done, ...settle };
    this.#delete(ticket);
    return done;
  }

  async keep(ticket: ZooKeeperTicket, ms: number): Promise<void> {
    try {
      if (!(await this.context.holds.add(this.path, ticket.node!, ticket.token, ms))) this.vanished(ticket);
    } finally {
      this.#turns.distrust();
    }
  }

  watched(name: string, deleted: boolean): void {
    this.#turns.watched(name, deleted);
  }

  connected(connection: Connection): void {
    this.#creating = 0;
    this.#turns.connected();
    for (const ticket of this.#tickets.values()) {
      if (ticket.state === 'sent') this.#searching = true;
      else if (ticket.leaving) this.#delete(ticket);
      else if (ticket.state === 'granted') this.#turns.watch(connection, ticket.node!.name);
    }
    this.#resume();
  }

  unreachable(error: BackendUnavailableError): void {
    clearTimeout(this.#pause?.timer);
    this.#pause = undefined;
    this.#turns.failed();
    for (const ticket of Array.from(this.#tickets.values())) {
      this.#failDeparture(ticket, error);
      ticket.fail(error);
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
    this.#turns.reset();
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
      this.#send();
    }
    return names.filter((name) => !name.startsWith(signature) || own.get(name)?.leaving === false);
  }

  vanished(ticket: ZooKeeperTicket): void {
    this.#forget(ticket);
    ticket.lose();
  }

  /** Tells the waiters, and tries again after a pause. */
  refused(error: BackendUnavailableError): void {
    if (this.#pause || this.#tickets.size === 0) return;
    const timer = setTimeout(() => this.#resume(), this.context.session.backOff(++this.#refusals));
    this.#pause = { error, timer };
    this.#turns.failed();
    for (const ticket of Array.from(this.#tickets.values())) if (ticket.state !== 'granted') ticket.fail(error);
  }

  #resume(): void {
    clearTimeout(this.#pause?.timer);
    this.#pause = undefined;
    const { connection } = this.context.session;
    if (connection && this.#searching) this.#turns.list(connection);
    this.#send();
    this.#turns.schedule();
  }

  #send(): void {
    const { connection } = this;
    // While the lock's path may be missing, a create could fail and a later one overtake it. So one goes first.
    if (!connection || this.#unsent.length === 0 || (this.#placed === 0 && this.#creating > 0)) return;
    const due = this.#unsent.filter((ticket) => ticket.state === 'unsent').sort((a, b) => a.number - b.number);
    this.#unsent = this.#placed === 0 ? due.splice(1) : [];
    if (due.length === 0) return;

    const [pathMissing, first] = [this.#pathMissing, this.#placed === 0];
    this.#pathMissing = false;
    if (pathMissing) this.#createPath(connection);
    for (const ticket of due) this.#create(connection, ticket);
    if (!first) return;
    // With no rival, all that a grant needs comes in this one round trip. The first node of a path needs no listing.
    if (pathMissing) this.#turns.watch(connection, nodeName(due[0]!.stem, 0));
    else this.#turns.list(connection, due[0]);
  }

  #createPath(connection: Connection): void {
    const { tree, session } = this.context;
    tree.creating(this.path);
    connection.create(this.path, '', CONTAINER, (code) => {
      tree.created(this.path, code === OK);
      if (code === NO_NODE) {
        tree.ensure(posix.dirname(this.path)).catch((error: BackendUnavailableError) => this.refused(error));
      } else if (code !== OK && code !== NODE_EXISTS) this.refused(session.refusal(code, this.path));
    });
  }

  #create(connection: Connection, ticket: ZooKeeperTicket): void {
    const { session, owner } = this.context;
    const sent = performance.now();
    ticket.state = 'sent';
    this.#creating++;
    connection.create(`${this.path}/${ticket.stem}`, owner, EPHEMERAL_SEQUENTIAL, (code, path) => {
      this.#creating--;
      const node = code === OK ? parseNode(path.slice(this.path.length + 1)) : undefined;
      if (node) {
        session.wrote(sent);
        this.#refusals = 0;
        this.#place(ticket, node);
      } else {
        this.#notCreated(ticket);
        if (code === NO_NODE) this.#pathMissing = true;
        else this.refused(code === OK ? this.#exhausted(connection, path) : session.refusal(code, this.path));
      }
      this.#send();
    });
  }

  /** Sequence numbers start again only in a new path, which the last request to leave the old one makes way for. */
  #exhausted(connection: Connection, node: string): BackendUnavailableError {
    connection.delete(node);
    connection.delete(this.path);
    return this.context.session.unavailable(`${this.path} has no sequence numbers left until its queue has emptied`);
  }

  #place(ticket: ZooKeeperTicket, node: LockNode): void {
    ticket.state = 'placed';
    ticket.node = node;
    if (ticket.leaving) return this.#delete(ticket);
    this.#placed++;
    this.context.tree.created(`${this.path}/${node.name}`, true);
    this.#turns.join(ticket, node);
  }

  #notCreated(ticket: ZooKeeperTicket): void {
    if (ticket.leaving) return this.#forget(ticket);
    ticket.state = 'unsent';
    this.#unsent.push(ticket);
  }

  #unplace(ticket: ZooKeeperTicket): void {
    if (ticket.leaving) return;
    ticket.leaving = true;
    if (!ticket.node) return;
    this.#turns.leave(ticket, ticket.node);
    if (--this.#placed === 0) this.#turns.reset();
  }

  /** If there is no connection or no node yet, this is called again once there is. */
  #delete(ticket: ZooKeeperTicket): void {
    const { session } = this.context;
    if (!ticket.node) return;
    const sent = performance.now();
    session.connection?.delete(`${this.path}/${ticket.node.name}`, (code) => {
      if (code !== OK && code !== NO_NODE) return this.#failDeparture(ticket, session.refusal(code, this.path));
      session.wrote(sent);
      this.#forget(ticket);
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
    ticket.departure?.resolve();
    // Requests that give up during an outage mustn't pile up.
    if (this.#unsent.length > 2 * this.#tickets.size) this.#unsent = this.#unsent.filter(({ leaving }) => !leaving);
    if (this.#tickets.size > 0) return;
    this.close();
    this.context.emptied(this);
  }
}
