import { describe, expect, test } from '@jest/globals';
import { startSale } from '../../../support/sale.js';
import { gate, sleep, until } from '../../../support/time.js';
import { appOn, appThroughProxies, specOn, startNodes, UNAVAILABLE, untilConnected, valuesOf } from './support.js';

describe('on five nodes', () => {
  test.each(['kill', 'freeze'] as const)(
    'the sale stays exact through a %s of two, and is refused without a third',
    async (fault) => {
      const nodes = await startNodes(5);
      const sale = await startSale(specOn(nodes.map(({ port }) => port)), { options: { lock: { wait: '40s' } } });
      await sale.untilSold(30);
      for (const { program } of nodes.slice(0, 2)) void program[fault]();
      expect(sale.sold().length).toBeLessThan(300);
      await sale.expectExact();
      expect(sale.refusals()).toEqual([]);

      await nodes[2]!.program[fault]();
      const calls = [0, 300].map((wait) => sale.sellers[0]!.call('enter', 'key', { wait }));
      for (const call of calls) await expect(call).rejects.toMatchObject(UNAVAILABLE);
    },
  );

  test('nothing waits for two silent nodes', async () => {
    const { app, proxies } = await appThroughProxies(await startNodes(5));
    for (const proxy of proxies.slice(0, 2)) proxy.hold();
    const lock = await app.acquire('key');
    expect(await app.tryAcquire('key')).toBeNull();
    expect((await app.inspect('key')).holders).toHaveLength(1);
    await app.backend.updateSlot(1, () => 'record');
    await lock.release();
    // They are given up after three seconds of silence, which hasn't happened yet.
    await untilConnected(app, 5);
  });

  test('a split with two nodes gone is contention, and leaves no vote behind', async () => {
    const nodes = await startNodes(5);
    const app = await appOn(nodes);
    await nodes[0]!.kill();
    nodes[1]!.program.freeze();
    await nodes[2]!.admin.set('lock:key', 'rival');
    await expect(app.acquire('key', { wait: '1500ms' })).rejects.toMatchObject({ code: 'LOCK_TIMEOUT' });
    expect(await app.tryAcquire('key')).toBeNull();
    await until(async () => (await valuesOf(nodes.slice(3), 'lock:key')).every((value) => value === null));
    const { granted } = await app.queue('key', 0);
    await nodes[2]!.admin.del('lock:key');
    await granted;
  });

  test('a lock that was won on three nodes outlives two of them', async () => {
    const nodes = await startNodes(5);
    const app = await appOn(nodes, { lock: { ttl: '2s' } });
    for (const { admin } of nodes.slice(3)) await admin.set('lock:key', 'straggler');
    const lock = await app.acquire('key');
    await nodes[0]!.kill();
    nodes[1]!.program.freeze();
    for (const { admin } of nodes.slice(3)) await admin.del('lock:key');
    await sleep(2200);
    expect(lock.held).toBe(true);
  });
});

describe('a lost majority', () => {
  test('is an outage for those who wait behind a holder, not contention', async () => {
    const nodes = await startNodes(3);
    const [holder, other] = await Promise.all([appOn(nodes), appOn(nodes)]);
    await holder.acquire('key');
    const waiters = [holder, other, other].map((app) => app.acquire('key', { wait: '1500ms' }).catch((error) => error));
    await holder.untilWaiting('key', 3);
    await Promise.all(nodes.slice(1).map((node) => node.kill()));
    expect(await Promise.all(waiters)).toMatchObject([UNAVAILABLE, UNAVAILABLE, UNAVAILABLE]);
    await expect(holder.tryAcquire('key')).rejects.toThrow(`127.0.0.1:${nodes[1]!.port}`);
    await expect(holder.acquire('key', { wait: 50 })).rejects.toMatchObject(UNAVAILABLE);
    await expect(holder.inspect('key')).rejects.toMatchObject(UNAVAILABLE);
    await expect(holder.backend.updateSlot(1, () => 'record')).rejects.toMatchObject(UNAVAILABLE);
  });

  test('is waited out, and contention afterwards is contention again', async () => {
    const nodes = await startNodes(3);
    const { app, proxies } = await appThroughProxies(nodes);
    await (await appOn(nodes)).acquire('taken');
    for (const proxy of proxies.slice(1)) {
      proxy.drop();
      proxy.reset();
    }
    await untilConnected(app, 1);
    const free = Promise.all([1, 2, 3].map((n) => app.withLock('free', () => n)));
    const taken = Promise.all([1, 2].map(() => app.acquire('taken', { wait: '2s' }).catch(({ code }) => code)));
    for (const proxy of proxies) {
      proxy.heal();
      proxy.reset();
    }
    expect(await free).toEqual([1, 2, 3]);
    expect(await taken).toEqual(['LOCK_TIMEOUT', 'LOCK_TIMEOUT']);
  });
});

describe('votes', () => {
  test('a minority of them is no lock, and a majority is', async () => {
    const nodes = await startNodes(4);
    const app = await appOn(nodes);
    for (const { admin } of nodes.slice(2)) await admin.set('lock:key', 'rival');
    expect(await app.tryAcquire('key')).toBeNull();
    await nodes[2]!.admin.del('lock:key');
    await (await app.acquire('key')).release();
    expect(await nodes[3]!.admin.get('lock:key')).toBe('rival');
  });

  test('of callers that try once and split them, exactly one wins', async () => {
    const nodes = await startNodes(3);
    const rivals = await Promise.all(nodes.map(() => appThroughProxies(nodes)));
    for (const [own, { proxies }] of rivals.entries()) proxies.forEach((proxy, n) => n !== own && proxy.hold());
    const locks = Promise.all(rivals.map(({ app }) => app.tryAcquire('key')));
    await until(async () => (await valuesOf(nodes, 'lock:key')).every(Boolean));
    for (const { proxies } of rivals) for (const proxy of proxies) proxy.hold('replies');
    for (const { proxies } of rivals) for (const proxy of proxies) proxy.heal();
    expect((await locks).filter(Boolean)).toHaveLength(1);
  });

  test('that arrive after the lease are not a grant', async () => {
    const nodes = await startNodes(3);
    const { app, proxies } = await appThroughProxies(nodes);
    const rival = await appOn(nodes);
    for (const proxy of proxies) proxy.hold('replies');
    const entered = gate<number>();
    const late = app.withLock('key', (lock) => entered.open(lock.fencingToken), { ttl: 600 });
    await until(async () => (await valuesOf(nodes, 'lock:key')).every(Boolean));
    const lock = await rival.acquire('key');
    for (const proxy of proxies) proxy.heal();
    await rival.untilWaiting('key', 1);
    await lock.release();
    expect(await entered.opened).toBeGreaterThan(lock.fencingToken);
    await late;
  });

  test('that renew a lease after its end are a loss, and put no copy back', async () => {
    const nodes = await startNodes(3);
    const { app, proxies } = await appThroughProxies(nodes);
    // A bare ticket, as the lock's own deadline would release it first unless the event loop were blocked.
    const news: string[] = [];
    const hears = (word) => () => void news.push(word);
    const ticket = app.backend.request(
      { key: 'key', kind: 'exclusive', limit: 1, ttl: 1000, queue: true },
      { held: hears('held'), busy: hears('busy'), lost: hears('lost'), failed: hears('failed') },
    );
    await until(async () => news.length > 0 && (await valuesOf(nodes, 'lock:key')).every(Boolean));
    await nodes[0]!.admin.del('lock:key');
    for (const proxy of proxies) proxy.hold('replies');
    ticket.renew();
    await until(async () => !(await valuesOf(nodes, 'lock:key')).some(Boolean));
    for (const proxy of proxies) proxy.heal();
    await until(() => news.length > 1);
    expect(news).toEqual(['held', 'lost']);
    expect(await valuesOf(nodes, 'lock:key')).toEqual([null, null, null]);
  });

  test('a renewal that its release withdraws still settles, and keeps nothing', async () => {
    const nodes = await startNodes(3);
    const { ticket } = await (await appOn(nodes)).grant('key');
    expect(await Promise.all([ticket.keep(50_000), ticket.release()])).toEqual([undefined, undefined]);
    await until(async () => !(await valuesOf(nodes, 'lock:key')).some(Boolean), 5000);
  });

  test('a node that missed the release is cleaned when it returns', async () => {
    const nodes = await startNodes(3);
    const { app, proxies } = await appThroughProxies(nodes, { lock: { ttl: '60s' } });
    const locks = [await app.acquire('in flight'), await app.acquire('while away')];
    await until(() => nodes[0]!.admin.get('lock:while away'));
    proxies[0]!.drop();
    await locks[0]!.release();
    proxies[0]!.reset();
    await untilConnected(app, 2);
    await locks[1]!.release();
    expect(await nodes[0]!.admin.keys('lock:*')).toHaveLength(2);
    proxies[0]!.heal();
    await until(async () => (await nodes[0]!.admin.keys('lock:*')).length === 0, 10_000);
  });

  test('a lock that is deleted from a majority is lost, and is not put back', async () => {
    const nodes = await startNodes(3);
    const { app, proxies } = await appThroughProxies(nodes, { lock: { ttl: '3s' } });
    const lock = await app.acquire('key');
    await until(async () => (await valuesOf(nodes, 'lock:key')).every(Boolean));
    for (const proxy of proxies) proxy.hold();
    for (const { admin } of nodes.slice(1)) await admin.del('lock:key');
    // Were one of these two slow, and the third node not, the renewal would take the lock to be missing on a minority.
    for (const proxy of proxies.slice(1)) proxy.heal();
    await until(() => !lock.held);
    proxies[0]!.heal();
    expect(lock.signal.reason.message).toMatch(/no longer has it/);
    await until(async () => !(await valuesOf(nodes, 'lock:key')).some(Boolean));
  });
});

describe('fencing tokens', () => {
  test('grow from one majority to another, though one node is far ahead', async () => {
    const nodes = await startNodes(3);
    const [first, second] = await Promise.all([appThroughProxies(nodes), appThroughProxies(nodes)]);
    // As if its clock were an hour fast.
    const ahead = (Date.now() + 3_600_000) * 1000;
    await nodes[0]!.admin.set('{fence}:token', ahead);
    first.proxies[2]!.drop();
    second.proxies[0]!.drop();
    const tokens: number[] = [];
    for (const { app } of [first, second, second, first, first, second]) {
      tokens.push(await app.withLock('key', (lock) => lock.fencingToken));
    }
    expect(tokens[0]).toBeGreaterThan(ahead);
    expect(tokens).toEqual([...new Set(tokens)].toSorted((a, b) => a - b));
  });
});
