import { test } from '@jest/globals';
import { memory } from 'nestjs-distributed';
import { strategyContract } from 'nestjs-distributed/testing';

for (const { name, run } of strategyContract(memory)) test(name, () => run());
