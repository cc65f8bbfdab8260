import { inspect } from 'node:util';
import { beforeAll, describe, expect, test } from '@jest/globals';
import { DistributedHealthIndicator } from 'nestjs-distributed';
import { redis } from 'nestjs-distributed/redis';
import { startApp } from '../../../support/app.js';
import { DRIVERS, owned } from '../../../support/ioredis.js';
import { RedisCluster } from '../../../support/redis-cluster.js';
import { RedisServer } from '../../../support/redis-server.js';
import { until } from '../../../support/time.js';
import { appAt, hangUp, tryOnce } from './support.js';

const username = 'locks';

/** Makes `password` the only one, and ends the connections, as a provider does when a token expires. */
async function rotate(server: RedisServer, password: string) {
  await server.admin.acl('SETUSER', username, 'on', 'resetpass', `>${password}`, '~*', '&*', '+@all');
  await hangUp(server);
}

let server: RedisServer;
let cluster: RedisCluster;
beforeAll(
  async () =>
    void ([server, cluster] = await Promise.all([
      RedisServer.start(),
      RedisCluster.start({ shards: 1, flags: ['--cluster-announce-ip', '127.0.0.1'] }),
    ])),
);

describe.each(DRIVERS)("a new password on the user's client of ioredis $version", ({ Redis, Cluster }) => {
  test('is used at the next reconnect', async () => {
    await rotate(server, 'first');
    const client = owned(
      new Redis({ host: '127.0.0.1', port: server.port, username, password: 'first', lazyConnect: true }),
    );
    const app = await appAt({ client });
    client.options.password = 'second';
    await rotate(server, 'second');
    expect(await tryOnce(app)).toBe('ran');
  });

  test('is used by each node of a Cluster', async () => {
    await rotate(cluster.nodes[0]!, 'first');
    const client = owned(
      new Cluster(cluster.seeds, { lazyConnect: true, redisOptions: { username, password: 'first' } }),
    );
    const app = await appAt({ client });
    client.options.redisOptions!.password = 'second';
    await rotate(cluster.nodes[0]!, 'second');
    expect(await tryOnce(app)).toBe('ran');
  });
});

describe('a password function', () => {
  test('is asked for each connection, and a failure of it is an outage that passes', async () => {
    let password = async () => 'first';
    await rotate(server, 'first');
    const app = await appAt({ url: server.url, username, password: () => password() });
    password = async () => 'second';
    await rotate(server, 'second');
    expect(await tryOnce(app)).toBe('ran');

    password = () => Promise.reject(new Error('no token today'));
    await rotate(server, 'third');
    await expect(tryOnce(app)).rejects.toThrow(/password function failed: no token today/);
    password = async () => 'third';
    expect(await until(() => tryOnce(app))).toBe('ran');
  });

  test.each<[string, () => any, RegExp]>([
    ['gives nothing', () => undefined, /password function gave no string/],
    ['hangs', () => new Promise(() => {}), /password function gave no answer/],
  ])('that %s fails start-up, and is named', async (_, password, message) => {
    await expect(appAt({ url: server.url, password }, { connectTimeout: 1500 })).rejects.toThrow(message);
  });
});

test('a provider that has the services injected can be logged, and shows no password', async () => {
  await rotate(server, 's3cret');
  const { app, locks, ids } = await startApp({ strategy: redis({ url: server.url, username, password: 's3cret' }) });
  const provider = { locks, ids, health: app.get(DistributedHealthIndicator) };
  expect(inspect(provider, { depth: null }).includes('s3cret')).toBe(false);
  expect(JSON.stringify(provider)).toBe('{"locks":{},"ids":{},"health":{}}');
});
