import { randomUUID } from 'node:crypto';
import { beforeAll, describe, expect, test } from '@jest/globals';
import { Redis } from 'ioredis';
import { ServerConnection } from '../../../../lib/strategies/redis/connection/server-connection.js';
import type { Step } from '../../../../lib/strategies/redis/connection/step-queue.js';
import { Names } from '../../../../lib/strategies/redis/names.js';
import { onCleanup } from '../../../support/cleanup.js';
import { Proxy } from '../../../support/proxy.js';
import { RedisServer } from '../../../support/redis-server.js';
import { until } from '../../../support/time.js';
import { hangUp } from './support.js';

/** Adds each step's name to a list, in the order in which the server runs them. */
const SCRIPT = `local replies = {}
for index, step in ipairs(cjson.decode(ARGV[1])) do replies[index] = redis.call('RPUSH', KEYS[2], step[1]) end
return replies`;

let server: RedisServer;
beforeAll(async () => void (server = await RedisServer.start()));

async function connect(url: string) {
  const name = randomUUID();
  const warnings: string[] = [];
  const states: boolean[] = [];
  const connection = new ServerConnection(new Redis(url, { lazyConnect: true }), {
    script: SCRIPT,
    names: new Names('', name, undefined),
    onMessage() {},
    onChange: ({ listener: { working } }) => void (states.at(-1) === working || states.push(working)),
    onNoWakeUps: ({ message, remedy }) => void warnings.push(`${message} ${remedy}`),
  });
  onCleanup(() => connection.close());
  await until(() => !connection.problem);
  states.splice(0, Infinity, connection.listener.working);
  const send = (word: string, traits: Partial<Step> = {}) =>
    new Promise((answered, failed) =>
      connection.send({ key: name, encode: () => [word], answered, failed, ...traits }),
    );
  return { connection, send, warnings, states, name };
}

describe('steps', () => {
  test('beyond 2,048 wait in the process, where renewals and releases pass them and those who gave up drop out', async () => {
    const proxy = await Proxy.start(server.port);
    const { send, name } = await connect(proxy.url);
    proxy.hold('replies');
    let wanted = true;
    const early = Array.from({ length: 3000 }, () => send('request'));
    void send('', { encode: () => (wanted ? ['given up'] : undefined) });
    await until(async () => (await server.admin.llen(name)) >= 2048);
    wanted = false;
    const late = [send('last'), send('release', { priority: 'release' }), send('renewal', { priority: 'renewal' })];
    proxy.heal();
    await Promise.all([...early, ...late]);
    const ran = await server.admin.lrange(name, 0, -1);
    expect(['renewal', 'release', 'last', 'given up'].map((word) => ran.indexOf(word))).toEqual([2048, 2049, 3002, -1]);
  });

  test('keep their order if a second connection drops before all of them have been sent again', async () => {
    const proxy = await Proxy.start(server.port);
    const { send } = await connect(proxy.url);
    const indexes = Array.from({ length: 2048 }, (_, index) => index);
    const written: number[] = [];
    const requests = indexes.map((index) =>
      send('', {
        encode: () => {
          // The last step of the first connection ends it, and the first step of the second.
          if ([2048, 2049].includes(written.push(index))) proxy.reset();
          return ['request'];
        },
      }),
    );
    await new Promise((resolve) => setImmediate(resolve));
    // These go first on the second connection, which leaves no room for the last requests.
    const releases = Array.from({ length: 8 }, () => send('release', { priority: 'release' }));
    await Promise.all([...requests, ...releases]);
    expect(written).toEqual([...indexes, ...indexes.slice(0, -8), ...indexes]);
  });

  test('that each new connection dies of are not sent for ever', async () => {
    const proxy = await Proxy.start(server.port);
    const { send } = await connect(proxy.url);
    await expect(send('', { encode: () => (proxy.reset(), ['step']) })).rejects.toThrow(/keeps closing the connection/);
    await expect(send('step')).resolves.toBeGreaterThan(0);
  });
});

describe('wake-ups', () => {
  test('are proven again after a reconnect', async () => {
    const { states, warnings } = await connect(server.url);
    await hangUp(server);
    await until(() => states.length === 3);
    expect([states, warnings]).toEqual([[true, false, true], []]);
  });

  test('a listener that was dropped in silence is replaced on suspicion, and by itself with no call at all', async () => {
    const proxy = await Proxy.start(server.port);
    const [suspicious, idle] = [await connect(proxy.url), await connect(proxy.url)];
    expect(proxy.dropListeners()).toBe(2);
    await until(() => (suspicious.connection.listener.suspect(), suspicious.states.length === 3));
    expect(idle.states).toEqual([true]);
    await until(() => idle.states.length === 3);
    for (const { states, warnings } of [suspicious, idle])
      expect([states, warnings]).toEqual([[true, false, true], []]);
  });

  test.each([
    ['SUBSCRIBE is missing', ['--rename-command', 'SUBSCRIBE', ''], /unknown command/],
    ['PUBLISH is missing', ['--rename-command', 'PUBLISH', ''], /Unknown Redis command/],
    ['channels are denied', ['--user', 'default', 'on', 'nopass', '~*', '+@all', 'resetchannels'], /NOPERM/],
  ])('are known not to arrive where %s, and steps still run', async (_, flags, reason) => {
    const { connection, warnings, send } = await connect((await RedisServer.start(...flags)).url);
    expect(connection.listener.working).toBe(false);
    expect(warnings[0]).toMatch(reason);
    expect(await send('step')).toBe(1);
  });

  test('are known not to arrive where SUBSCRIBE succeeds and delivers nothing', async () => {
    const proxy = await Proxy.start(server.port);
    const { connection, warnings } = await connect(proxy.url);
    // From now on the listener reaches another server than the scripts do.
    proxy.targetPort = (await RedisServer.start()).port;
    proxy.connections.find(({ listens }) => listens)!.close();
    await until(() => warnings.length > 0);
    expect([connection.listener.working, warnings[0]]).toEqual([false, expect.stringContaining('did not arrive')]);
  });

  test("work once the warning's advice is followed", async () => {
    const own = await RedisServer.start('--user', 'default', 'on', 'nopass', '~*', '&*', '+@all', '-publish');
    const { connection, warnings } = await connect(own.url);
    expect(warnings[0]).toContain('allow SUBSCRIBE and PUBLISH');
    await own.admin.acl('SETUSER', 'default', '+publish');
    await hangUp(own);
    await until(() => connection.listener.working);
  });
});
