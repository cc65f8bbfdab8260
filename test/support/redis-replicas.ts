import { RedisServer } from './redis-server.js';
import { until } from './time.js';

/** Makes a replica's first copy start at once, and count as soon as it has arrived. */
export const QUICK_SYNC = ['--repl-diskless-sync', 'no'];

export async function isMaster(server: RedisServer) {
  return /^role:master/m.test(await server.admin.info('replication'));
}

/** Starts a replica of the server, or the proxy, on `port`. */
export function startReplica(port: number, ...flags: string[]) {
  return RedisServer.start(...QUICK_SYNC, '--replicaof', '127.0.0.1', `${port}`, ...flags);
}

/** Waits until `count` replicas confirm a new write. A replica is listed as online before it does. A Cluster needs a `key` of that master. */
export async function untilReplicated(master: RedisServer, count: number, key = '') {
  const probe = "redis.call('SET', KEYS[1], '') redis.call('DEL', KEYS[1])";
  await until(async () => {
    await master.admin.eval(probe, 1, `{${key}}probe`);
    return (await master.admin.wait(count, 100)) >= count;
  });
}
