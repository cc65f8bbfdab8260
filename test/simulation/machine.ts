import type { Distributed, Strategy } from 'nestjs-distributed/core';
import type { Locker } from '../../lib/core/lock/locker.js';
import type { Surroundings } from '../chaos/caller.js';
import type { Event } from '../chaos/history.js';
import { BEAT, JOB, LEASE, SNOWFLAKE, type Lane, type SideLane } from '../chaos/lanes.js';
import { observed } from '../chaos/observed.js';
import { Random } from '../chaos/random.js';
import { supervised, Workload, type Application } from '../chaos/workload.js';
import { ModelBackend } from './backend.js';
import type { Core } from './core.js';
import { Leader } from './leader.js';
import { Network } from './network.js';
import { SimulatedProcess } from './process.js';
import type { ModelServer } from './server.js';
import type { World } from './world.js';

/** How the applications of one episode are set up, and what they do. */
export interface Setting {
  readonly seed: string;
  readonly lanes: readonly Lane[];
  readonly sideLanes: readonly SideLane[];
  readonly leaders: boolean;
  /** Without shared locks, the callers of `once` queue for the key. */
  readonly offersShared: boolean;
  readonly suspends: boolean;
  readonly latency: number;
  readonly maxUnanswered: number | undefined;
  readonly connect: 'await' | 'background';
  readonly onOutage: 'wait' | 'throw';
}

/** What the machines of one episode share. */
export interface Stage {
  readonly core: Core;
  readonly world: World;
  readonly server: ModelServer;
  readonly history: Event[];
}

/** One instance of the application. Its wall clock and its network outlast its processes. */
export class Machine {
  readonly network: Network;
  process!: SimulatedProcess;
  workload!: Workload;
  #app!: Distributed;
  #leader: Leader | undefined;
  #starts = 0;

  constructor(
    readonly name: string,
    private readonly stage: Stage,
    private readonly setting: Setting,
  ) {
    this.network = new Network(stage.world, new Random(`${setting.seed}/${name}/network`), setting.latency);
  }

  /** Starts a process, and resolves once its application works. */
  boot() {
    const { world, history } = this.stage;
    const name = `${this.name}.${++this.#starts}`;
    const clockOffset = this.process?.clockOffset ?? 0;
    const crashed = (error: any) => history.push({ at: world.now, by: name, type: 'crash', message: `${error.stack}` });
    const process = (this.process = new SimulatedProcess(world, new Random(`${this.setting.seed}/${name}`), crashed));
    process.clockOffset = clockOffset;
    const here: Surroundings = {
      name,
      startedAt: world.now,
      record: (at, happening) => void history.push({ at, by: name, ...happening }),
      moment: () => process.moment(),
      sleep: process.sleep,
      suspends: this.setting.suspends,
    };
    return process.call(() => this.#start(here));
  }

  finishWork() {
    return this.process.call(() => this.#stopWork());
  }

  /** Closes the application in the middle of its work. The process must then be free to exit. */
  async close() {
    const { process, stage } = this;
    await process.call(() => Promise.all([this.#stopWork(), this.#app.close()]));
    // The workload's own last timers need a moment.
    await stage.world.sleep(60);
    if ([...process.timers].some((timer) => timer.referenced)) {
      const message = `A timer keeps ${this.name} alive after its application has closed.`;
      stage.history.push({ at: stage.world.now, by: 'runner', type: 'leftover', message });
    }
    process.kill();
  }

  #stopWork() {
    this.#leader?.withdraw();
    return this.workload.stop();
  }

  async #start(here: Surroundings) {
    const { core } = this.stage;
    const { seed, lanes, sideLanes, leaders, connect, onOutage } = this.setting;
    const log = (message: string) => here.record(here.moment(), { type: 'log', message });
    const strategy = observed(this.#strategy(), here);
    const lock = { ttl: LEASE, wait: 3 * LEASE, onOutage };
    const options = { strategy, connect, lock, snowflake: SNOWFLAKE, shutdownTimeout: LEASE / 4 };
    const logger = { log() {}, warn: log, error: log };
    this.#app = await supervised(() => core.createDistributed({ ...options, logger }), here.sleep);
    const { locks, ids } = this.#app;
    const { locker } = locks as unknown as { locker: Locker };
    const schedule: Application['schedule'] = (run) => {
      const beats = core.every(BEAT);
      const definition = { key: JOB, settings: locker.settings({}), catchUp: 'all', schedule: () => beats } as const;
      const job = new core.Job(locker, { ...definition, run: ({ due }, held) => run(due.getTime(), held) }, logger);
      job.wake();
      return () => job.stop();
    };
    this.workload = new Workload({ locks, ids, strategy, schedule, emit: core.asEvent }, here, `${seed}/${here.name}`);
    this.workload.start(lanes, sideLanes);
    if (!leaders) return;
    this.#leader = new Leader(core, locks, this.workload.caller, new Random(`${seed}/${here.name}/leader`));
    this.workload.track(this.#leader.stand());
  }

  #strategy(): Strategy {
    const { process, network, setting } = this;
    const { core, server } = this.stage;
    const unavailable = () => new core.BackendUnavailableError('The model server is out of reach.');
    return {
      name: 'model',
      offers: [
        ...(setting.offersShared ? (['shared'] as const) : []),
        'limit',
        'holdAtLeast',
        'revoke',
        'once',
        'lease',
        'list',
        'ticks',
        'turns',
      ],
      async connect({ restoreRecords }) {
        const route = { core, process, network, server, unavailable, restoreRecords };
        const backend = new ModelBackend(route, setting.maxUnanswered);
        await backend.ping().catch((error) => backend.close().then(() => Promise.reject(error)));
        return backend;
      },
    };
  }
}
