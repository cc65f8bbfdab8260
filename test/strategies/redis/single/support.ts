import { randomUUID } from 'node:crypto';
import { describe, test } from '@jest/globals';
import { Redis, type Cluster } from 'ioredis';
import type { DistributedOptions, LockService } from 'nestjs-distributed';
import { redis, type RedisStrategyOptions } from 'nestjs-distributed/redis';
import { strategyContract } from 'nestjs-distributed/testing';
import { startApp } from '../../../support/app.js';
import { Child } from '../../../support/child.js';
import { onCleanup } from '../../../support/cleanup.js';
import { Proxy } from '../../../support/proxy.js';
import { RedisCluster } from '../../../support/redis-cluster.js';
import type { RedisServer } from '../../../support/redis-server.js';
import { until } from '../../../support/time.js';

/** A client to copy settings from. It never connects. */
export const clientOn = (url: string) => new Redis(url, { lazyConnect: true });

/** The contract's cases, several at a time. They get a client, since jest forbids importing the driver between tests. */
export function describeContract(client: () => Redis | Cluster, options: { minReplicas?: number } = {}) {
  describe('the contract', () => {
    for (const { name, run } of strategyContract(() => redis({ client: client(), ...options })))
      test.concurrent(name, () => run());
  });
}

/** Starts apps, here or in child processes, that share a namespace of their own. `name` is where the lock `key` is stored. */
export function stageOn(server: { url: string; port: number }, defaults: DistributedOptions = {}) {
  const options = { namespace: randomUUID(), snowflake: false as const, lock: { wait: '20s' }, ...defaults };
  const app = async (url = server.url, more: RedisStrategyOptions = {}) =>
    (await startApp({ strategy: redis({ url, ...more }), ...options })).locks;
  return {
    app,
    child: (fixture = 'app') =>
      Child.start(fixture, { strategy: { kind: 'redis', options: { url: server.url } }, ...options }),
    namespace: options.namespace,
    name: `${options.namespace}:lock:key`,
    async behindProxy() {
      const proxy = await Proxy.start(server.port);
      return { proxy, locks: await app(proxy.url) };
    },
  };
}

export const untilWaiting = (locks: LockService, count: number) =>
  until(async () => (await locks.inspect('key')).waiting === count);

/** The flags for a server that lacks these commands. */
export const without = (...commands: string[]) => commands.flatMap((name) => ['--rename-command', name, '']);

/** Imitates shards behind one endpoint: a Cluster of one node, which the user `plain` can't ask for its slots. */
export async function startShardedEndpoint(...flags: string[]) {
  const cluster = await RedisCluster.start({ shards: 1, flags });
  const node = cluster.nodes[0]!;
  await node.admin.call('ACL', 'SETUSER', 'plain', 'on', '>plain', '~*', '&*', '+@all', '-cluster');
  return { node, port: node.port, url: node.url.replace('//', '//plain:plain@') };
}

/** Runs `work`, and returns the commands that each script called meanwhile, if it touched `lock`. */
export async function scriptsDuring(server: RedisServer, lock: string, work: () => Promise<unknown>) {
  const monitor = await server.admin.monitor();
  onCleanup(() => monitor.disconnect());
  const scripts: string[][][] = [];
  let calls: string[][] = [];
  let ended = false;
  monitor.on('monitor', (_: string, command: string[], source: string) => {
    if (source === 'lua') return void calls.push(command);
    ended ||= command[0] === 'echo';
    calls = [];
    if (!ended && command.includes(lock)) scripts.push(calls);
  });
  await work();
  await server.admin.echo('');
  await until(() => ended);
  return scripts;
}
