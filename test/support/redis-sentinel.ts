import { spawn } from 'node:child_process';
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { Redis } from 'ioredis';
import { onCleanup } from './cleanup.js';
import { freePort } from './ports.js';
import { Program, scratchFolder } from './program.js';
import { isMaster, QUICK_SYNC, startReplica, untilReplicated } from './redis-replicas.js';
import { RedisServer } from './redis-server.js';
import type { StrategySpec } from './strategy-spec.js';
import { until } from './time.js';

const NAME = 'locks';

/** One Sentinel process. It keeps what it has learnt in its file, also over a restart. */
export class Sentinel {
  program!: Program;
  readonly admin: Redis;
  readonly #file = join(scratchFolder(), 'sentinel.conf');

  constructor(
    readonly port: number,
    settings: string[],
  ) {
    writeFileSync(this.#file, [`port ${port}`, 'bind 127.0.0.1', ...settings, ''].join('\n'));
    const options = { lazyConnect: true, retryStrategy: () => 20, maxRetriesPerRequest: null };
    this.admin = new Redis(port, '127.0.0.1', options).on('error', () => {});
    onCleanup(() => (this.admin.disconnect(), this.program && this.kill()));
  }

  async boot() {
    const child = spawn(process.env.REDIS_SERVER ?? 'redis-server', [this.#file, '--sentinel']);
    const program = (this.program = new Program(child, false));
    await until(() => program.output.includes('+monitor') || !program.running);
    if (!program.running) throw new Error(`Sentinel did not start:\n${program.output}`);
  }

  kill() {
    return this.program.kill();
  }

  ask(...words: string[]): Promise<any> {
    return this.admin.call('SENTINEL', ...words);
  }
}

/** A master, its replicas, and the Sentinels that watch them. */
export class RedisSentinels {
  constructor(
    readonly servers: RedisServer[],
    readonly sentinels: Sentinel[],
  ) {}

  /** A master that is silent for `downAfter` ms is replaced. One Sentinel decides at once; several hold an election. */
  static async start({ replicas = 1, sentinels = 1, downAfter = 1500, flags = [] as string[] } = {}) {
    const master = await RedisServer.start(...QUICK_SYNC, ...flags);
    const others = await Promise.all(Array.from({ length: replicas }, () => startReplica(master.port, ...flags)));
    await untilReplicated(master, replicas);

    const ports = await Promise.all(Array.from({ length: sentinels }, () => freePort()));
    const idOf = (port: number) => `${port}`.padStart(40, '0');
    const settingsOf = (port: number) =>
      [
        `myid ${idOf(port)}`,
        `monitor ${NAME} 127.0.0.1 ${master.port} ${Math.floor(sentinels / 2) + 1}`,
        `down-after-milliseconds ${NAME} ${downAfter}`,
        `failover-timeout ${NAME} 3000`,
        ...others.map((replica) => `known-replica ${NAME} 127.0.0.1 ${replica.port}`),
        ...ports
          .filter((each) => each !== port)
          .map((each) => `known-sentinel ${NAME} 127.0.0.1 ${each} ${idOf(each)}`),
      ].map((line) => `sentinel ${line}`);
    const group = new RedisSentinels(
      [master, ...others],
      ports.map((port) => new Sentinel(port, settingsOf(port))),
    );
    await Promise.all(group.sentinels.map((sentinel) => sentinel.boot()));
    return group;
  }

  /** The address, as `redis()` and ioredis take it. */
  get options() {
    return { name: NAME, sentinels: this.sentinels.map(({ port }) => ({ host: '127.0.0.1', port })) };
  }

  spec(options = {}): StrategySpec {
    return { kind: 'redis', options: { ...this.options, ...options } };
  }

  /** The master that a Sentinel names. While the one it names is dead, this waits for the next. */
  master() {
    return until(async () => {
      const [, port] = await this.#sentinel.ask('get-master-addr-by-name', NAME);
      return this.servers.find((server) => server.port === Number(port) && server.program.running);
    });
  }

  /** Has a replica promoted while the master lives, and returns it. The old master takes writes for some seconds more. */
  async failover() {
    const old = await this.master();
    return until(async () => {
      const master = await this.master();
      if (master !== old) return master;
      // It refuses while a failover runs, and until it has heard from a replica.
      await this.#sentinel.ask('failover', NAME);
    });
  }

  /** Thaws or starts every process, and waits until all other servers replicate the master. */
  async boot() {
    for (const each of [...this.sentinels, ...this.servers]) if (each.program.running) each.program.thaw();
    for (const sentinel of this.sentinels) if (!sentinel.program.running) await sentinel.boot();
    await until(async () => {
      const master = await this.master();
      return isMaster(master);
    });
    const master = await this.master();
    for (const server of this.servers) {
      if (!server.program.running) await server.boot();
      // The Sentinels would do the same, but only after ten seconds or so.
      if (server !== master) await server.admin.replicaof('127.0.0.1', master.port);
    }
    await untilReplicated(master, this.servers.length - 1);
  }

  get #sentinel() {
    return this.sentinels.find(({ program }) => program.running)!;
  }
}
