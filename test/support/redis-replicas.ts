import { RedisServer } from './redis-server.js';
import { until } from './time.js';

/** Makes a replica's first copy start at once, and never wait for a disk. */
export const QUICK_SYNC = ['--repl-diskless-sync-delay', '0', '--repl-diskless-load', 'swapdb'];

export async function isMaster(server: RedisServer) {
  return /^role:master/m.test(await server.admin.info('replication'));
}

/** Starts a replica of the server, or the proxy, on `port`. */
export function startReplica(port: number, ...flags: string[]) {
  return RedisServer.start(...QUICK_SYNC, '--replicaof', '127.0.0.1', `${port}`, ...flags);
}

/** Waits until `count` replicas confirm a new write. A replica is listed as online before it does. */
export async function untilReplicated(master: RedisServer, count: number) {
  const probe = "redis.call('SET', KEYS[1], '') redis.call('DEL', KEYS[1])";
  await until(async () => {
    await master.admin.eval(probe, 1, 'probe');
    return (await master.admin.wait(count, 100)) >= count;
  });
}
