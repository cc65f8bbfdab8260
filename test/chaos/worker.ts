import { Child } from '../support/child.js';
import { Proxy } from '../support/proxy.js';
import { moment } from '../support/time.js';
import type { Recorder } from './history.js';
import type { Servers } from './set-ups/set-up.js';

export interface WorkerSetup {
  /** The worker's program, as `Child` names it. */
  readonly fixture: string;
  readonly folder: string;
  readonly seed: string;
  readonly lanes: readonly string[];
  readonly record: Recorder;
}

/** One machine: its clock and its way to each server outlast the processes that run on it. */
export class Worker {
  child!: Child;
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
    for (const port of servers.ports) proxies.set(port, await Proxy.start(port));
    return new Worker(name, proxies, servers, setup);
  }

  /** Starts a process, and resolves once its application works. */
  async boot() {
    const { fixture, record, ...config } = this.setup;
    const child = (this.child = await Child.start(fixture, {
      ...config,
      ...this.servers.strategies((port) => this.proxies.get(port)!.port),
      clockOffset: this.#clockOffset,
    }));
    void child.exited.then((end) => {
      if (this.#mayEnd === child) return;
      record(moment(), { type: 'crash', message: `${this.name} ended with ${end}: ${child.output.slice(-2000)}` });
    });
    await this.startApplication();
  }

  startApplication() {
    return this.child.call('start', `${this.name}.${++this.#starts}`);
  }

  kill() {
    this.#mayEnd = this.child;
    return this.child?.kill();
  }

  /** Steps the clock to another of these offsets from the true time. */
  async stepClock(choose: (offsets: number[]) => number) {
    const offsets = [0, -40, 40, -2500, 2500, -3_600_000, 3_600_000];
    this.#clockOffset = choose(offsets.filter((offset) => offset !== this.#clockOffset));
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
