import { randomUUID } from 'node:crypto';
import type { Access } from '../client/access.js';
import type { ClientContext } from '../client/connector.js';
import { clearInterval, now, setInterval } from '../../shared/real-time.js';
import { Session } from '../client/session.js';
import { Tree } from '../client/tree.js';
import type { Holds } from '../holds.js';
import { describeRequest, requestStem } from '../names.js';
import { CreateLimit, MAX_SESSIONS, SESSION_BYTES } from './limits.js';
import { IdlePaths } from './lock-path.js';
import { LockQueue, type QueueContext } from './lock-queue.js';
import type { ZooKeeperTicket } from './ticket.js';

const TIDY_INTERVAL = 1000;
/** How long an extra session stays open with no nodes. It is longer than idle paths are kept, so none is left behind. */
const IDLE_TIME = 5000;
const ADVICE =
  'This process needs another session, since one may hold only so many locks. If its first is connected, raise the ' +
  "server's maxClientCnxns.";

/** One session, with a queue for each key in which it has nodes. It takes our other sessions' nodes for another process's. */
export class QueueSession implements QueueContext {
  readonly session: Session;
  readonly tree: Tree;
  readonly idlePaths: IdlePaths;
  readonly creates = new CreateLimit();
  readonly owner = describeRequest();
  /** Our requests' UUIDs share this much and end in a count, so that we know our own nodes in any listing. */
  readonly #uuidStart = randomUUID().slice(0, -12);
  readonly signature = `_c_${this.#uuidStart}`;
  /** The size of the nodes that it has or may get. */
  bytes = 0;
  usedAt = now();
  retired = false;
  /** By path. */
  readonly #queues = new Map<string, LockQueue>();
  #requests = 0;

  constructor(
    client: ClientContext,
    access: Access,
    readonly holds: () => Holds,
  ) {
    this.session = new Session(client, {
      connected: (connection) => {
        this.tree.connected();
        this.creates.reset();
        this.#each((queue) => queue.connected(connection));
      },
      unreachable: (error) => this.#each((queue) => queue.unreachable(error)),
      expired: () => this.#each((queue) => queue.expired()),
      watched: (path, deleted) => {
        const slash = path.lastIndexOf('/');
        this.#queues.get(path.slice(0, slash))?.watched(path.slice(slash + 1), deleted);
      },
    });
    this.tree = new Tree(this.session, access);
    this.idlePaths = new IdlePaths(this.tree);
  }

  hasRoom(bytes: number): boolean {
    return !this.retired && this.bytes + bytes <= SESSION_BYTES;
  }

  enter(path: string, ticket: ZooKeeperTicket): void {
    let queue = this.#queues.get(path);
    if (!queue) this.#queues.set(path, (queue = new LockQueue(this.idlePaths.take(path), this)));
    this.bytes += ticket.bytes;
    ticket.queue = queue;
    ticket.number = ++this.#requests;
    ticket.stem = requestStem(this.#uuidStart + ticket.number.toString(16).padStart(12, '0'), ticket.request);
    queue.enter(ticket);
  }

  gone(ticket: ZooKeeperTicket): void {
    this.bytes -= ticket.bytes;
  }

  emptied(queue: LockQueue): void {
    this.usedAt = now();
    this.#queues.delete(queue.path);
    this.idlePaths.add(queue.lockPath);
  }

  /** For a session that has no nodes. */
  retire(): void {
    this.retired = true;
    this.session.abandon();
  }

  async close(): Promise<void> {
    await this.session.close();
    this.#each((queue) => queue.close());
    this.#queues.clear();
  }

  /** Goes over a copy, since an observer may add a queue meanwhile. */
  #each(step: (queue: LockQueue) => void): void {
    for (const queue of Array.from(this.#queues.values())) step(queue);
  }
}

/** An application's sessions: the main one, and more while its nodes don't fit in that. */
export class SessionPool {
  readonly main: QueueSession;
  #sessions: QueueSession[];
  #closed = false;
  readonly #timer = setInterval(() => this.#tidy(), TIDY_INTERVAL);

  constructor(
    private readonly client: ClientContext,
    private readonly access: Access,
    private readonly holds: () => Holds,
  ) {
    this.#sessions = [(this.main = new QueueSession(client, access, holds))];
  }

  get bytes(): number {
    return this.#sessions.reduce((sum, { bytes }) => sum + bytes, 0);
  }

  /** A session that has room for a node of that size, unless the limit is reached. */
  withRoom(bytes: number): QueueSession | undefined {
    if (this.#closed || this.main.hasRoom(bytes)) return this.main;
    const found = this.#sessions.find((session) => session.hasRoom(bytes));
    if (found || this.#sessions.length === MAX_SESSIONS) return found;
    // Only the main session logs, or each warning about the servers would be repeated.
    const client = { ...this.client, logger: { log() {}, warn() {} }, advice: ADVICE };
    this.#sessions.push(new QueueSession(client, this.access, this.holds));
    return this.#sessions.at(-1);
  }

  async close(): Promise<void> {
    this.#closed = true;
    clearInterval(this.#timer);
    await Promise.all(this.#sessions.map((session) => session.close()));
  }

  #tidy(): void {
    for (const session of this.#sessions) {
      session.idlePaths.removeOld();
      if (session !== this.main && session.bytes === 0 && now() - session.usedAt > IDLE_TIME) session.retire();
    }
    this.#sessions = this.#sessions.filter(({ retired }) => !retired);
  }
}
