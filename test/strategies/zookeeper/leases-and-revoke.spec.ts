import { beforeAll, describe, expect, it } from '@jest/globals';
import type { Backend } from '../../../lib/core/strategy.js';
import { gate, sleep, until } from '../../support/time.js';
import { ZooKeeperServer } from '../../support/zookeeper-server.js';
import { connect, connectByProxy, hold, newKey, operator, spyOn, times, wait } from './support.js';

const LONG = 600_000;
const SECRET = 'ab'.repeat(32);

let server: ZooKeeperServer;
let admin: Awaited<ReturnType<typeof operator>>;
const open = () => connect({ connect: server.connect });
const nodes = (key: string) => admin.list(`/locks/${key}`);

beforeAll(async () => {
  server = await ZooKeeperServer.start();
  admin = await operator({ connect: server.connect });
});

const change = (backend: Backend, key: string, token: number, ms: number) =>
  backend.leases!.change(key, token, SECRET, ms);

async function lease(backend: Backend, key: string) {
  const holder = await hold(backend, key);
  expect(await backend.leases!.make(holder.ticket, SECRET, LONG)).toBe(true);
  await holder.release();
  return holder.token;
}

/** Keeps back the requests of a backend from its next write that `matches` on, until the proxy is healed. */
function stopAt(
  proxy: { hold(direction: 'requests'): void },
  method: 'create' | 'set' | 'delete',
  matches: (...args: any[]) => boolean,
) {
  const stopped = gate();
  let armed = true;
  spyOn(method, (original: any, ...args: unknown[]) => {
    if (armed && matches(...args)) {
      armed = false;
      proxy.hold('requests');
      stopped.open();
    }
    original(...args);
  });
  return stopped.opened;
}

describe('a lease', () => {
  it('is one node that is named like a hold, however often it is made or changed at once', async () => {
    const [backends, key] = [[await open(), await open()], newKey()];
    const holder = await hold(backends[0]!, key);
    const waiter = await wait(backends[1]!, key);
    await Promise.all(times(2, () => backends[0]!.leases!.make(holder.ticket, SECRET, LONG)));
    await holder.release();
    const changes = times(8, (n) => change(backends[n % 2]!, key, holder.token, LONG + n));
    expect(await Promise.all(changes)).toEqual(Array(8).fill(true));
    const holds = (await nodes(key)).filter((name) => name.includes('until'));
    expect(holds).toEqual([expect.stringMatching(/^_c_.{36}-until\d{13}-lock-0{10}$/)]);
    expect(JSON.parse((await admin.get(`/locks/${key}/${holds[0]}`))!.data)).toEqual({
      lease: true,
      fencingToken: holder.token,
      secretHash: SECRET,
    });
    expect(waiter.heard).toEqual(['busy']);
  });

  it('is extended in four round trips, each of which waits behind all that an overloaded process has sent', async () => {
    const [backend, key] = [await open(), newKey()];
    const token = await lease(backend, key);
    let roundTrips = 0;
    for (const method of ['create', 'list', 'get', 'set', 'delete'] as const) {
      spyOn(method, (original: any, ...args: unknown[]) => {
        const ordinal = roundTrips + 1;
        const counted =
          (reply: Function) =>
          (...answer: unknown[]) => {
            roundTrips = ordinal;
            reply(...answer);
          };
        original(...args.map((arg) => (typeof arg === 'function' ? counted(arg) : arg)));
      });
    }
    expect(await change(backend, key, token, LONG)).toBe(true);
    expect(roundTrips).toBe(4);
    expect(await nodes(key)).toHaveLength(1);
  });

  it('needs no secret if it was stored without one, also after an extension that gave one', async () => {
    const [backend, key] = [await open(), newKey()];
    const path = `/locks/${key}/_c_${'0'.repeat(36)}-until${Date.now() + LONG}-lock-0000000000`;
    await admin.ensure(path);
    await admin.set(path, '{"lease":true,"fencingToken":1}');
    expect(await change(backend, key, 1, LONG)).toBe(true);
    expect(await backend.leases!.change(key, 1, undefined, 0)).toBe(true);
    expect(await nodes(key)).toEqual([]);
  });

  it('is not brought back by an extension that arrives after its end', async () => {
    const [{ backend: slow, proxy }, other, key] = [await connectByProxy(server), await open(), newKey()];
    const token = await lease(slow, key);
    const stopped = stopAt(proxy, 'create', (path) => path.includes('/holds/'));
    const extended = change(slow, key, token, LONG);
    await stopped;
    const successor = await wait(other, key);
    expect(await change(other, key, token, 0)).toBe(true);
    await successor.hears('held');
    proxy.heal();
    expect(await extended).toBe(false);
    expect(await other.inspect(key)).toMatchObject({ holders: [{ fencingToken: successor.token }], waiting: 0 });
  });

  it("isn't extended from a node that a dead process only proposed, which ending it removes", async () => {
    const [backend, key] = [await open(), newKey()];
    const holder = await hold(backend, key);
    const proposed = `_c_${'0'.repeat(36)}-until${Date.now() + LONG}-lock-0000000000`;
    await admin.create(`/locks/${key}/${proposed}`, '{"lease":true,"fencingToken":1}');
    expect(await change(backend, key, 1, LONG)).toBe(false);
    expect(await change(backend, key, 1, 0)).toBe(false);
    expect(await backend.inspect(key)).toMatchObject({ holders: [{ fencingToken: holder.token }] });
    expect(await nodes(key)).toHaveLength(1);
  });

  it('can be changed after a process has died halfway through changing it', async () => {
    const [{ backend: dying, proxy }, other, key] = [await connectByProxy(server), await open(), newKey()];
    const token = await lease(other, key);
    const stopped = stopAt(proxy, 'set', (path, _, version) => path.includes('-until') && version === 0);
    change(dying, key, token, 2 * LONG).catch(() => {});
    await stopped;
    expect(await other.leases!.change(key, token, undefined, 0)).toBe(false);
    expect(await nodes(key)).toHaveLength(2);
    expect(await change(other, key, token, LONG)).toBe(true);
    expect(await nodes(key)).toHaveLength(1);
    expect(await other.leases!.change(key, token, undefined, 0)).toBe(false);
    expect(await change(other, key, token, 0)).toBe(true);
    await hold(other, key, { queue: false });
  });

  it('is extended though the replies are lost', async () => {
    const [{ backend, proxy }, key] = [await connectByProxy(server), newKey()];
    const token = await lease(backend, key);
    let armed = true;
    spyOn('create', (original, ...args) => (armed && proxy.drop('replies'), original(...args)));
    const extended = change(backend, key, token, 2 * LONG);
    await until(async () => (await nodes(key)).length === 2);
    armed = false;
    proxy.heal();
    expect(await extended).toBe(true);
    expect(await nodes(key)).toHaveLength(1);
    expect(await change(backend, key, token, 0)).toBe(true);
  });

  it.each(['confirms its new node', 'removes its old node'])(
    'keeps the key and is extended if the connection drops as it %s',
    async (step) => {
      const [backend, other, key] = [await open(), await open(), newKey()];
      const token = await lease(backend, key);
      const waiter = await wait(other, key);
      let armed = true;
      const dropAt = (connection: { drop(): void }, path: string) => {
        if (!armed || !path.includes('-until')) return;
        armed = false;
        connection.drop();
      };
      spyOn('set', function (original, path, data, version, reply) {
        if (step.startsWith('confirms') && version === 0) dropAt(this, path);
        original(path, data, version, reply);
      });
      spyOn('delete', function (original, path, ...rest) {
        dropAt(this, path);
        original(path, ...rest);
      });
      expect([await change(backend, key, token, 2 * LONG), armed]).toEqual([true, false]);
      expect([(await nodes(key)).length, waiter.heard]).toEqual([2, ['busy']]);
      expect(await change(other, key, token, 0)).toBe(true);
      await waiter.hears('held');
    },
  );

  it('stays ended if an extension whose replies were lost is repeated while its nodes are being removed', async () => {
    const [{ backend, proxy }, other, key] = [await connectByProxy(server), await open(), newKey()];
    const token = await lease(backend, key);
    const first = `/locks/${key}/${(await nodes(key))[0]}`;
    let armed = true;
    spyOn('create', (original, ...args) => (armed && proxy.drop('replies'), original(...args)));
    const extended = change(backend, key, token, 2 * LONG);
    await until(async () => (await admin.get(first))!.stat.version === 2);
    armed = false;

    // The other process's deletes are late, from that of the first node on.
    const [stopped, goOn] = [gate(), gate()];
    let late = false;
    spyOn('delete', function (original, path, ...rest) {
      const others = this.address.port === server.port;
      late ||= others && path === first;
      if (!late || !others) return original(path, ...rest);
      stopped.open();
      void goOn.opened.then(() => original(path, ...rest));
    });
    const ended = change(other, key, token, 0);
    await stopped.opened;
    proxy.heal();
    await extended;
    goOn.open();
    expect([await ended, await nodes(key)]).toEqual([true, []]);
  });

  it('leaves no timer in the process that made it, once another has ended it', async () => {
    const maker = await connect({ connect: server.connect, sessionTimeout: 500 }); // It sweeps that often.
    const [other, key] = [await open(), newKey()];
    const holder = await hold(maker, key);
    await maker.leases!.make(holder.ticket, SECRET, 2000);
    const end = performance.now() + 2000;
    await holder.release();
    expect(await change(other, key, holder.token, 0)).toBe(true);
    const deleted: string[] = [];
    spyOn('delete', (original, path, ...rest) => (deleted.push(path), original(path, ...rest)));
    await sleep(end + 100 - performance.now());
    expect(deleted.filter((path) => path.includes(`${key}/`))).toEqual([]);
  });

  it.each([
    ['requests', true],
    ['replies', false],
  ] as const)('is ended though the connection loses its %s and is cut', async (direction, answer) => {
    const [{ backend, proxy }, key] = [await connectByProxy(server), newKey()];
    const token = await lease(backend, key);
    let armed = true;
    spyOn('delete', (original, path, ...args) => {
      if (armed && path.includes('-until')) {
        armed = false;
        proxy.drop(direction);
      }
      original(path, ...args);
    });
    const ended = change(backend, key, token, 0);
    await until(async () => !armed && (direction === 'requests' || (await nodes(key)).length === 0));
    proxy.reset();
    proxy.heal();
    expect(await ended).toBe(answer);
    await hold(backend, key, { queue: false });
  });
});

describe('revoke', () => {
  it('leaves the key with a holder that is cut off until its deadline has passed', async () => {
    const [{ backend, proxy }, other, key] = [
      await connectByProxy(server, { sessionTimeout: 2000 }),
      await open(),
      newKey(),
    ];
    const [holder, rival] = [await hold(backend, key), await wait(other, key)];
    await holder.renew();
    proxy.drop();
    expect(await other.operating!.revoke(key, undefined)).toEqual([holder.token]);
    expect((await rival.hears('held')).grantedAt).toBeGreaterThan(holder.deadline);
  });

  it('reaches a holder that was disconnected at the time, which keeps the key until it lets go', async () => {
    const [{ backend, proxy }, other, key] = [await connectByProxy(server), await open(), newKey()];
    const [holder, rival, bystander] = [
      await hold(backend, key),
      await wait(other, key),
      await hold(backend, newKey()),
    ];
    proxy.drop();
    await other.operating!.revoke(key, holder.token);
    proxy.heal();
    expect((await holder.hears('lost')).reason).toBe('revoked');
    await bystander.renew();
    expect([rival.heard, (await nodes(key)).length]).toEqual([['busy'], 2]);
    await holder.release();
    await rival.hears('held');
  });

  it('stops a holder from keeping the key, if it was about to', async () => {
    const [{ backend, proxy }, other, key] = [await connectByProxy(server), await open(), newKey()];
    const holder = await hold(backend, key);
    proxy.hold('requests');
    const leased = backend.leases!.make(holder.ticket, SECRET, LONG);
    await other.operating!.revoke(key, undefined);
    proxy.heal();
    expect(await leased).toBe(false);
    await holder.release();
    expect(await nodes(key)).toEqual([]);
  });

  it('frees a leased key at once', async () => {
    const [backend, key] = [await open(), newKey()];
    const token = await lease(backend, key);
    expect(await backend.operating!.revoke(key, undefined)).toEqual([token]);
    expect([await nodes(key), await change(backend, key, token, LONG)]).toEqual([[], false]);
  });

  it('frees a leased key though the lease is extended meanwhile', async () => {
    const [{ backend: slow, proxy }, owner, key] = [await connectByProxy(server), await open(), newKey()];
    const token = await lease(owner, key);
    const stopped = stopAt(proxy, 'delete', (path) => path.includes(`${key}/`));
    const revoked = slow.operating!.revoke(key, undefined);
    await stopped;
    expect(await change(owner, key, token, LONG)).toBe(true);
    proxy.heal();
    expect([await revoked, await nodes(key)]).toEqual([[token], []]);
  });

  it('frees a key though its grant becomes a lease meanwhile', async () => {
    const [{ backend: slow, proxy }, owner, key] = [await connectByProxy(server), await open(), newKey()];
    const holder = await hold(owner, key);
    const stopped = stopAt(proxy, 'set', (path) => path.includes(`${key}/`));
    const revoked = slow.operating!.revoke(key, undefined);
    await stopped;
    expect(await owner.leases!.make(holder.ticket, SECRET, LONG)).toBe(true);
    await holder.release();
    proxy.heal();
    expect([await revoked, await nodes(key)]).toEqual([[holder.token], []]);
  });

  it('leaves every holder alone if one does not watch for the mark, and names its process', async () => {
    const [backend, key] = [await open(), newKey()];
    const reader = await hold(backend, key, { kind: 'shared' });
    const old = '{"host":"web-1","pid":7}';
    await admin.session.call<[string]>((to, reply) => to.create(`/locks/${key}/_c_old-shared-lock-`, old, 3, reply));
    await expect(backend.operating!.revoke(key, undefined)).rejects.toMatchObject({
      code: 'NOT_REVOKED',
      message: expect.stringContaining("Stop process 7 on 'web-1'"),
    });
    await reader.renew();
    expect([reader.heard, (await nodes(key)).length]).toEqual([['held', 'held'], 2]);
  });
});

describe('a release', () => {
  it('says that the grant was gone if someone deleted its node, and the holder had yet to hear of it', async () => {
    const [{ backend, proxy }, key] = [await connectByProxy(server), newKey()];
    const holder = await hold(backend, key);
    proxy.hold('replies');
    await admin.delete(`/locks/${key}/${(await nodes(key))[0]}`);
    const released = holder.ticket.release();
    proxy.heal();
    expect([await released, holder.heard]).toEqual(['gone', ['held']]);
  });

  it('does not say so if its own delete was applied, and the reply was lost', async () => {
    const [{ backend, proxy }, key] = [await connectByProxy(server), newKey()];
    const holder = await hold(backend, key);
    proxy.drop('replies');
    const released = holder.ticket.release();
    await until(async () => (await nodes(key)).length === 0);
    proxy.reset();
    proxy.heal();
    expect(await released).toBeUndefined();
  });
});
