import { resolve } from 'node:path';
import { describe, expect, test } from '@jest/globals';
import { buildRelease } from '../../chaos/builds.js';
import { halfWritten, race } from '../../strategies/redis/redlock/slot-changes.js';
import {
  appOn,
  appThroughProxies as current,
  readSlot,
  startNodes,
  UNAVAILABLE,
} from '../../strategies/redis/redlock/support.js';
import { Proxy } from '../../support/proxy.js';
import { until } from '../../support/time.js';

/** An application on the release's Redlock, which reaches each node through a proxy of its own. */
async function released(nodes) {
  const { redlock } = await import(resolve(buildRelease(), 'dist/esm/redis.js'));
  const proxies = await Promise.all(nodes.map(({ port }) => Proxy.start(port)));
  const app = await appOn(proxies, { strategy: redlock({ nodes: proxies.map(({ url }) => url) }) });
  await until(() => app.backend.quorum.nodes.every(({ server }) => server.commands.up));
  return { app, proxies };
}

async function append({ app }, times) {
  for (let n = 0; n < times; n++) await app.backend.updateSlot(1, (stored = '') => `${stored}r`);
}

test('racing changes of released and current instances each take effect once', async () => {
  const nodes = await startNodes(3);
  const { stored, written } = await race(
    await Promise.all([released, current, released, current].map((start) => start(nodes))),
  );
  expect(stored).toEqual(written);
});

describe.each([
  ['released', 'current', released, current],
  ['current', 'released', current, released],
])('a change of a %s instance, beside a %s rival,', (_writer, _rival, startWriter, startRival) => {
  test.each([
    ['adopts', 2, 'w1' + 'r'.repeat(31)],
    ['overtakes', 0, 'r'.repeat(31) + 'w2'],
  ])('takes effect once if the rival %s it', async (_, unheard, record) => {
    const { rival, finish } = await halfWritten(startWriter, startRival);
    rival.proxies[unheard].hold('replies');
    await append(rival, 31);
    await finish();
    expect(await readSlot(rival.app)).toBe(record);
  });
});

test('a released change that current rivals have pushed out of the history is rejected, and not made again', async () => {
  const { nodes, rival, finish } = await halfWritten(released, current);
  rival.proxies[2].hold('replies');
  expect(await readSlot(rival.app)).toBe('w1');
  for (let n = 0; n < 32; n++) await append({ app: await appOn(nodes) }, 1);
  await expect(finish()).rejects.toMatchObject(UNAVAILABLE);
  expect(await readSlot(rival.app)).toBe('w1' + 'r'.repeat(32));
});
