import { readFileSync } from 'node:fs';
import { beforeAll, describe, expect, test } from '@jest/globals';
import slotOf from 'cluster-key-slot';
import type { Lease } from 'nestjs-distributed';
import { owned } from '../../../support/ioredis.js';
import { RedisServer } from '../../../support/redis-server.js';
import { until } from '../../../support/time.js';
import { stageOn, startShardedEndpoint, untilWaiting } from './support.js';

const SCRIPT = readFileSync('test/strategies/redis/single/released-script.lua', 'utf8');
const RELEASED_RESULT = '{"version":1,"value":[[0,"theirs"]]}';

/** Stands for an instance of the last release on the lock `key`: it listens as one does, and runs that release's script. */
async function releasedInstance(node: RedisServer, namespace: string, tag: string) {
  const process = `${namespace}/1/old`;
  const messages: string[] = [];
  const listener = owned(node.admin.duplicate()).on('message', (_, message) => messages.push(message));
  await listener.subscribe(`nestjs-distributed:${process}`);
  const keys = [`${namespace}:{${tag}}:token`, `${namespace}:lock:key`, `{${namespace}:lock:key}:result`];
  const step = async (...args: unknown[]): Promise<any> =>
    ((await node.admin.eval(SCRIPT, 3, ...keys, JSON.stringify([args]), process, '{', '}:')) as unknown[])[0];
  const grant = () => until(() => Number(messages.find((message) => /^[1-9]/.test(message))?.split(' ')[1]));
  return { step, counter: keys[0]!, grant };
}

/** The released Cluster client's tag for the token counter of a lock. */
function slotTag(lock: string) {
  for (let tag = 0; ; tag++) if (slotOf(`${tag}`) === slotOf(lock)) return `${tag}`;
}

describe.each(['one server', 'a sharded endpoint'])('beside a released instance on %s', (where) => {
  let endpoint: { node: RedisServer; url: string; port: number };
  beforeAll(async () => {
    const node = where === 'one server' ? await RedisServer.start() : undefined;
    endpoint = node ? { node, url: node.url, port: node.port } : await startShardedEndpoint();
  });

  async function stage() {
    const { app, namespace, name } = stageOn(endpoint);
    const old = await releasedInstance(endpoint.node, namespace, where === 'one server' ? 'fence' : slotTag(name));
    return { locks: await app(), old, name };
  }

  test('each waits for the other and wakes it, and tokens grow even while the clock is behind them', async () => {
    const { locks, old } = await stage();
    await endpoint.node.admin.set(old.counter, '8000000000000000');
    expect(await old.step('acquire', '1', '60000', 0)).toBe(8000000000000001);
    const granted = locks.acquire('key');
    await untilWaiting(locks, 1);
    await old.step('release', '1');
    expect((await granted).fencingToken).toBe(8000000000000002);
    await old.step('acquire', '2', '60000', 60_000);
    await untilWaiting(locks, 1);
    await (await granted).release();
    expect(await old.grant()).toBeGreaterThan(8000000000000002);
  });

  test('a lease keeps it out, and ending the lease wakes it', async () => {
    const { locks, old } = await stage();
    const lease = await locks.lease('key', { ttl: '10 min' });
    for (const kind of [[], [0, 'shared', '1'], [0, 'limited', '2']])
      expect(await old.step('acquire', '1', '60000', 0, ...kind)).toEqual(['busy']);
    await old.step('acquire', '2', '60000', 60_000);
    await locks.endLease(lease);
    expect(await old.grant()).toBeGreaterThan(lease.fencingToken);
  });

  test('it sees our lease as a lease, which it can extend, end and revoke', async () => {
    const { locks, old, name } = await stage();
    const { fencingToken } = await locks.lease('key', { ttl: '10 min' });
    const [, , , [kind, , token]] = await old.step('inspect', 0, '0');
    expect([kind, token]).toEqual(['lease', fencingToken]);
    expect(await old.step('changeLease', `${token}`, 3_600_000)).toBe(1);
    expect(await endpoint.node.admin.pttl(name)).toBeGreaterThan(600_000);
    expect(await old.step('changeLease', `${token}`, 0)).toBe(1);
    await locks.lease('key', { ttl: '10 min' });
    const [, , , [, , next, owner]] = await old.step('inspect', 0, '0');
    await old.step('revoke', `${next}`, owner);
    expect(await locks.tryAcquire('key')).not.toBeNull();
  });

  test('its lease, which has no secret, can be extended and ended', async () => {
    const { locks, old } = await stage();
    const fencingToken = await old.step('acquire', '1', '60000', 0);
    await old.step('becomeLease', '1', 60_000);
    expect((await locks.inspect('key')).holders).toMatchObject([{ kind: 'lease', fencingToken }]);
    const lease = { key: 'key', fencingToken, expiresAt: 0, strategy: 'default' } as Lease;
    expect(await locks.endLease(await locks.extendLease(lease, '10 min'))).toBe(true);
    expect(await locks.tryAcquire('key')).not.toBeNull();
  });

  test('once waits for its run and gets its result, and it finds our result when it is woken', async () => {
    const { locks, old } = await stage();
    await old.step('acquire', '1', '60000', 0);
    const call = locks.once('key', () => 'ran twice', { keep: '1 min' });
    await untilWaiting(locks, 1);
    expect(await old.step('storeResult', '1', JSON.stringify(RELEASED_RESULT), 60_000)).toBe(1);
    await old.step('release', '1');
    expect(await call).toBe('theirs');

    await locks.forget('key');
    const handler = async () => void (await old.step('acquire', '2', '60000', 60_000, 0, 'shared', '1'));
    await locks.once('key', handler, { keep: '1 min' });
    await old.grant();
    expect(JSON.parse(JSON.parse((await old.step('readResult'))[0]))).toMatchObject({ version: 1 });
  });

  test('a forget leaves its holder able to renew, store and release, and ours is still a holder to it', async () => {
    const { locks, old } = await stage();
    const token = await old.step('acquire', '1', '60000', 0);
    await locks.forget('key');
    expect(await old.step('renew', '1', '60000')).toBe(token);
    expect(await old.step('storeResult', '1', JSON.stringify(RELEASED_RESULT), 60_000)).toBe(1);
    await old.step('release', '1');
    const { fencingToken } = await locks.acquire('key', { wait: 0 });
    await locks.forget('key');
    expect(await old.step('acquire', '2', '60000', 0)).toEqual(['busy']);
    expect((await old.step('inspect', 0, '0'))[3]).toMatchObject({ 0: 'exclusive', 2: fencingToken });
  });

  test.each([[[]], [[0, 'shared', '1']]])(
    'revoking its lock %p refuses its renewals, and passes the key on only when its ttl ends',
    async (kind) => {
      const { locks, old } = await stage();
      const token = await old.step('acquire', '1', '1000', 0, ...kind);
      const next = locks.acquire('key');
      const revoked = locks.revoke('key');
      let expiry = token / 1000 + 1000;
      await until(async () => {
        const sentAt = Date.now();
        if (typeof (await old.step('renew', '1', '1000')) !== 'number') return true;
        expiry = sentAt + 1000;
      });
      // A token is the server's time of the grant.
      expect((await next).fencingToken / 1000).toBeGreaterThanOrEqual(Math.floor(expiry));
      expect(await revoked).toBe(1);
    },
  );
});
