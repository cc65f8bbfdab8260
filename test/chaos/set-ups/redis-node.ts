import { readdirSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { freePort } from '../../support/ports.js';
import { RedisServer } from '../../support/redis-server.js';
import { SteppedClock } from '../../support/stepped-clock.js';
import { sleep } from '../../support/time.js';
import type { Fault } from '../fault.js';
import { LEASE } from '../lanes.js';
import type { Random } from '../random.js';

/** A Redis that keeps what it acknowledged when it is killed, and whose wall clock can be stepped. */
export class RedisNode extends RedisServer {
  #clock!: SteppedClock;

  static override async start() {
    // A write reaches the kernel before its reply is sent. Only a crash of the machine would need fsync.
    const node = new RedisNode(await freePort(), ['--appendonly', 'yes', '--appendfsync', 'no']);
    node.#clock = await SteppedClock.build();
    node.env = node.#clock.env;
    await node.boot();
    return node;
  }

  stepClock(ms: number) {
    return this.#clock.step(ms, async () => {
      const [seconds, micros] = await this.admin.time();
      return seconds! * 1000 + micros! / 1000;
    });
  }

  /** Removes the data of a server that was killed. */
  wipe() {
    for (const name of readdirSync(this.folder)) rmSync(join(this.folder, name), { recursive: true });
  }
}

/** Kills servers, and starts them again after `ms`. */
export async function restart<Server extends RedisServer>(
  servers: Server[],
  ms: number,
  meanwhile?: (server: Server) => void,
) {
  await Promise.all(servers.map((server) => server.kill()));
  if (meanwhile) servers.forEach(meanwhile);
  await sleep(ms);
  await Promise.all(servers.map((server) => server.boot()));
}

/** For servers without a log. A copy between master and replica leaves a snapshot, which they would load. */
export const restartEmpty = (server: RedisServer, ms: number) =>
  restart([server], ms, ({ folder }) => rmSync(join(folder, 'dump.rdb'), { force: true }));

/** An orderly shutdown, which takes a snapshot. */
export async function restartWithData(server: RedisServer, ms: number) {
  await server.admin.config('SET', 'save', '3600 1');
  await server.program.kill('SIGTERM');
  await restart([server], ms);
}

/** What an operator may do to any Redis without weakening a promise. */
export const flushAndDisconnect = (servers: RedisServer[]): Fault => ({
  name: 'flush scripts and close every client',
  family: 'server',
  async inject(ms) {
    for (const words of [
      ['SCRIPT', 'FLUSH'],
      ...['pubsub', 'normal'].map((type) => ['CLIENT', 'KILL', 'TYPE', type]),
    ]) {
      for (const { admin } of servers) await admin.call(words[0]!, words.slice(1));
      await sleep(ms / 4);
    }
  },
});

export const flush = (pick: (random: Random) => RedisServer | Promise<RedisServer>): Fault => ({
  name: 'flush all data',
  family: 'server',
  waives: ['exclusion', 'confirmed', 'ids'],
  withinGrace: true,
  inject: async (_, random) => (await pick(random)).admin.flushall(),
});

/** Kills a master that has taken writes for a while which its replica lacks. */
export async function killAheadOf(replica: RedisServer, master: RedisServer) {
  replica.program.freeze();
  await master.admin.call('CLIENT', 'KILL', 'TYPE', 'replica');
  await sleep(LEASE / 3);
  await master.kill();
  replica.program.thaw();
}

export async function keysLeft(servers: RedisServer[]) {
  const keys = await Promise.all(servers.map(({ admin }) => admin.keys('*')));
  return keys.flat().filter((key) => !/^\{\w+\}:(token|epoch|workers(:redlock)?|node)$|%ticks(:redlock)?$/.test(key));
}

/** Has ioredis dial `via(port)` wherever a Sentinel or a Cluster names `port`. */
export const natMap = (ports: number[], via: (port: number) => number) =>
  Object.fromEntries(ports.map((port) => [`127.0.0.1:${port}`, { host: '127.0.0.1', port: via(port) }]));
