import { join } from 'node:path';
import { beforeAll, describe, expect, jest, test } from '@jest/globals';
import type { RedisStrategyOptions } from 'nestjs-distributed/redis';
import { onCleanup } from '../../../support/cleanup.js';
import { DRIVERS, owned } from '../../../support/ioredis.js';
import { freePort } from '../../../support/ports.js';
import { scratchFolder } from '../../../support/program.js';
import { startReplica } from '../../../support/redis-replicas.js';
import { Sentinel } from '../../../support/redis-sentinel.js';
import { RedisServer } from '../../../support/redis-server.js';
import { block, sleep, until } from '../../../support/time.js';
import { appAt, certificateFor, host, tryOnce } from './support.js';

const expectAdvice = (address: RedisStrategyOptions, advice: RegExp, connectTimeout = 1500) =>
  expect(appAt(address, { connectTimeout })).rejects.toThrow(advice);
const expectToWork = async (address: RedisStrategyOptions) => expect(await tryOnce(await appAt(address))).toBe('ran');

let server: RedisServer;
beforeAll(async () => void (server = await RedisServer.start()));

describe("start-up's advice works when it is followed", () => {
  test.each([
    ['maxmemory', '1', '0', /raise its maxmemory/],
    ['min-replicas-to-write', '1', '0', /lower the server's min-replicas-to-write/],
    ['maxclients', '1', '100', /raise the server's maxclients/i],
  ])('on a server with %s %s', async (setting, bad, good, advice) => {
    onCleanup(() => server.admin.config('SET', setting, good));
    await server.admin.config('SET', setting, bad);
    await expectAdvice({ url: server.url }, advice);
    await server.admin.config('SET', setting, good);
    await expectToWork({ url: server.url });
  });

  test('on a replica', async () => {
    await expectAdvice({ url: (await startReplica(server.port)).url }, /give the address of its master/);
    await expectToWork({ url: server.url });
  });

  test('on a server without WAIT', async () => {
    const { url } = await RedisServer.start('--rename-command', 'WAIT', '');
    await expectAdvice({ url, minReplicas: 1 }, /leave minReplicas out/, 20_000);
    await expectToWork({ url });
  });

  test('on a server without a command that locks need', async () => {
    const own = await RedisServer.start('--rename-command', 'ZADD', '');
    await expectAdvice({ url: own.url }, /ZADD.*turn them on again/, 20_000);
    own.flags.length = 0;
    await own.restart();
    await expectToWork({ url: own.url });
  });

  test('on a socket that is not there', async () => {
    const path = join(scratchFolder(), 'socket');
    await expectAdvice({ path }, /Check the path of the socket/);
    await RedisServer.start('--unixsocket', path);
    await expectToWork({ path });
  });

  test('on a Sentinel with a password of its own', async () => {
    const port = await freePort();
    await new Sentinel(port, ['requirepass secret', `sentinel monitor locks ${host} ${server.port} 1`]).boot();
    const address = { sentinels: `${host}:${port}`, name: 'locks' };
    await expectAdvice(address, /Check sentinelUsername and sentinelPassword/, 20_000);
    await expectToWork({ ...address, sentinelPassword: 'secret' });
  });
});

describe('TLS', () => {
  let certificate: ReturnType<typeof certificateFor>;
  let secure: RedisServer;
  let port: number;
  beforeAll(async () => {
    certificate = certificateFor('localhost');
    port = await freePort();
    const cluster = ['--cluster-enabled', 'yes', '--cluster-port', `${await freePort()}`, '--tls-cluster', 'yes'];
    const tls = ['--tls-port', `${port}`, '--tls-auth-clients', 'no', ...certificate.flags];
    secure = await RedisServer.start(...tls, ...cluster, '--cluster-announce-ip', host);
    await secure.admin.call('CLUSTER', 'ADDSLOTSRANGE', 0, 16_383);
    await until(async () => (await secure.admin.cluster('INFO')).includes('cluster_state:ok'));
  });

  test('each mistake gets advice that leads to a connection', async () => {
    const ca = certificate.cert;
    await Promise.all([
      expectAdvice({ url: `redis://localhost:${port}` }, /use rediss:\/\//, 5000),
      expectAdvice({ url: `rediss://localhost:${server.port}` }, /has no TLS, use redis:\/\//, 5000),
      expectAdvice({ url: `rediss://localhost:${port}` }, /its authority as tls\.ca/, 5000),
      expectAdvice({ url: `rediss://${host}:${port}`, tls: { ca } }, /pass that name as tls\.servername/, 5000),
    ]);
    await expectToWork({ url: `rediss://${host}:${port}`, tls: { ca, servername: 'localhost' } });
    await expectToWork({ url: `valkeys://localhost:${port}`, tls: { ca: ca.replaceAll('\n', '\\n') } });
  });

  test('a close in the handshake with a server that is not trusted throws nothing uncaught', async () => {
    secure.program.freeze();
    onCleanup(() => (secure.program.thaw(), jest.useRealTimers()));
    // With fake timers, ioredis doesn't destroy the socket 100 ms after the close.
    jest.useFakeTimers({ doNotFake: ['nextTick', 'queueMicrotask', 'setImmediate', 'performance'] });
    let outcome: unknown;
    appAt({ url: `rediss://localhost:${port}` }, { connectTimeout: 200 }).catch(({ code }) => (outcome = code));
    await until(async () => outcome ?? (await sleep(200), void jest.advanceTimersByTime(200)));
    expect(outcome).toBe('BACKEND_UNAVAILABLE');
    secure.program.thaw();
    // Its certificate and its complaint about the close are then read together, and each is an error of the socket.
    block(300);
    jest.useRealTimers();
    await expectToWork({ url: `rediss://localhost:${port}`, tls: { ca: certificate.cert } });
  });

  test('a server that wants a client certificate says so', async () => {
    onCleanup(() => secure.admin.config('SET', 'tls-auth-clients', 'no'));
    await secure.admin.config('SET', 'tls-auth-clients', 'yes');
    const { cert, key } = certificate;
    const url = `rediss://localhost:${port}`;
    await expectAdvice({ url, tls: { ca: cert } }, /pass tls\.cert and tls\.key/);
    await expectToWork({ url, tls: { ca: cert, cert, key } });
  });

  describe.each(DRIVERS)('a Cluster on ioredis $version, whose nodes announce addresses,', ({ Cluster }) => {
    const clusterAt = (name: string) => ({
      client: owned(
        new Cluster([{ host: name, port }], { lazyConnect: true, redisOptions: { tls: { ca: certificate.cert } } }),
      ),
    });

    test('is reached by the name in its certificate, and by no other', async () => {
      await expectToWork(clusterAt('localhost'));
      await expectAdvice(clusterAt(host), /certificate/);
    });
  });
});
