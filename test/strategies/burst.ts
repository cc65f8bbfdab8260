import { randomUUID } from 'node:crypto';
import { expect } from '@jest/globals';
import { Child } from '../support/child.js';
import type { Servers } from '../support/every-strategy.js';
import { Proxy } from '../support/proxy.js';

/** Each way, in milliseconds. So far from its server, a process is served only a few thousand calls a second. */
const DELAY = 200;
/** ZooKeeper is slow enough by itself, and takes four round trips to extend a lease, which must all fit into one request's time. */
const ZOOKEEPER_DELAY = 50;

/**
 * A process makes `count` calls at once on free keys: locks, and also `once` and leases where the strategy has them. Of each
 * kind some are served and the rest are refused as overload. Nothing that was served is lost, and no bystander suffers.
 */
export async function expectHarmlessBurst({ ports, specOn }: Servers, count: number) {
  const proxies = await Promise.all(ports.map((port) => Proxy.start(port)));
  const strategy = specOn(proxies.map(({ port }) => port));
  const crowd = await Child.start('crowd', { strategy, namespace: randomUUID() });
  const kinds: string[] = await crowd.call('kinds');
  const forEachKind = (value: unknown) => Object.fromEntries(kinds.map((kind) => [kind, value]));

  for (const proxy of proxies) proxy.delay = strategy.kind === 'zookeeper' ? ZOOKEEPER_DELAY : DELAY;
  const { calls, bystander } = await crowd.call('ofEveryKind', count, '1s');
  for (const proxy of proxies) proxy.heal();

  expect(calls).toEqual(forEachKind({ served: expect.any(Number), BACKEND_UNAVAILABLE: expect.any(Number) }));
  expect(calls.lock.served).toBeGreaterThan(30);
  // The kinds arrive in turns, so none may be starved by the others.
  for (const kind of kinds) expect(calls[kind].served).toBeGreaterThan(calls.lock.served / 3);
  expect(bystander).toEqual({
    held: true,
    served: 1,
    ...(kinds.includes('lease') && { lease: 'extended' }),
    ...(kinds.includes('once') && { once: 'stored' }),
  });
  expect(await crowd.call('findLosses')).toEqual([]);
}
