import { beforeAll, describe, test } from '@jest/globals';
import { redlock } from 'nestjs-distributed/redis';
import { strategyContract } from 'nestjs-distributed/testing';
import type { RedisServer } from '../support/redis-server.js';
import { processScenarios } from '../support/scenarios.js';
import { specOn, startNodes } from './support.js';

let nodes: RedisServer[];
beforeAll(async () => void (nodes = await startNodes(3)));

describe('the contract', () => {
  const strategy = () => redlock({ nodes: nodes.map(({ url }) => url) });
  for (const { name, run } of strategyContract(strategy, { fair: false })) test(name, () => run());
});

describe('across processes', () => {
  processScenarios(() => nodes.map(({ port }) => port), specOn);
});
