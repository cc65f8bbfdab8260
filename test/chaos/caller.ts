import type { Lock, LockService } from 'nestjs-distributed';
import { atLeast } from './checker/holds.js';
import type { Question, Recorder } from './history.js';
import { LEASE, type Order } from './lanes.js';
import type { Random } from './random.js';

const READING_INTERVAL = 40;
const KEEP_RESULT = 300;
const LONGEST_LEASE = 400;

export type Handler = (lock: Lock) => Promise<unknown>;

/** Where an application runs: a real process, or a simulated one. */
export interface Surroundings {
  /** The application's name in the history. */
  readonly name: string;
  /** When it began to start. */
  readonly startedAt: number;
  readonly record: Recorder;
  /** The true time. */
  moment(): number;
  sleep(ms: number): Promise<unknown>;
  /** The strategies that have `minReplicas`. */
  readonly confirmed?: string[];
  /** Its machine can be suspended. A signal then comes too late, and only `held` tells the truth. */
  readonly suspends?: boolean;
}

/** A call that has been recorded, and is yet to settle. */
interface OpenCall {
  readonly call: number;
  readonly asked: number;
  entered?: number;
  left?: number;
  result?: string;
}

/** Makes one application's calls, and records all that it is told. No method rejects. */
export class Caller {
  #calls = 0;
  #cancellation = new AbortController();

  constructor(
    private readonly locks: LockService,
    private readonly here: Surroundings,
  ) {}

  /** Has `take` run a handler under the lock, for `length` ms if given. Resolves to when it began, if all went well. */
  async lock(
    lane: string,
    order: Order,
    random: Random,
    take: (handler: Handler, call: number) => Promise<unknown>,
    length?: number,
  ) {
    const { shared, ttl, holdAtLeast: keep, maxHold } = order.options;
    const { keys, patient, startedBy, due, asked } = order;
    const open = this.#ask({ lane, keys, shared, ttl, keep, maxHold, patient, startedBy, due }, asked);
    const work = take((lock) => this.#hold(open, order, lock, random, length), open.call);
    return (await this.#settle(open, lane, work, 'skipped')) === 'ok' ? open.entered : undefined;
  }

  /** Asks for a result that names the call which computed it. Now and then the handler throws. */
  async once(key: string, random: Random) {
    const open = this.#ask({ lane: 'once', keys: [key], keepResult: KEEP_RESULT });
    const compute = async (lock: Lock) => {
      await this.#hold(open, { keys: [key], options: {} }, lock, random);
      if (random.chance(0.15)) throw CANCELLED;
      return `${this.here.name}#${open.call}`;
    };
    const options = {
      keep: KEEP_RESULT,
      ...random.pick([{}, { signal: this.signal }, { wait: 100 }, { signal: this.timeout(50) }]),
    };
    const work = this.locks.once(key, compute, options).then((result) => (open.result = `${result}`));
    await this.#settle(open, 'once', work, 'replayed');
  }

  /** Takes a lease, changes its length a few times, and then ends it or lets it run out. */
  async lease(key: string, random: Random) {
    const open = this.#ask({ lane: 'lease', keys: [key], keep: LONGEST_LEASE });
    await this.#settle(open, 'lease', this.#useLease(open, key, random));
  }

  async operate(lane: 'revoke' | 'forget', key: string) {
    const open = this.#ask({ lane, keys: [key] });
    await this.#settle(open, lane, this.locks[lane](key), 'ok');
  }

  /** Records a failure that belongs to no lock. */
  failed(lane: string, error: any) {
    const outcome = error.code ?? error.stack;
    this.here.record(this.here.moment(), { type: 'settle', call: ++this.#calls, lane, outcome });
  }

  /** Records, once it has failed, a call that was made at `asked`. */
  failedSince(asked: number, lane: string, key: string, error: unknown) {
    const open = this.#ask({ lane, keys: [key] }, asked);
    return this.#settle(open, lane, Promise.reject(error));
  }

  /** Like `AbortSignal.timeout`, on the application's own timers. */
  timeout(ms: number) {
    const controller = new AbortController();
    void this.here.sleep(ms).then(() => controller.abort(CANCELLED));
    return controller.signal;
  }

  /** Many calls share it, until `cancel` aborts it. */
  get signal() {
    return this.#cancellation.signal;
  }

  cancel() {
    const cancellation = this.#cancellation;
    this.#cancellation = new AbortController();
    cancellation.abort(CANCELLED);
  }

  #ask(question: Omit<Question, 'type' | 'call'>, asked = this.here.moment()): OpenCall {
    const open = { call: ++this.#calls, asked };
    this.here.record(open.asked, { type: 'ask', call: open.call, ...question });
    return open;
  }

  #enter(open: OpenCall, tokens: Record<string, number>, { shared, limit, holdAtLeast, strategy }: Order['options']) {
    this.here.record((open.entered = this.here.moment()), {
      type: 'enter',
      call: open.call,
      asked: open.asked,
      kind: shared ? 'shared' : limit ? 'limited' : 'exclusive',
      limit: limit ?? 1,
      tokens,
      keep: holdAtLeast,
      confirmed: this.here.confirmed?.includes(strategy ?? 'default') || undefined,
    });
  }

  /** `unentered` is the outcome of a call that resolves without having held anything. */
  async #settle(open: OpenCall, lane: string, work: Promise<unknown>, unentered = 'skipped') {
    const outcome: string = await work.then(
      () => (open.entered === undefined ? unentered : 'ok'),
      (error) => (error === CANCELLED ? 'cancelled' : (error.code ?? error.stack)),
    );
    const { call, left, result } = open;
    this.here.record(this.here.moment(), { type: 'settle', call, lane, outcome, left, result });
    return outcome;
  }

  /**
   * Works for a while, now and then for longer than a lease. Some holders ask `held`, some only listen to the signal,
   * and some rely on their call's outcome alone. The time is always read first, so a pause can only understate a belief.
   */
  async #hold(open: OpenCall, { keys, options, isOver }: Order, lock: Lock, random: Random, length?: number) {
    const { moment, sleep, record, suspends } = this.here;
    const { call } = open;
    this.#enter(open, Object.fromEntries(keys.map((key) => [key, lock.fencingTokenOf(key)])), options);
    length ??= random.chance(0.025) ? random.between(0.4, 1.4) * LEASE : random.between(5, 90);
    const style = random.pick(['asks', 'asks', 'asks', suspends ? 'asks' : 'listens', isOver ? 'asks' : 'trusts']);
    const signal = style === 'listens' ? lock.signal : undefined;
    if (style === 'trusts') await sleep(length);
    for (const end = moment() + length; style !== 'trusts';) {
      const at = moment();
      if (!signal) record(at, { type: 'read', call, held: lock.held, aborted: lock.signal.aborted });
      if (at >= end || isOver?.()) break;
      await sleep(Math.max(5, Math.min(isOver ? 2 * READING_INTERVAL : READING_INTERVAL, end - at)));
      // A signal needs the event loop. Every timer that was due at `at` has run by now.
      if (signal) record(at, { type: 'read', call, aborted: signal.aborted });
    }
    open.left = moment();
  }

  async #useLease(open: OpenCall, key: string, random: Random) {
    const { moment, sleep, record } = this.here;
    const length = () => random.integer(100, LONGEST_LEASE);
    const ttl = length();
    let lease = await this.locks.lease(key, { ttl, wait: random.pick([0, LEASE]) });
    this.#enter(open, { [key]: lease.fencingToken }, { holdAtLeast: ttl });
    let until = open.asked + atLeast(ttl);
    const keptUntil = (at: number) => record(moment(), { type: 'kept', call: open.call, until: (until = at) });
    while (random.chance(0.5)) {
      await sleep(random.between(5, 150));
      const ms = length();
      const end = moment() + atLeast(ms);
      keptUntil(Math.min(until, end));
      try {
        lease = await this.locks.extendLease(JSON.parse(JSON.stringify(lease)), ms);
      } catch (error: any) {
        if (error.code === 'LOCK_LOST' && moment() >= until) return; // It may have run out first.
        throw error;
      }
      keptUntil(end);
    }
    await sleep(random.between(5, 150));
    if (random.chance(0.2)) return;
    keptUntil(Math.min(until, moment()));
    await this.locks.endLease(lease);
  }
}

/** The reason with which a caller gives up waiting. */
export const CANCELLED = new Error('The caller has given up.');
