import type { Redis } from 'ioredis';
import type {
  Backend,
  LockRequest,
  LockState,
  RecordChange,
  StrategyContext,
  Ticket,
  TicketObserver,
  TickRecords,
} from '../../../core/strategy.js';
import { warnOnce } from '../findings.js';
import { Names } from '../names.js';
import { pollForRevocations } from '../rechecks.js';
import { Attempt } from './attempt.js';
import { LocalQueue } from './local-queue.js';
import { Membership } from './membership.js';
import { Node, type NodeOptions } from './node.js';
import { Operations } from './operations.js';
import { UNDECIDED } from './quarantine.lua.js';
import { Quorum } from './quorum.js';
import { Records } from './records.js';
import { REDLOCK_SCRIPT } from './redlock.lua.js';
import { RedlockTicket, type TicketHost } from './redlock.ticket.js';
import { TokenClock } from './token-clock.js';

export interface RedlockSettings extends Pick<StrategyContext, 'namespace' | 'logger'> {
  readonly keyPrefix: string;
  readonly prefix: string | undefined;
  readonly maxTtl: number;
}

/** One application's locks and worker slots on a majority of independent Redis servers. */
export class RedlockBackend implements Backend, TicketHost {
  readonly maxUnanswered = 512;
  readonly quorum: Quorum;
  readonly membership: Membership;
  readonly operating: Operations;
  readonly ticks: TickRecords;
  readonly #names: Names;
  readonly #slots: Records;
  readonly #tokens = new TokenClock();
  readonly #queues = new Map<string, LocalQueue>();
  /** The tickets that contend or hold, by attempt. A Map would carry each of them into V8's old generation. */
  readonly #contenders: Record<number, RedlockTicket> = {};
  #attempts = 0;
  readonly #stopPolling = pollForRevocations(() => (this.polling && !this.quorum.problem ? this.#renewAll() : 0));
  #closed = false;

  constructor(templates: readonly Redis[], { keyPrefix, namespace, prefix, maxTtl, logger }: RedlockSettings) {
    const names = (this.#names = new Names(keyPrefix, namespace, prefix));
    // The marker is outside the namespace, so that a new application doesn't take nodes that are in use for a new set.
    const marker = `${keyPrefix}{redlock}:node`;
    const options: NodeOptions = {
      script: REDLOCK_SCRIPT,
      args: [`${maxTtl}`],
      lastKeys: [marker],
      names,
      admit: (node, greeting) => this.membership.admit(node, greeting),
      onNoWakeUps: warnOnce(logger),
      onMessage: (message) => this.#onMessage(message),
      onReturn: () => {
        void this.membership.survey();
        this.#renewAll();
      },
      onChange: () => {
        for (const queue of this.#queues.values()) queue.recheckWithin(0);
      },
    };
    const nodes = templates.map((template) => new Node(template, options));
    this.quorum = new Quorum(nodes);
    this.membership = new Membership(nodes, this.#tokens, marker, logger);
    this.#slots = new Records(this.quorum, `${names.workers}:redlock`, 'worker slot');
    const jobs = new Records(this.quorum, `${names.ticks}:redlock`, 'the record of the job');
    // As JSON a key has no lone surrogate.
    this.ticks = {
      update: (key, change) => jobs.update(JSON.stringify(key), change),
      list: async () => new Map((await jobs.list()).map(([field, record]) => [JSON.parse(field), record])),
    };
    this.operating = new Operations(this.quorum, names);
  }

  get polling(): boolean {
    return this.quorum.polling;
  }

  request(request: LockRequest, observer: TicketObserver): Ticket {
    const lock = this.#names.lock(request.key);
    const rank = request.queue ? this.#tokens.now() : Number.MAX_SAFE_INTEGER;
    const ticket = new RedlockTicket(this, lock, rank, request, observer);
    const queue = this.#queues.get(lock);
    if (request.queue) (queue ?? new LocalQueue(this.quorum, lock, this.#queues)).join(ticket);
    // The nodes keep a process from overtaking the waiters of others, but not its own.
    else if (queue?.isContended && !this.quorum.problem) ticket.deny();
    else ticket.tryOnce();
    return ticket;
  }

  inspect(key: string): Promise<LockState> {
    return this.operating.inspect(key);
  }

  async ping(): Promise<void> {
    this.quorum.checkListeners();
    await this.quorum.agrees({ key: this.#names.counter, encode: () => ['ping'] });
  }

  updateSlot(slot: number, change: RecordChange): Promise<void> {
    return this.#slots.update(`${slot}`, change);
  }

  async close(): Promise<void> {
    this.#closed = true;
    this.#stopPolling();
    for (const ticket of Object.values(this.#contenders)) ticket.stop();
    for (const queue of this.#queues.values()) queue.stop();
    this.membership.close();
    for (const node of this.quorum.nodes) node.server.close();
  }

  attemptFor(ticket: RedlockTicket): Attempt {
    const id = ++this.#attempts;
    this.#contenders[id] = ticket;
    // A ticket that was between two attempts when the backend closed has not been stopped yet.
    if (this.#closed) ticket.stop();
    return new Attempt(this.quorum, this.#tokens, id, ticket.lock, ticket.request.ttl);
  }

  untrack({ id }: Attempt): void {
    delete this.#contenders[id];
  }

  left(ticket: RedlockTicket, attempt: Attempt | undefined): Promise<void> | undefined {
    if (attempt) this.untrack(attempt);
    const queue = this.#queues.get(ticket.lock);
    if (ticket.request.queue) return queue?.leave(ticket);
    // No node wakes a process for its own release.
    if (attempt) queue?.recheckWithin(0);
    return undefined;
  }

  #onMessage(message: string): void {
    if (message === UNDECIDED) return this.membership.surveySoon();
    if (message.startsWith('revoked ')) return this.#contenders[Number(message.slice('revoked '.length))]?.revoked();
    const [, ms, lock = ''] = /^(\d+) (.*)$/s.exec(message) ?? [];
    this.#queues.get(lock)?.offered(Number(ms));
  }

  /** Returns how many tickets hold a lock. */
  #renewAll(): number {
    const holders = Object.values(this.#contenders).filter(({ state }) => state === 'granted');
    for (const holder of holders) holder.renew();
    return holders.length;
  }
}
