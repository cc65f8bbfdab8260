import { randomUUID } from 'node:crypto';
import { expect, test } from '@jest/globals';
import { Child } from './child.js';
import { Proxy } from './proxy.js';
import { startSale } from './sale.js';
import type { StrategySpec } from './strategy-spec.js';
import { moment, sleep, until } from './time.js';

const TTL = 2000;

/**
 * What every strategy with a server must show across real processes. `ports` are its servers', and `specOn` gives
 * the strategy for those ports, or for the ports of proxies before them.
 */
export function processScenarios(ports: () => number[], specOn: (ports: number[]) => StrategySpec) {
  function stage() {
    const options = { namespace: randomUUID(), lock: { ttl: TTL, wait: '40s' } };
    return (through = ports()) => Child.start('app', { strategy: specOn(through), ...options });
  }

  test('4 processes with 16 callers each sell exactly the stock, with growing tokens and distinct ids', async () => {
    const sale = await startSale(specOn(ports()), { options: { namespace: randomUUID(), lock: { wait: '40s' } } });
    await sale.expectExact();
    expect(sale.refusals()).toEqual([]);
  });

  test("a waiter takes over when a killed holder's ttl has run out, well before its wait ends", async () => {
    const start = stage();
    const [holder, waiter] = await Promise.all([start(), start()]);
    void holder.call('hold', 'key');
    const entered = await holder.event('entered');
    const taken = waiter.call('enter', 'key');
    await until(async () => (await waiter.call('inspect', 'key')).waiting === 1);
    await holder.kill();
    const killedAt = moment();
    const { at, token } = await taken;
    expect(at - killedAt).toBeLessThan(TTL * 3);
    expect(token).toBeGreaterThan(entered.token);
  });

  test('a holder that is cut off is told before a rival enters, and its call is no success', async () => {
    const start = stage();
    const proxies = await Promise.all(ports().map((port) => Proxy.start(port)));
    const [holder, rival] = await Promise.all([start(proxies.map(({ port }) => port)), start()]);
    const call = holder.call('hold', 'key');
    await holder.event('entered');
    for (const proxy of proxies) proxy.drop();
    const { at } = await rival.call('enter', 'key');
    expect((await holder.event('aborted')).lastUntold).toBeLessThan(at);
    await holder.call('finish');
    await expect(call).rejects.toMatchObject({ code: 'LOCK_LOST' });

    await expect(holder.call('enter', 'other', { wait: 0 })).rejects.toMatchObject({ code: 'BACKEND_UNAVAILABLE' });
    for (const proxy of proxies) proxy.heal();
    await holder.call('enter', 'key');
  });

  test('a holder that is frozen past its ttl reads held as false on waking', async () => {
    const start = stage();
    const [holder, rival] = await Promise.all([start(), start()]);
    const call = holder.call('hold', 'key');
    await holder.event('entered');
    holder.freeze();
    void rival.call('hold', 'key');
    await rival.event('entered');
    void holder.call('finish');
    holder.thaw();
    await expect(call).rejects.toMatchObject({ code: 'LOCK_LOST' });
    expect(await holder.event('left')).toMatchObject({ held: false });
    // Its late release must not free the rival's lock.
    await expect(holder.call('enter', 'key', { wait: 0 })).rejects.toThrow(/still taken|no usable answer|unavailable/);
    expect((await rival.call('inspect', 'key')).holders).toMatchObject([{ pid: rival.process.pid }]);
  });

  test('closing lets a running handler and its waiter finish, frees the key, and lets the process exit by itself', async () => {
    const start = stage();
    const [holder, rival] = await Promise.all([start(), start()]);
    const call = holder.call('hold', 'key');
    await holder.event('entered');
    const waiting = holder.call('enter', 'key');
    const closed = holder.call('close');
    await sleep(100);
    await holder.call('finish');
    expect(await call).toBe('done');
    expect(await waiting).toMatchObject({ token: expect.any(Number) });
    await closed;
    expect(await holder.exited).toBe(0);
    expect(await rival.call('inspect', 'key')).toEqual({ holders: [], waiting: 0 });
  });
}
