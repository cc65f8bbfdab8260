import { inspect } from 'node:util';
import { beforeAll, describe, expect, test } from '@jest/globals';
import { redis, type RedisAddress } from 'nestjs-distributed/redis';
import { ADDRESS_OPTIONS, endpointOf } from '../../../../lib/strategies/redis/connection/endpoint.js';
import { startApp } from '../../../support/app.js';
import { DRIVERS, owned } from '../../../support/ioredis.js';
import { freePort } from '../../../support/ports.js';
import { Proxy } from '../../../support/proxy.js';
import { RedisServer } from '../../../support/redis-server.js';
import { moment, until } from '../../../support/time.js';

const SECRET = 'hunter2';
const host = '127.0.0.1';
const url = `redis://:${SECRET}@${host}:1`;

/** The error that `action` ends in. Nothing in it may show the password. */
async function failureOf(action: () => unknown) {
  const error: any = await Promise.resolve()
    .then(action)
    .then(
      () => undefined,
      (thrown) => thrown,
    );
  expect(inspect(error, { depth: null, showHidden: true })).not.toContain(SECRET);
  return error;
}

test.each([
  { url: undefined, host, port: 1 },
  { url: '', host, port: '1' },
  { url, host: undefined, port: NaN },
])('an address that is unset gives way to one that is set: %#', async (address) => {
  expect((await endpointOf('redis()', address)()).options).toMatchObject({ host, port: 1 });
});

test.each<[string, any, RegExp]>([
  ['no options', undefined, /redis\(\) must be an object/],
  ['a bare URL', url, /redis\(\) must be an object/],
  ['no address', { password: SECRET }, /needs an address/],
  ['an unset url', { url: undefined }, /url in redis\(\) is undefined\. Is its environment variable set/],
  ['an empty url', { url: ' ' }, /url in redis\(\) must be a string that isn't empty/],
  ['a url that kept its quotes', { url: `"${url}"` }, /begins with a quotation mark/],
  ['no address that is set', { url: undefined, host: undefined, port: undefined }, /url in redis\(\) is undefined/],
  ['a grace in bare seconds', { url, grace: 5 }, /grace in redis\(\).*write '5s'/],
  ['a url with no scheme', { url: `${SECRET}@${host}:1` }, /must look like redis:/],
  ['a url of another kind', { url: `http://:${SECRET}@${host}:1` }, /must look like redis:/],
  ['a url with no host', { url: 'redis://' }, /must look like redis:/],
  ...['/', '?', '#', '%', '%ff'].map((raw): [string, any, RegExp] => [
    `a raw ${raw} in a password`,
    { url: `redis://user:12${raw}${SECRET}@${host}:1` },
    /percent-encoded/,
  ]),
  ['a word for a database', { url: `${url}/locks` }, /must look like redis:/],
  ['a word for a database in the query', { url: `${url}?db=locks` }, /database of url in redis\(\) must be a whole/],
  ['two databases', { url: `${url}/0`, db: '3' }, /names the database 0, but db is 3/],
  ['a negative database', { host, db: -1 }, /db in redis\(\) must be a whole number/],
  ['two addresses', { url, host }, /has both url and host/],
  ['an unset host', { host: undefined, port: 1 }, /host in redis\(\) is undefined/],
  ['an unset port', { host, port: undefined }, /port in redis\(\) must be a whole number/],
  ['a URL as the host', { host: url }, /host name or IP address alone/],
  ['a port in the host', { host: `${host}:1` }, /host name or IP address alone/],
  ['a URL as the path', { path: url }, /a URL goes in url/],
  ['an unknown option', { url, pasword: SECRET }, /Unknown option 'pasword'/],
  ['no Sentinels', { sentinels: [], name: 'locks' }, /at least one/],
  ['Sentinels without a name', { sentinels: [{ host }] }, /name \(of the master\) in redis\(\) is undefined/],
  ['a URL as a Sentinel', { sentinels: [{ host: url }], name: 'locks' }, /host name or IP address alone/],
  ['an unset client', { client: undefined }, /must be an ioredis client/],
  ["another library's client", { client: { options: { url }, duplicate() {} } }, /must be an ioredis client/],
  ...[false, 'false', ' FALSE ', 0].map((tls): [string, any, RegExp] => [
    `rediss:// with tls: ${inspect(tls)}`,
    { url: url.replace('redis', 'rediss'), tls },
    /url in redis\(\) and tls disagree/,
  ]),
  ['valkeys:// with tls=false', { url: `${url.replace('redis', 'valkeys')}?tls=false` }, /and tls disagree/],
  ['a word for tls', { url, tls: 'on' }, /tls in redis\(\) must be true, false, or an object/],
  ['a path for a certificate', { url, tls: { ca: '/etc/ca.pem' } }, /ca of tls in redis\(\).*readFileSync/],
  ['tls that Sentinels would ignore', { sentinels: [{ host }], name: 'a', tls: {} }, /Add enableTLSForSentinelMode/],
  ['an unknown family', { url, family: '5' }, /family in redis\(\) must be 4 or 6/],
  ['an unknown family in the query', { url: `${url}?family=ip` }, /family in url in redis\(\) must be 4 or 6/],
  ['a word for keepAlive', { url, keepAlive: 'long' }, /keepAlive in redis\(\) must be a whole number/],
  ['a word for noDelay', { url, noDelay: 'never' }, /noDelay in redis\(\) must be 'true' or 'false'/],
  ['an object as the password', { host, password: { SECRET } }, /password in redis\(\) must be a string/],
  ['two passwords', { url, password: () => SECRET }, /has a password, but password is a function/],
  ['text as natMap', { url, natMap: '{}' }, /natMap in redis\(\) must be an object or a function/],
  ['a fraction of a replica', { url, minReplicas: 0.5 }, /minReplicas in redis\(\) must be a whole number/],
  ['a number as the prefix', { url, prefix: 1 }, /prefix in redis\(\) must be a string/],
])('%s is refused at once', async (_, options, message) => {
  expect(await failureOf(() => redis(options))).toMatchObject({
    code: 'OPTIONS_INVALID',
    message: expect.stringMatching(message),
  });
});

let server: RedisServer;
beforeAll(async () => {
  server = await RedisServer.start();
  await server.admin.acl('SETUSER', 'locks', 'on', '>a/b#c', 'allkeys', 'allchannels', 'allcommands');
  await server.admin.acl('SETUSER', 'digits', 'on', '>1234', 'allkeys', 'allchannels', 'allcommands');
});

test('an address as it comes from the environment works', async () => {
  const addresses = [
    { url: ` REDIS://locks:a%2Fb%23c@${host}:${server.port}/2\n` },
    { url: `${server.url}/2`, db: '2' },
    { host: ` ${host} `, port: ` ${server.port} `, db: '2', password: undefined },
    { url: `valkey://locks@${host}:${server.port}?db=2&family=4`, password: 'a/b#c', tls: 'false' },
    { url: `redis://:a%2Fb%23c@localhost:${server.port}/2`, username: 'locks', family: ' 4 ', tls: '', db: '' },
    { url: `${server.url}/2`, username: 'digits', password: 1234, family: 'IPv4', keepAlive: '1000', noDelay: 'true' },
    { url: `${server.url}/2`, protocol: '3', replyMapping: 'resp3', commandTimeout: '1', stringNumbers: 'true' },
  ];
  for (const address of addresses as unknown as RedisAddress[]) {
    const { locks } = await startApp({ strategy: redis(address), snowflake: false });
    expect(await locks.withLock('key', () => server.admin.info('keyspace'))).toMatch(
      /^# Keyspace\s+db2:keys=3,\S+\s*$/,
    );
  }
});

test('options reach ioredis in the types that it needs', async () => {
  const given = { sentinels: 'a:1, b, [::1]:2', name: 7, tls: { rejectUnauthorized: 'false', ca: '' }, family: '6' };
  const flags = { enableTLSForSentinelMode: 'true', updateSentinels: 'false', keepAlive: 'false', sentinelTLS: 'true' };
  expect((await endpointOf('redis()', { ...given, ...flags })()).options).toMatchObject({
    sentinels: [
      { host: 'a', port: 1 },
      { host: 'b', port: 26_379 },
      { host: '::1', port: 2 },
    ],
    name: '7',
    tls: { rejectUnauthorized: false },
    family: 6,
    enableTLSForSentinelMode: true,
    updateSentinels: false,
    keepAlive: null,
    sentinelTLS: {},
  });
});

test.each(DRIVERS)('every option that ioredis $version has a default for is known', ({ Redis }) => {
  const { options } = new Redis({ lazyConnect: true });
  expect(ADDRESS_OPTIONS).toEqual(expect.arrayContaining(Object.keys(options)));
});

test('a prefix with half a hash tag fails start-up', async () => {
  await expect(startApp({ strategy: redis({ url: server.url, prefix: '{app:' }) })).rejects.toThrow(/whole hash tag/);
});

describe.each(DRIVERS)('start-up on ioredis $version', ({ Redis, Cluster }) => {
  const clientOf = (options: object) => owned(new Redis({ host, port: server.port, lazyConnect: true, ...options }));
  const clusterOf = (port: number) =>
    owned(new Cluster([`redis://locks:${SECRET}@${host}:${port}`], { lazyConnect: true }));

  async function expectRefusal(client: any, port: number, message: RegExp, connectTimeout = 50_000) {
    const startedAt = moment();
    const error = await failureOf(() => startApp({ strategy: redis({ client }), connectTimeout }));
    expect(error).toMatchObject({ code: 'BACKEND_UNAVAILABLE', message: expect.stringMatching(message) });
    expect(error.message).toContain(`${host}:${port}`);
    expect(moment() - startedAt).toBeLessThan(Math.min(connectTimeout, 20_000) + 2000);
    expect(client.status).toBe('wait');
  }

  test('fails at once on a wrong password, and leaves no connection', async () => {
    await expectRefusal(
      clientOf({ username: 'locks', password: SECRET }),
      server.port,
      /Check the user name and password/,
    );
    await expectRefusal(clusterOf(server.port), server.port, /Check the user name and password/);
    await until(async () => (await server.admin.info('clients')).includes('connected_clients:1\r'));
  });

  test('fails at once on a missing password', async () => {
    const { port } = await RedisServer.start('--requirepass', SECRET);
    await expectRefusal(clientOf({ port }), port, /Check the user name and password/);
  });

  test('does not repeat a password that the server has echoed', async () => {
    const { port } = await RedisServer.start('--rename-command', 'AUTH', '', '--rename-command', 'HELLO', '');
    await expectRefusal(clientOf({ port, password: SECRET }), port, /unknown command/, 700);
  });

  test('fails at once on a database that does not exist', () =>
    expectRefusal(clientOf({ db: 16 }), server.port, /Check the database number/));

  test('fails at once on a Cluster client for a plain server', () =>
    expectRefusal(
      owned(new Cluster([{ host, port: server.port }], { lazyConnect: true })),
      server.port,
      /This is no Cluster/,
    ));

  test('fails at connectTimeout where nothing listens', async () => {
    const port = await freePort();
    await Promise.all([
      expectRefusal(clientOf({ port, password: SECRET }), port, /ECONNREFUSED.*raise connectTimeout/, 500),
      expectRefusal(
        clientOf({ sentinels: [{ host, port }], name: 'locks', sentinelPassword: SECRET }),
        port,
        /Sentinels of locks/,
        500,
      ),
      expectRefusal(clusterOf(port), port, /the Cluster of/, 500),
    ]);
  });

  test('fails at connectTimeout where nothing answers', async () => {
    const proxy = await Proxy.start(server.port);
    const { port } = proxy;
    proxy.drop();
    const clients = [
      clientOf({ port, password: SECRET }),
      clientOf({ sentinels: [{ host, port }], name: 'locks' }),
      clusterOf(port),
    ];
    await Promise.all(clients.map((client) => expectRefusal(client, port, /raise connectTimeout/, 300)));
  });

  test('outlasts connections that drop while they log in', async () => {
    const proxy = await Proxy.start(server.port);
    proxy.drop('replies');
    const starting = startApp({ strategy: redis({ client: clientOf({ port: proxy.port, connectionName: 'shop' }) }) });
    const greeted = async () =>
      ((await server.admin.client('LIST')) as string).match(/cmd=(?!NULL|client\|list)/g)?.length;
    await until(async () => (await greeted())! >= 2);
    proxy.heal();
    expect(await (await starting).locks.withLock('key', () => server.admin.client('LIST'))).toMatch(
      /name=shop .*name=shop /s,
    );
  });
});
