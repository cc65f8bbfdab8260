import type { Strategy } from '../core/strategy.js';
import { CASES, TURN_CASES } from './contract-cases.js';
import { Stage } from './contract-stage.js';
import { LEASE_CASES } from './lease-cases.js';
import { OPERATING_CASES } from './operating-cases.js';
import { RESULT_CASES } from './result-cases.js';
import { TICK_CASES } from './tick-cases.js';

/** One case of the contract suite. `run` rejects if the strategy breaks the contract. */
export interface ContractCase {
  readonly name: string;
  run(): Promise<void>;
}

/**
 * The behaviour that every strategy must show, for any test runner:
 * `for (const { name, run } of strategyContract(() => myStrategy())) test(name, run)`.
 * A case for something that the strategy doesn't offer checks that it is refused.
 * Pass `fair: false` for a strategy that grants in best-effort order.
 */
export function strategyContract(strategy: () => Strategy | Promise<Strategy>, { fair = true } = {}): ContractCase[] {
  const cases = { ...CASES, ...TURN_CASES, ...RESULT_CASES, ...LEASE_CASES, ...TICK_CASES, ...OPERATING_CASES };
  return Object.entries(cases).map(([name, check]) => ({
    name,
    async run() {
      const stage = new Stage(await strategy(), fair);
      try {
        await check(stage, await stage.app(), await stage.app());
      } finally {
        await stage.close();
      }
    },
  }));
}
