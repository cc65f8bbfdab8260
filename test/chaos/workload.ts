import { Injectable } from '@nestjs/common';
import { LockService, SnowflakeService, WithLock, type Lock, type LockOptions } from 'nestjs-distributed';
import { moment, sleep } from '../support/time.js';
import type { Recorder } from './history.js';
import { LANES, LEASE, type Lane } from './lanes.js';
import { Random } from './random.js';

const READING_INTERVAL = 40;

type Handler = (lock: Lock) => Promise<void>;

/** What one application does: it takes locks in every lane and issues ids, and records all that it is told. */
@Injectable()
export class Workload {
  /** For each lane, and for `ids`: when the latest success began. */
  readonly #progress = new Map<string, number>();
  #loops: Promise<void>[] = [];
  #record!: Recorder;
  #confirmed!: string[];
  #calls = 0;
  #stopping = false;

  constructor(
    private readonly locks: LockService,
    private readonly ids: SnowflakeService,
  ) {}

  /** `confirmed` names the strategies that have `minReplicas`. */
  start(lanes: Lane[], seed: string, record: Recorder, confirmed: string[]) {
    this.#confirmed = confirmed;
    this.#record = record;
    this.#loops = [...lanes, 'ids' as const].map(async (lane) => {
      const random = new Random(`${seed}/${lane}`);
      this.#progress.set(lane, -Infinity);
      while (!this.#stopping) {
        if (lane === 'ids') this.#issue(random);
        else await this.#call(lane, random);
        await sleep(random.between(10, 90));
      }
    });
  }

  /** Resolves once every lane has had a lock, and ids were issued, since that moment. */
  async untilWorked(since: number) {
    while ([...this.#progress.values()].some((at) => at <= since)) await sleep(50);
  }

  /** Resolves when every call has settled. */
  async stop() {
    this.#stopping = true;
    await Promise.all(this.#loops);
  }

  @WithLock((keys: string[]) => keys)
  async decorated(_keys: string[], handler: Handler) {
    await handler(this.locks.current()!);
  }

  async #call(lane: Lane, random: Random) {
    const { keys, options }: { keys: string[]; options: LockOptions } = LANES[lane](random);
    const [call, asked] = [++this.#calls, moment()];
    let entered: number | undefined;
    let left: number | undefined;
    const handler: Handler = async (lock) => {
      this.#record((entered = moment()), {
        type: 'enter',
        call,
        asked,
        kind: options.shared ? 'shared' : options.limit ? 'limited' : 'exclusive',
        limit: options.limit ?? 1,
        tokens: Object.fromEntries(keys.map((key) => [key, lock.fencingTokenOf(key)])),
        keep: options.holdAtLeast as number | undefined,
        confirmed: this.#confirmed.includes(options.strategy ?? 'default') || undefined,
      });
      await this.#hold(call, lock, random);
      left = moment();
    };
    const outcome = await this.#take(keys, options, handler, random).then(
      () => (entered === undefined ? 'skipped' : 'ok'),
      (error) => (error.name === 'TimeoutError' ? 'cancelled' : (error.code ?? error.stack)),
    );
    this.#record(moment(), { type: 'settle', call, lane, outcome, left });
    if (outcome === 'ok') this.#progress.set(lane, entered!);
  }

  /** Takes the lock in one of the ways that there are. */
  async #take(keys: string[], options: LockOptions, handler: Handler, random: Random) {
    const { locks } = this;
    const way = random.between(0, 1);
    if (way < 0.3 && Object.keys(options).length === 0) return this.decorated(keys, handler);
    if (way < 0.5) return locks.withLock(keys, handler, { ...options, wait: Infinity });
    if (way < 0.65) return locks.withLock(keys, handler, { ...options, wait: Math.ceil(random.between(50, LEASE)) });
    if (way < 0.7) return locks.withLock(keys, handler, { ...options, onBusy: 'skip' });
    if (way < 0.75) return locks.withLock(keys, handler, { ...options, signal: AbortSignal.timeout(50) });
    if (way < 0.8) return locks.withLock(keys, handler, { ...options, maxHold: 60 });
    if (way < 0.88) {
      const inner = { ...options, holdAtLeast: undefined };
      return locks.withLock(keys, () => locks.withLock(keys, handler, inner), options);
    }
    const lock = await (way < 0.96 ? locks.acquire(keys, options) : locks.tryAcquire(keys, options));
    if (!lock) return;
    try {
      await handler(lock);
      lock.assertHeld();
    } finally {
      await lock.release();
    }
  }

  /**
   * Works for a while, now and then for longer than a lease. Some holders ask `held`, some only listen to the signal,
   * and some rely on their call's outcome alone. The time is always read first, so a pause can only understate a belief.
   */
  async #hold(call: number, lock: Lock, random: Random) {
    const length = random.chance(0.025) ? random.between(0.4, 1.4) * LEASE : random.between(5, 90);
    const style = random.pick(['asks', 'asks', 'asks', 'listens', 'trusts']);
    if (style === 'trusts') return sleep(length);
    const signal = style === 'listens' ? lock.signal : undefined;
    for (const end = moment() + length; ;) {
      const at = moment();
      if (!signal) this.#record(at, { type: 'read', call, held: lock.held, aborted: lock.signal.aborted });
      if (at >= end) return;
      await sleep(Math.max(5, Math.min(READING_INTERVAL, end - at)));
      // A signal needs the event loop. Every timer that was due at `at` has run by now.
      if (signal) this.#record(at, { type: 'read', call, aborted: signal.aborted });
    }
  }

  #issue(random: Random) {
    const at = moment();
    try {
      // More than 16, so that two generators in one slot and one millisecond are sure to meet.
      const ids = random.chance(0.5)
        ? this.ids.nextBatch(20)
        : Array.from({ length: 20 }, () => BigInt(this.ids.nextId()));
      const runs: [string, number][] = [];
      ids.forEach((id: bigint, index: number) => {
        if (id - 1n === ids[index - 1]) runs.at(-1)![1]++;
        else runs.push([`${id}`, 1]);
      });
      this.#record(at, { type: 'ids', slot: this.ids.parse(ids[0]!).workerId, runs });
      this.#progress.set('ids', at);
    } catch (error: any) {
      this.#record(at, { type: 'settle', call: ++this.#calls, lane: 'ids', outcome: error.code ?? error.stack });
    }
  }
}
