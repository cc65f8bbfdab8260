import { hostname } from 'node:os';
import { expect, test } from '@jest/globals';
import { memory } from 'nestjs-distributed';
import { startApp } from '../../support/app.js';
import { sleep } from '../../support/time.js';

test('a key that calls time out on is logged once with its holder, a few keys at most, and a skipped call never', async () => {
  const { locks, logs } = await startApp({ strategy: memory() });
  const keys = Array.from({ length: 20 }, (_, index) => `key\n${index}`);
  await locks.acquire(['skipped', ...keys]);
  await locks.tryAcquire('skipped');
  await Promise.allSettled([...keys, ...keys].sort().map((key) => locks.acquire(key, { wait: 0 })));
  await sleep(1);
  const lines = logs.filter((line) => line.includes('timing out'));
  expect(new Set(lines).size).toBe(5);
  expect(lines).toHaveLength(5);
  expect(lines[0]).toContain(`'key\\n0'. It is held by process ${process.pid} on '${hostname()}'`);
});
