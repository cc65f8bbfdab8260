import type { Lock, LockService, SnowflakeService, Strategy } from 'nestjs-distributed';
import { Caller, CANCELLED, type Handler, type Surroundings } from './caller.js';
import { BEAT, JOB, LANES, LEASE, LONG_ORDERS, LONG_TTL, type Lane, type Order, type SideLane } from './lanes.js';
import { Random } from './random.js';

/** A new transfer is due so often, in milliseconds. */
const TRANSFER_INTERVAL = 150;

/** Books a transfer with this receipt, unless it is booked. It resolves to the ledger's receipt, or with `rollsBack` rejects. */
export type Pay = (id: number, receipt: string, rollsBack: boolean) => Promise<string>;

export interface Application {
  readonly locks: LockService;
  readonly ids?: SnowflakeService;
  readonly strategy: Pick<Strategy, 'offers' | 'maxTtl'>;
  /** It runs the release, in which a call that nobody awaits re-enters, and overload starves `once` and leases. */
  readonly released?: boolean;
  /** Some instances run the release, whose `forget` doesn't reach a run that is under way. */
  readonly mixed?: boolean;
  /** Has the job `JOB` call `run` for each tick, until the function that it returns is called. */
  schedule?(run: (due: number, lock: Lock) => Promise<void>): () => void;
  /** Where there is a wallet. */
  readonly pay?: Pay;
  /** Runs `listener` at once, as an event bus does. */
  emit?(listener: () => void): void;
  /** Calls `handler` from a method with `@WithLock`, where there is Nest. */
  decorated?(keys: string[], handler: Handler): Promise<unknown>;
}

/** Starts an application as a supervisor would: the server may be down, or the dead may still have every slot. */
export async function supervised<App>(start: () => Promise<App>, sleep: Surroundings['sleep']) {
  for (;;) {
    try {
      return await start();
    } catch (error: any) {
      if (!['BACKEND_UNAVAILABLE', 'WORKER_ID_UNAVAILABLE'].includes(error.code)) throw error;
      await sleep(200);
    }
  }
}

/** What one application does: it takes locks in every lane, and issues ids. */
export class Workload {
  readonly caller: Caller;
  /** For each contended lane, and for `ids`: when the latest success began. */
  readonly #progress = new Map<string, number>();
  readonly #running = new Set<Promise<unknown>>();
  readonly #random: Random;
  #lanes: readonly Lane[] = [];
  #lastTick = -1;
  #stopping = false;
  #stopJob: (() => void) | undefined;
  /** When the job's last run here ended. It asks for its lock again after that. */
  #lastRunAt: number;
  /** The latest tick that this application has completed. */
  completedTick = -Infinity;

  constructor(
    private readonly app: Application,
    private readonly here: Surroundings,
    private readonly seed: string,
  ) {
    this.caller = new Caller(app.locks, here);
    this.#random = new Random(seed);
    this.#lastRunAt = here.startedAt;
  }

  start(lanes: readonly Lane[], sideLanes: readonly SideLane[]) {
    const {
      ids,
      pay,
      strategy: { offers },
    } = this.app;
    this.#lanes = lanes;
    if (ids) {
      this.#progress.set('ids', -Infinity);
      this.#repeat('ids', 90, (random) => this.#issue(ids, random));
    }
    for (const lane of lanes) {
      this.#progress.set(lane, -Infinity);
      this.#repeat(lane, 90, (random) => this.#contend(lane, LANES[lane](random), random));
    }
    if (pay) {
      this.#progress.set('wallet', -Infinity);
      // All workers send each transfer at about the same time, and later send old ones again.
      this.#repeat('wallet', 150, (random) => this.#transfer(pay, 0, random));
      this.#repeat('retries', 300, (random) => this.#transfer(pay, random.between(0, 5000), random));
    }
    const sides: Record<SideLane, () => void> = {
      free: () => this.#repeat('free', 300, () => this.takeFreeKey()),
      common: () =>
        this.#repeat('common', 390, () =>
          this.#withLock('common', { keys: ['common'], options: { onBusy: 'skip' } }, 5),
        ),
      tick: () => this.#onEachBeat(0, (beat) => this.#tick(beat)),
      billing: () => (this.#stopJob = this.app.schedule?.((due, lock) => this.#runTick(due, lock))),
      handOver: () => this.#onEachBeat(BEAT / 2, (beat) => this.#queueUp(beat)),
      once: () => {
        // Two callers, which share a request when they meet.
        for (const name of offers.includes('once') ? ['once', 'once too'] : [])
          this.#repeat(name, 400, (random) =>
            !this.app.mixed && random.chance(0.15)
              ? this.caller.operate('forget', 'answer')
              : this.caller.once('answer', random),
          );
      },
      lease: () =>
        this.#repeat('lease', 400, (random) =>
          offers.includes('lease') && random.chance(0.6)
            ? this.caller.lease('seat', random)
            : this.#contend('seat', { keys: ['seat'], options: {} }, random),
        ),
      turns: () => {
        // The release competes for the key with plain calls.
        if (offers.includes('turns') || this.app.released) this.#repeat('turns', 500, (random) => this.#rush(random));
      },
      long: () => {
        for (const [index, order] of LONG_ORDERS.entries())
          this.#repeat(`long ${index}`, 150, (random) => this.#holdLong(order(random), random));
      },
    };
    for (const lane of sideLanes) sides[lane]();
  }

  /** Whether every contended lane has had a lock, and ids were issued, since that moment. */
  hasWorked(since: number) {
    return [...this.#progress.values()].every((at) => at > since);
  }

  /** Resolves when every call has settled. */
  async stop() {
    this.#stopping = true;
    this.#stopJob?.();
    this.#stopJob = undefined;
    while (this.#running.size > 0) await Promise.all(this.#running);
  }

  /** Asks for a key that only this application uses, and again the moment that it has given it back. */
  async takeFreeKey() {
    const random = this.#random;
    const keys = [`free:${this.here.name}:${random.integer(0, 1e9)}`];
    for (let turn = 0; turn < 2 && !this.#stopping; turn++) {
      const patience = random.pick<Order['options']>([{ onBusy: 'skip' }, { wait: 0 }, { wait: 200 }]);
      await this.#withLock('free', { keys, options: { ...patience, ...this.#release(random) } }, 5);
    }
  }

  /** Tries once for each key of the lane `long`. */
  tryLongKeys() {
    const tryOnce = ({ keys, options }: Order) =>
      this.#withLock('long', { keys, options: { ...options, ttl: LONG_TTL, onBusy: 'skip' } }, 5);
    return Promise.all(LONG_ORDERS.map((order) => tryOnce(order(this.#random))));
  }

  /** Asks for the next tick a little before the other workers do, and then calls `meanwhile`. */
  async tickEarly(meanwhile: () => unknown) {
    const beat = Math.ceil((this.here.moment() + 60) / BEAT);
    await this.here.sleep(beat * BEAT - 40 - this.here.moment());
    await Promise.all([this.#tick(beat), meanwhile()]);
  }

  /** Makes `count` calls of every kind in quick bursts, on keys that no lane uses. The history has only their failures. */
  async overload(count: number, wait: number) {
    const { locks, strategy, released } = this.app;
    const take = {
      lock: (key: string) => locks.withLock(key, () => {}, { wait }),
      once: (key: string) => locks.once(key, () => {}, { keep: 100, wait }),
      lease: (key: string) => locks.lease(key, { ttl: 100, wait }),
    };
    const kinds = (['lock', 'once', 'lease'] as const).filter(
      (kind) => kind === 'lock' || (!released && strategy.offers.includes(kind)),
    );
    const refusals = ['LOCK_TIMEOUT', 'BACKEND_UNAVAILABLE', 'SHUTTING_DOWN'];
    const calls: Promise<unknown>[] = [];
    for (let call = 0; call < count; call++) {
      const number = call % Math.ceil(count / 4);
      const [kind, key, asked] = [
        kinds[number % kinds.length]!,
        `load:${this.here.name}:${number}`,
        this.here.moment(),
      ];
      const failed = (error: any) => refusals.includes(error.code) || this.caller.failedSince(asked, kind, key, error);
      calls.push(take[kind](key).catch(failed));
      if (call % 500 === 499) await this.here.sleep(1);
    }
    await Promise.all(calls);
  }

  /** Makes `count` more calls at once: on contended keys, on free ones, for the result and for the lease. */
  burst(count: number) {
    const random = this.#random;
    for (let call = 0; call < count; call++) {
      const lane = random.pick(this.#lanes) as Lane | undefined;
      if (random.chance(0.15)) this.track(this.caller.once('answer', random));
      else if (random.chance(0.1)) this.track(this.caller.lease('seat', random));
      else
        this.track(lane && random.chance(0.6) ? this.#contend(lane, LANES[lane](random), random) : this.takeFreeKey());
    }
  }

  /** Has `stop` wait for `work`. */
  track(work: Promise<unknown>) {
    const running = work.finally(() => this.#running.delete(running));
    this.#running.add(running);
  }

  #repeat(name: string, longestPause: number, step: (random: Random) => unknown) {
    const random = new Random(`${this.seed}/${name}`);
    const loop = async () => {
      while (!this.#stopping) {
        await step(random);
        await this.here.sleep(random.between(10, longestPause));
      }
    };
    this.track(loop());
  }

  /** All workers share the true time, and so the number of each beat. */
  #onEachBeat(offset: number, step: (beat: number) => Promise<unknown>) {
    const loop = async () => {
      for (let beat = 0; ; this.track(step(beat))) {
        beat = Math.max(beat + 1, Math.ceil((this.here.moment() - offset) / BEAT));
        await this.here.sleep(Math.max(1, beat * BEAT + offset - this.here.moment()));
        if (this.#stopping) return;
      }
    };
    this.track(loop());
  }

  async #tick(beat: number) {
    if (beat <= this.#lastTick) return;
    this.#lastTick = beat;
    const options = { onBusy: 'skip', holdAtLeast: BEAT, ttl: 2 * LEASE } as const;
    await this.#withLock('tick', { keys: [`tick:${beat}`], options }, 5);
  }

  /** One run of the job. Now and then it throws. */
  async #runTick(due: number, lock: Lock) {
    const { record, moment } = this.here;
    const throws = this.#random.chance(0.04);
    const take = async (handler: Handler, call: number) => {
      lock.signal.addEventListener('abort', () => record(moment(), { type: 'lost', call }));
      await handler(lock);
      lock.assertHeld();
      if (throws) throw CANCELLED;
    };
    const order = { keys: [JOB], options: {}, due, asked: this.#lastRunAt };
    const run = this.caller.lock('billing', order, this.#random, take);
    this.track(run);
    if ((await run) !== undefined) this.completedTick = Math.max(this.completedTick, due);
    this.#lastRunAt = moment();
    if (throws) throw new Error('The run fails.');
  }

  /** Sends the transfer that was due `age` ms ago until it gets a receipt. Any error leaves open whether it was booked. */
  async #transfer(pay: Pay, age: number, random: Random) {
    const { name, moment, record, sleep } = this.here;
    // The database has 32 bits for it.
    const id = Math.floor((moment() - age) / TRANSFER_INTERVAL) % 2 ** 31;
    for (; !this.#stopping; await sleep(50)) {
      const at = moment();
      try {
        const receipt = await pay(id, `${name}/${at}`, random.chance(0.05));
        record(moment(), { type: 'paid', id, receipt });
        return void this.#progress.set('wallet', at);
      } catch (error) {
        record(moment(), { type: 'log', message: `The transfer ${id} failed. ${error}` });
      }
    }
  }

  #queueUp(beat: number) {
    const options = { wait: 2400, ttl: Math.min(9000, this.app.strategy.maxTtl ?? Infinity) };
    return this.#withLock('handOver', { keys: [`turn:${beat}`], options }, 20);
  }

  /** Makes several calls for one key at once. Most are short enough to share a turn. */
  #rush(random: Random) {
    const usesTurns = !this.app.released && random.chance(0.85);
    const order = { keys: ['hot'], options: usesTurns ? { callsPerTurn: random.pick([2, 4, 16]) } : {} };
    const call = () => this.#contend('turns', order, random, random.chance(0.85) ? 1 : undefined);
    return Promise.all(Array.from({ length: random.integer(2, 6) }, call));
  }

  #holdLong({ keys, options }: Order, random: Random) {
    const order = { keys, options: { ...options, ttl: LONG_TTL, wait: LEASE / 2 }, isOver: () => this.#stopping };
    // A call that begins beside such a holder has to wait for longer than the module's `wait`.
    const startsAnother = !this.app.released && random.chance(0.15);
    const take = (handler: Handler, call: number) => {
      const starting: Handler = (lock) => (this.#startUnawaited({ keys, options }, call, random), handler(lock));
      return this.app.locks.withLock(keys, startsAnother ? starting : handler, order.options);
    };
    return this.caller.lock('long', order, random, take, random.between(LEASE / 2, LONG_TTL / 2));
  }

  #withLock(lane: string, order: Order, length: number) {
    const take = (handler: Handler) => this.app.locks.withLock(order.keys, handler, order.options);
    return this.caller.lock(lane, order, this.#random, take, length);
  }

  #release(random: Random) {
    return random.chance(0.25) ? { awaitRelease: false } : {};
  }

  /** Takes the lock in one of the ways that there are. */
  async #contend(lane: string, { keys, options: given }: Order, random: Random, length?: number) {
    const { locks, decorated } = this.app;
    const way = random.between(0, 1);
    const options: Order['options'] = { ...given, ...this.#release(random) };
    if (way < 0.3) {
      // The module's defaults.
    } else if (way < 0.5) options.wait = Infinity;
    else if (way < 0.65) options.wait = random.integer(50, LEASE);
    else if (way < 0.7) options.onBusy = 'skip';
    else if (way < 0.75) options.signal = this.caller.timeout(50);
    else if (way < 0.8) options.maxHold = 60;
    if (way >= 0.3 && random.chance(0.4)) options.signal ??= this.caller.signal;

    const take = async (handler: Handler, call: number) => {
      if (way < 0.3 && decorated && Object.keys(options).length === 0) return decorated(keys, handler);
      if (way < 0.8) {
        const startsAnother = !this.app.released && random.chance(0.12);
        const starting: Handler = (lock) => (
          this.#startUnawaited({ keys, options: given }, call, random),
          handler(lock)
        );
        return locks.withLock(keys, startsAnother ? starting : handler, options);
      }
      const inner = { ...options, holdAtLeast: undefined };
      if (way < 0.88) return locks.withLock(keys, () => locks.withLock(keys, handler, inner), options);
      const lock = await (way < 0.96 ? locks.acquire(keys, given) : locks.tryAcquire(keys, given));
      if (!lock) return;
      try {
        await handler(lock);
        lock.assertHeld();
      } finally {
        await lock.release();
      }
    };
    const entered = await this.caller.lock(lane, { keys, options }, random, take, length);
    if (entered !== undefined && this.#progress.has(lane)) this.#progress.set(lane, entered);
  }

  /** Inside a handler: asks for the same keys in a call that nobody awaits, or in an event's listener. */
  #startUnawaited({ keys, options }: Order, caller: number, random: Random) {
    const { locks, emit } = this.app;
    const isEvent = emit !== undefined && random.chance(0.4);
    const take = (handler: Handler) =>
      new Promise<void>((resolve, reject) => {
        if (isEvent) emit(() => void locks.withLock(keys, handler, options).then(() => resolve(), reject));
        else void locks.withLock(keys, handler, options).catch(reject).finally(resolve);
      });
    const order = { keys, options, patient: true, startedBy: isEvent ? undefined : caller };
    this.track(this.caller.lock('unawaited', order, random, take));
  }

  #issue(service: SnowflakeService, random: Random) {
    const at = this.here.moment();
    try {
      // More than 16, so that two generators in one slot and one millisecond are sure to meet.
      const ids = random.chance(0.5)
        ? service.nextBatch(20)
        : Array.from({ length: 20 }, () => BigInt(service.nextId()));
      const runs: [string, number][] = [];
      ids.forEach((id: bigint, index: number) => {
        if (id - 1n === ids[index - 1]) runs.at(-1)![1]++;
        else runs.push([`${id}`, 1]);
      });
      this.here.record(at, { type: 'ids', slot: service.parse(ids[0]!).workerId, runs });
      this.#progress.set('ids', at);
    } catch (error) {
      this.caller.failed('ids', error);
    }
  }
}
