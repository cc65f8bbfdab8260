import type { BackendUnavailableError } from '../../../core/errors.js';
import { LinkedQueue } from '../../../core/linked-queue.js';
import type { LockRequest, TicketObserver } from '../../../core/strategy.js';
import { soon } from '../../shared/real-time.js';
import { listedBytes } from '../names.js';
import * as limits from './limits.js';
import type { QueueSession, SessionPool } from './sessions.js';
import { type Phase, type TicketAdmission, ZooKeeperTicket } from './ticket.js';

/**
 * Gives one key's tickets to a session, in their order and within the limits. The rest wait here, in the backlog. They wait
 * only while an earlier ticket of the key is on the server, whose news moves them on.
 */
export class Admission implements TicketAdmission {
  readonly #pathBytes: number;
  readonly #backlog = new LinkedQueue<ZooKeeperTicket>();
  /** Those in the backlog that have yet to hear how things stand. */
  #untold: Set<ZooKeeperTicket> | undefined;
  readonly #count: Record<Phase, number> = { backlog: 0, asking: 0, blocked: 0, answered: 0, leaving: 0, gone: 0 };
  #session: QueueSession | undefined;
  /** The length of the queue on the server, and how many nodes may be added before it is counted again. */
  #length = 0;
  #credit = 0;
  #counting = false;
  #failure: { error: BackendUnavailableError; since: number | undefined } | undefined;
  #scheduled = false;

  constructor(
    private readonly path: string,
    private readonly pool: SessionPool,
    private readonly onEmpty: () => void,
  ) {
    this.#pathBytes = Buffer.byteLength(path) + 1;
  }

  /** How many tickets wait in the process. */
  get waiting(): number {
    return this.#count.backlog;
  }

  request(request: LockRequest, observer: TicketObserver): ZooKeeperTicket {
    const ticket = new ZooKeeperTicket(request, this.#pathBytes + listedBytes(request), this, observer);
    this.#count.backlog++;
    ticket.backlogItem = this.#backlog.join(ticket);
    if (this.waiting === 1) this.#advance();
    if (ticket.phase !== 'backlog') return ticket;
    (this.#untold ??= new Set()).add(ticket);
    this.#schedule();
    return ticket;
  }

  moved(ticket: ZooKeeperTicket, phase: Phase): void {
    const from = ticket.phase;
    if (from === 'gone' || (from === 'leaving' && phase !== 'gone')) return;
    this.#count[from]--;
    this.#count[(ticket.phase = phase)]++;
    if (from === 'backlog') {
      this.#backlog.leave(ticket.backlogItem!);
      this.#untold?.delete(ticket);
    } else if (phase === 'gone') this.#length--;
    if (this.#failure && (phase === 'blocked' || phase === 'answered')) this.#setFailure(undefined);
    if (this.waiting > 0) this.#schedule();
    else if (this.#nodes === 0) this.onEmpty();
  }

  failed(error: BackendUnavailableError, since: number | undefined): void {
    if (!this.#failure) this.#setFailure({ error, since });
    if (this.waiting > 0) this.#schedule();
  }

  get #active(): number {
    return this.#count.asking + this.#count.blocked + this.#count.answered;
  }

  get #nodes(): number {
    return this.#active + this.#count.leaving;
  }

  #setFailure(failure: { error: BackendUnavailableError; since: number | undefined } | undefined): void {
    this.#failure = failure;
    this.#untold = new Set(this.#backlog.toArray());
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
    for (let ticket; (ticket = this.#backlog.first);) {
      const verdict = this.#verdictOn(ticket, justCounted);
      if (verdict === 'busy' || verdict === 'later') return this.#tell(verdict === 'busy');
      if (verdict instanceof Error) ticket.refuse(verdict);
      else {
        this.#length++;
        this.#credit--;
        this.#session = verdict;
        ticket.enter('asking');
        verdict.enter(this.path, ticket);
      }
    }
  }

  /** Where the first ticket of the backlog goes, why it can't go anywhere, or why it stays. */
  #verdictOn(ticket: ZooKeeperTicket, justCounted: boolean): QueueSession | BackendUnavailableError | 'busy' | 'later' {
    const { request, bytes } = ticket;
    const { asking, blocked, leaving } = this.#count;
    const behindOurOwn = blocked > 0 || (request.kind === 'exclusive' && this.#active > 0);
    if (behindOurOwn && this.pool.bytes >= limits.WAITERS_BYTES) return 'busy';

    if (this.#nodes < limits.UNCOUNTED_NODES) [this.#length, this.#credit] = [this.#nodes, 1];
    const listing = this.#length * listedBytes(request);
    if (behindOurOwn && listing >= limits.WAITERS_LISTING_BYTES) return 'busy';
    if (listing >= limits.LISTING_BYTES && justCounted) return limits.queueFull(this.#length);
    if (listing >= limits.LISTING_BYTES || this.#credit <= 0) return (this.#countQueue(), 'later');

    if (this.#session?.hasRoom(bytes)) return this.#session;
    // Requests keep their order only within one session, so those under way must be answered before another is used.
    if (asking > 0) return 'later';
    return this.pool.withRoom(bytes) ?? (leaving > 0 ? 'later' : limits.sessionsFull());
  }

  /** Counts the queue's nodes. It adds our unanswered tickets, which may have no node yet, so the count can only be too high. */
  #countQueue(): void {
    if (this.#counting || this.#failure) return;
    this.#counting = true;
    this.#session!.tree.get(this.path).then(
      (lock) => {
        this.#counting = false;
        this.#length = (lock?.stat.numChildren ?? 0) + this.#count.asking;
        this.#credit = limits.UNCOUNTED_NODES;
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
