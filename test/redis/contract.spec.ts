import { beforeAll, describe, expect, test } from '@jest/globals';
import { redis } from 'nestjs-distributed/redis';
import { strategyContract } from 'nestjs-distributed/testing';
import { RedisServer } from '../support/redis-server.js';
import { startSale } from '../support/sale.js';
import { processScenarios } from '../support/scenarios.js';
import type { StrategySpec } from '../support/strategy-spec.js';

let server: RedisServer;
beforeAll(async () => void (server = await RedisServer.start()));

describe('the contract', () => {
  for (const { name, run } of strategyContract(() => redis({ url: server.url }))) test(name, () => run());
});

describe('across processes', () => {
  const specOn = ([port]: number[]): StrategySpec => ({ kind: 'redis', options: { host: '127.0.0.1', port } });
  processScenarios(() => [server.port], specOn);

  test('the same sale without the lock oversells', async () => {
    const sale = await startSale(specOn([server.port]), { stock: 20, locked: false });
    await sale.done;
    expect(sale.sold().length).toBeGreaterThan(20);
  });
});
