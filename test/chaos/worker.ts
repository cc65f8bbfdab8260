import { Child } from '../support/child.js';
import { Proxy } from '../support/proxy.js';
import { moment } from '../support/time.js';
import type { Recorder } from './history.js';
import { CLOCK_OFFSETS } from './lanes.js';
import type { Servers } from './set-ups/set-up.js';
import { STARVED } from './stalls.js';

export type Version = 'current' | 'released';

export interface WorkerSetup {
  /** The worker's program for each version, as `Child` names it. */
  readonly fixtures: Partial<Record<Version, string>>;
  readonly folder: string;
  readonly seed: string;
  readonly lanes: readonly string[];
  readonly sideLanes: readonly string[];
  readonly grace: number | undefined;
  readonly record: Recorder;
  readonly companions: number;
}

/** One machine: its clock and its way to each server outlast the processes that run on it. */
export class Worker {
  child!: Child;
  /** What its next process runs. */
  version: Version = 'current';
  #clockOffset = 0;
  #starts = 0;
  #mayEnd: Child | undefined;

  private constructor(
    readonly name: string,
    /** By the port of the server behind each. */
    readonly proxies: ReadonlyMap<number, Proxy>,
    private readonly servers: Servers,
    private readonly setup: WorkerSetup,
  ) {}

  static async create(name: string, servers: Servers, setup: WorkerSetup) {
    const proxies = new Map<number, Proxy>();
    for (const port of servers.ports) {
      const proxy = await Proxy.start(port);
      if (!servers.everyday)
        proxy.onAnswer = (ms) =>
          ms >= STARVED && setup.record(moment(), { type: 'stall', from: moment() - ms, atOnce: ms });
      proxies.set(port, proxy);
    }
    return new Worker(name, proxies, servers, setup);
  }

  /** Starts a process, and resolves once its application works. */
  async boot() {
    const { fixtures, record, folder, seed, lanes, sideLanes, grace, companions } = this.setup;
    const child = (this.child = await Child.start(fixtures[this.version]!, {
      folder,
      seed,
      lanes,
      sideLanes,
      grace: this.version === 'released' ? undefined : grace,
      companions,
      released: this.version === 'released',
      mixed: fixtures.released !== undefined,
      ...this.servers.strategies((port) => this.proxies.get(port)!.port),
      clockOffset: this.#clockOffset,
    }));
    void child.exited.then((end) => {
      if (this.#mayEnd === child) return;
      record(moment(), { type: 'crash', message: `${this.name} ended with ${end}: ${child.output.slice(-2000)}` });
    });
    await this.startApplication();
  }

  /** Those that are open, to any server. */
  get connections() {
    return [...this.proxies.values()].flatMap((proxy) => proxy.connections);
  }

  startApplication() {
    return this.child.call('start', `${this.name}.${++this.#starts}`);
  }

  /** Has its process start one more instance, which works for a moment and closes. */
  hostNewcomer() {
    return this.child.call('hostNewcomer', `${this.name}.${++this.#starts}`);
  }

  kill() {
    this.#mayEnd = this.child;
    return this.child?.kill();
  }

  /** Steps the clock to another of these offsets from the true time. */
  async stepClock(choose: (offsets: number[]) => number) {
    this.#clockOffset = choose(CLOCK_OFFSETS.filter((offset) => offset !== this.#clockOffset));
    await this.child.call('setClock', this.#clockOffset);
  }

  /** Closes the application, and resolves once nothing keeps the process alive. */
  async retire() {
    await this.child.call('close');
    this.#mayEnd = this.child;
    void this.child.call('allowExit');
    const end = await this.child.exited;
    if (end !== 0) throw new Error(`${this.name} ended with ${end}: ${this.child.output.slice(-2000)}`);
  }
}
