export { DistributedTestingModule } from './distributed-testing.module.js';
export { strategyContract, type ContractCase } from './strategy-contract.js';
export { bindLocks, DistributedTestKit, type DistributedTestOptions } from './test-kit.js';
