export { strategyContract, type ContractCase } from './strategy-contract.js';
