import { expect, test } from '@jest/globals';
import { Child } from '../../support/child.js';
import { RedisServer } from '../../support/redis-server.js';
import { send } from './support.js';

test('an Express process and a Fastify process run each key once, and give all copies the same answer', async () => {
  const { url } = await RedisServer.start();
  const children = await Promise.all(
    ['Express', 'Fastify'].map((platform) => Child.start('idempotent-app', { platform, url })),
  );
  const urls: string[] = await Promise.all(children.map((child) => child.call('url')));
  const pay = (key: string, turn: number) =>
    send(urls[turn % 2]!, { key, body: { amount: 5 }, headers: turn < 2 ? { 'accept-encoding': 'gzip' } : {} });

  for (let round = 0; round < 6; round++) {
    // In the first two rounds, each process is first for certain.
    const first = round < 2 ? [await pay(`key-${round}`, round)] : [];
    const answers = [...first, ...(await Promise.all([0, 1, 2, 3].map((turn) => pay(`key-${round}`, turn))))];
    expect(new Set(answers.map(({ status, text }) => `${status} ${text}`)).size).toBe(1);
    expect(answers.filter(({ replayed }) => !replayed)).toMatchObject([{ status: 201 }]);
  }
  const [express, fastify] = await Promise.all(children.map((child) => child.call('runs')));
  expect(express + fastify).toBe(6);
});
