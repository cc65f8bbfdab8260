import { ignore } from '../../../core/caught.js';
import { BackendUnavailableError } from '../../../core/errors.js';
import { LinkedQueue } from '../../../core/linked-queue.js';
import type { LockRequest, TicketObserver } from '../../../core/strategy.js';
import { clearInterval, now, setInterval, soon } from '../../shared/real-time.js';
import { Session } from '../client/session.js';
import { Tree } from '../client/tree.js';
import type { Holds } from '../holds.js';
import { listedBytes, lockPathOf } from '../names.js';
import { QueueSession, SESSION_BYTES } from './lock-queue.js';
import { type Phase, type TicketAdmission, ZooKeeperTicket } from './ticket.js';

const MAX_SESSIONS = 16;
/** Past so many bytes in all sessions, a request that has to wait for another of this process waits in the process. */
const WAITERS_BYTES = 4 * SESSION_BYTES;

/** The names in one key's queue, in bytes and over all processes. Java clients can't read a listing of over 1 MiB. */
const LISTING_BYTES = 1_000_000;
/** Past so many, a request that has to wait for another of this process waits in the process. */
const WAITERS_LISTING_BYTES = LISTING_BYTES / 2;
/** A process adds so many nodes to a queue before it first counts the queue, and as many again between counts. */
const UNCOUNTED_NODES = 32;

const TIDY_INTERVAL = 1000;
/** How long an extra session stays open with no nodes. It is longer than idle paths are kept, so none is left behind. */
const IDLE_TIME = 5000;
const ADVICE =
  'This process needs another session, since one may hold only so many locks. If its first is connected, raise the ' +
  "server's maxClientCnxns.";

/** Spreads an application's requests over its sessions: the main one, and more while their nodes don't fit in that. */
export class SessionPool {
  readonly #main: QueueSession;
  #sessions: QueueSession[];
  /** By key, for those that have tickets. */
  readonly #admissions = new Map<string, Admission>();
  readonly #timer = setInterval(() => this.#tidy(), TIDY_INTERVAL);
  #closed = false;

  constructor(
    mainTree: Tree,
    private readonly root: string,
    holds: Holds,
  ) {
    this.#main = new QueueSession(mainTree, holds);
    this.#sessions = [this.#main];
  }

  get bytes(): number {
    return this.#sessions.reduce((sum, { bytes }) => sum + bytes, 0);
  }

  request(request: LockRequest, observer: TicketObserver): ZooKeeperTicket {
    const { key } = request;
    let admission = this.#admissions.get(key);
    if (!admission) {
      admission = new Admission(lockPathOf(this.root, key), this, () => this.#admissions.delete(key));
      this.#admissions.set(key, admission);
    }
    return admission.request(request, observer);
  }

  /** How many requests for the key wait in this process, with no node. */
  backlogOf(key: string): number {
    return this.#admissions.get(key)?.backlog.size ?? 0;
  }

  /** A session that has room for a node of that size, unless the limit is reached. */
  withRoom(bytes: number): QueueSession | undefined {
    if (this.#closed || this.#main.hasRoom(bytes)) return this.#main;
    const found = this.#sessions.find((session) => session.hasRoom(bytes));
    if (found || this.#sessions.length === MAX_SESSIONS) return found;
    const { tree, holds } = this.#main;
    // Only the main session logs, or each warning about the servers would be repeated.
    const session = new Session({ ...tree.session.context, logger: { log: ignore, warn: ignore }, advice: ADVICE });
    this.#sessions.push(new QueueSession(new Tree(session, tree.access), holds));
    return this.#sessions.at(-1);
  }

  async close(): Promise<void> {
    this.#closed = true;
    clearInterval(this.#timer);
    await Promise.all(this.#sessions.map(({ tree }) => tree.session.close()));
  }

  #tidy(): void {
    for (const each of this.#sessions) {
      each.idlePaths.removeOld();
      if (each !== this.#main && each.bytes === 0 && now() - each.usedAt > IDLE_TIME) each.tree.session.abandon();
    }
    this.#sessions = this.#sessions.filter(({ tree }) => !tree.session.closed);
  }
}

interface Failure {
  readonly error: BackendUnavailableError;
  readonly since: number | undefined;
}

/**
 * Gives one key's tickets to a session, in their order and within the limits. The rest wait here, in the backlog. They wait
 * only while an earlier ticket of the key is on the server, whose news moves them on.
 */
class Admission implements TicketAdmission {
  readonly backlog = new LinkedQueue<ZooKeeperTicket>();
  readonly #pathBytes: number;
  /** The tickets in the backlog that have yet to hear `busy`, or of the failure. */
  #untold: Set<ZooKeeperTicket> | undefined;
  readonly #count: Record<Phase, number> = { backlog: 0, asking: 0, blocked: 0, answered: 0, leaving: 0, gone: 0 };
  /** The session that took the last ticket. */
  #session: QueueSession | undefined;
  /** The length of the queue on the server, and how many nodes may be added before it is counted again. */
  #length = 0;
  #credit = 0;
  #counting = false;
  /** What the tickets on the server last heard, until one of them gets an answer. */
  #failure: Failure | undefined;
  #scheduled = false;

  constructor(
    private readonly path: string,
    private readonly pool: SessionPool,
    private readonly onEmpty: () => void,
  ) {
    this.#pathBytes = Buffer.byteLength(path) + 1;
  }

  request(request: LockRequest, observer: TicketObserver): ZooKeeperTicket {
    const ticket = new ZooKeeperTicket(request, this.#pathBytes + listedBytes(request), this, observer);
    this.#count.backlog++;
    ticket.backlogItem = this.backlog.join(ticket);
    if (this.backlog.size === 1) this.#advance();
    if (ticket.phase !== 'backlog') return ticket;
    (this.#untold ??= new Set()).add(ticket);
    this.#schedule();
    return ticket;
  }

  move(ticket: ZooKeeperTicket, phase: Phase): void {
    const from = ticket.phase;
    if (from === 'gone' || (from === 'leaving' && phase !== 'gone')) return;
    this.#count[from]--;
    this.#count[phase]++;
    ticket.phase = phase;
    if (from === 'backlog') {
      this.backlog.leave(ticket.backlogItem!);
      this.#untold?.delete(ticket);
    } else if (phase === 'gone') this.#length--;
    if (this.#failure && (phase === 'blocked' || phase === 'answered')) this.#setFailure(undefined);
    if (this.backlog.size > 0) this.#schedule();
    else if (this.#nodes === 0) this.onEmpty();
  }

  failed(error: BackendUnavailableError, since: number | undefined): void {
    if (!this.#failure) this.#setFailure({ error, since });
    if (this.backlog.size > 0) this.#schedule();
  }

  get #active(): number {
    return this.#count.asking + this.#count.blocked + this.#count.answered;
  }

  get #nodes(): number {
    return this.#active + this.#count.leaving;
  }

  #setFailure(failure: Failure | undefined): void {
    this.#failure = failure;
    this.#untold = new Set(this.backlog.toArray());
  }

  #schedule(): void {
    if (this.#scheduled) return;
    this.#scheduled = true;
    soon(() => {
      this.#scheduled = false;
      this.#advance();
    });
  }

  #advance(justCounted = false): void {
    for (let ticket; (ticket = this.backlog.first);) {
      const verdict = this.#verdictOn(ticket, justCounted);
      if (verdict === 'busy' || verdict === 'later') return this.#tell(verdict === 'busy');
      if (verdict instanceof Error) ticket.refuse(verdict);
      else {
        this.#length++;
        this.#credit--;
        this.#session = verdict;
        ticket.moveTo('asking');
        verdict.enter(this.path, ticket);
      }
    }
  }

  /** The session for the backlog's first ticket, or the error that refuses it. Otherwise it stays, as `busy` or for `later`. */
  #verdictOn(ticket: ZooKeeperTicket, justCounted: boolean): QueueSession | BackendUnavailableError | 'busy' | 'later' {
    const { request, bytes } = ticket;
    const { asking, blocked, leaving } = this.#count;
    // Such a ticket has to wait anyway, so it loses little by waiting here.
    const behindOurOwn = blocked > 0 || (request.kind === 'exclusive' && this.#active > 0);
    if (behindOurOwn && this.pool.bytes >= WAITERS_BYTES) return 'busy';

    // A process may always have a few nodes in a queue, so it counts the queue only when it has more.
    if (this.#nodes < UNCOUNTED_NODES) [this.#length, this.#credit] = [this.#nodes, 1];
    const listing = this.#length * listedBytes(request);
    if (behindOurOwn && listing >= WAITERS_LISTING_BYTES) return 'busy';
    if (listing >= LISTING_BYTES && justCounted) return queueFull(this.#length);
    if (listing >= LISTING_BYTES || this.#credit <= 0) {
      this.#countQueue();
      return 'later';
    }

    if (this.#session?.hasRoom(bytes)) return this.#session;
    // Requests keep their order only within one session, so those under way must be answered before another is used.
    if (asking > 0) return 'later';
    return this.pool.withRoom(bytes) ?? (leaving > 0 ? 'later' : sessionsFull());
  }

  /** Counts the queue's nodes. It adds our unanswered tickets, which may have no node yet, so the count can only be too high. */
  #countQueue(): void {
    if (this.#counting || this.#failure) return;
    this.#counting = true;
    this.#session!.tree.get(this.path).then(
      (lock) => {
        this.#counting = false;
        this.#length = (lock?.stat.numChildren ?? 0) + this.#count.asking;
        this.#credit = UNCOUNTED_NODES;
        this.#advance(true);
      },
      (error: BackendUnavailableError) => {
        this.#counting = false;
        this.failed(error, undefined);
      },
    );
  }

  #tell(busy: boolean): void {
    const failure = this.#failure;
    if (!busy && !failure) return;
    const untold = this.#untold ?? [];
    this.#untold = undefined;
    for (const ticket of untold) {
      if (ticket.phase !== 'backlog') continue;
      if (failure) ticket.fail(failure.error, failure.since);
      else ticket.busy();
    }
  }
}

function sessionsFull(): BackendUnavailableError {
  return new BackendUnavailableError(
    `This process has reached its limit of ${(MAX_SESSIONS * SESSION_BYTES) / 2 ** 20} MiB of lock paths on ZooKeeper ` +
      `(${MAX_SESSIONS} sessions of ${SESSION_BYTES / 1024} KiB). Hold fewer locks at once, or use shorter keys.`,
  );
}

function queueFull(nodes: number): BackendUnavailableError {
  return new BackendUnavailableError(
    `Its queue on ZooKeeper has ${nodes} nodes, and so has reached the limit of 1 MiB on listing them. ` +
      'Have fewer holders of this key at once.',
  );
}
