import { BackendUnavailableError } from '../../../lib/core/errors.js';
import type { Clock } from '../../../lib/core/snowflake/clock.js';
import { snowflakeSettings } from '../../../lib/core/snowflake/snowflake.options.js';
import { ReservedIds } from '../../../lib/core/snowflake/ids.js';

export const START = Date.UTC(2024, 0, 1);
export const YEAR = 365 * 24 * 3600 * 1000;

type Task = { due: number; run(): void; machine?: Machine; answer?: boolean };
type Change = (stored: string | undefined, now: number) => string | undefined;

/** What becomes of a machine's requests. `unacknowledged` ones are applied, and then fail. `held` ones wait. */
export type Link = 'up' | 'refused' | 'silent' | 'unacknowledged' | 'held';

const settle = () => new Promise((resolve) => process.nextTick(resolve));

/** A slot server and its clients in simulated time, so that minutes of faults take no time and repeat exactly. */
export class World {
  /** True time, in Unix milliseconds. */
  time = START;
  serverSkew = 0;
  records = new Map<number, string>();
  requests = 0;
  readonly tasks = new Set<Task>();

  machine() {
    return new Machine(this);
  }

  /** Starts ids on a new machine, letting time pass until that succeeds or fails. */
  async start(options: unknown = {}, machine = this.machine()) {
    await this.finish(machine.start(options));
    return machine;
  }

  record(slot = 0) {
    return JSON.parse(this.records.get(slot)!);
  }

  async pass(ms: number) {
    const end = this.time + ms;
    while (await this.#runNext(end));
    this.time = Math.max(this.time, end);
  }

  /** Lets time pass until the promise settles. */
  async finish<T>(promise: Promise<T>) {
    let settled = false;
    promise.finally(() => (settled = true)).catch(() => {});
    const end = this.time + 600_000;
    while (await this.#runNext(end, () => settled));
    if (!settled) throw new Error('Still waiting after ten simulated minutes');
    return promise;
  }

  async #runNext(end: number, done = () => false) {
    // The first tick may come before the promise callbacks that are queued; the second comes after all of them.
    await settle().then(settle);
    let next: Task | undefined;
    for (const task of this.tasks) {
      if (!task.machine?.frozen && task.due <= end && (!next || task.due < next.due)) next = task;
    }
    if (!next || done()) return false;
    this.tasks.delete(next);
    this.time = Math.max(this.time, next.due);
    next.run();
    return true;
  }
}

/** One process, with its own clock and its own link to the server. */
export class Machine {
  skew = 0;
  /** A frozen machine runs no timer and hears no answer. One that never thaws has crashed. */
  frozen = false;
  link: Link = 'up';
  latency = 1;
  ids!: ReservedIds;
  readonly #timeouts = new Set<() => void>();
  readonly logs: string[] = [];
  readonly warnings: string[] = [];

  readonly clock: Clock = {
    now: () => Math.floor(this.world.time) + this.skew,
    elapsed: () => this.world.time - START,
    nextReading: () => (this.world.time++, this.clock.now()),
    after: (ms, run) => {
      const task = { due: this.world.time + ms, run, machine: this };
      this.world.tasks.add(task);
      return () => this.world.tasks.delete(task);
    },
  };

  constructor(readonly world: World) {}

  get service() {
    return this.ids.service;
  }

  /** The fields of a new id. */
  next() {
    return this.service.parse(this.service.nextId());
  }

  prepare(options: unknown) {
    const logger = { log: (line) => this.logs.push(line), warn: (line) => this.warnings.push(line) };
    this.ids = new ReservedIds(snowflakeSettings(options), 5000, logger, this.clock);
    return this;
  }

  async start(options: unknown) {
    await this.prepare(options).ids.reserve(this);
  }

  /** As an application closes: the requests that are still unanswered are dropped last. */
  async stop() {
    await this.world.finish(this.ids.stop());
    for (const cancel of this.#timeouts) cancel();
  }

  updateSlot(slot: number, change: Change, timeout = Infinity) {
    return new Promise<void>((resolve, reject) => {
      const cancel = this.clock.after(timeout, () => reject(new BackendUnavailableError('No answer in time.')), true);
      this.#timeouts.add(cancel);
      void this.#readAndSet(slot, change)
        .finally(() => (cancel(), this.#timeouts.delete(cancel)))
        .then(resolve, reject);
    });
  }

  /** A read and then a compare-and-set, each with its own round trip, as on a real server. */
  async #readAndSet(slot: number, change: Change) {
    const { world } = this;
    for (;;) {
      const [stored, now] = await this.#ask(() => [world.records.get(slot), world.time + world.serverSkew] as const);
      const next = change(stored, now);
      if (next === undefined) return;
      if (await this.#ask(() => world.records.get(slot) === stored && world.records.set(slot, next), true)) return;
    }
  }

  #ask<T>(apply: () => T, writes = false) {
    this.world.requests++;
    return new Promise<T>((resolve, reject) => {
      const send = (delay: number) => this.world.tasks.add({ due: this.world.time + delay, run: arrive });
      const fail = () => reject(new BackendUnavailableError('The server is away.'));
      const arrive = () => {
        if (this.link === 'silent') return;
        if (this.link === 'held') return void send(250);
        if (this.link === 'refused') return void this.clock.after(this.latency, fail, true);
        const answer = apply();
        const run = writes && this.link === 'unacknowledged' ? fail : () => resolve(answer);
        this.world.tasks.add({ due: this.world.time + this.latency, run, machine: this, answer: true });
      };
      send(this.latency);
    });
  }
}

/** What `call` throws. */
export function thrownBy(call: () => unknown): any {
  try {
    call();
  } catch (error) {
    return error;
  }
  throw new Error('It did not throw');
}

export function increasing(ids: readonly bigint[] | BigInt64Array) {
  for (let i = 1; i < ids.length; i++) if (ids[i]! <= ids[i - 1]!) return false;
  return true;
}
