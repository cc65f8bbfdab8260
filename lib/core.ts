export { createDistributed, type CreateDistributedOptions, type Distributed } from './core/create-distributed.js';
export type { DistributedLogger } from './core/logger.js';
export type { DistributedOptions } from './core/distributed.options.js';
export * from './core/errors.js';
export type { FenceOptions } from './core/fence/fence.js';
export { fenceSchema } from './core/fence/statements.js';
export type { FenceDialect } from './core/transaction/sql.js';
export type { Lease, LeaseOptions } from './core/lease.js';
export type { OnceOptions } from './core/once/once.options.js';
export type { OnceResult } from './core/once/once-plan.js';
export { onceSchema, type OnceTransactionOptions } from './core/transaction/exactly-once.js';
export type { TransactionOptions } from './core/transaction/transaction.js';
export type { LockKey } from './core/lock/keys.js';
export { LOCK_CHANNELS, type LockEvent } from './core/lock/lock.events.js';
export type { Lock } from './core/lock/lock.js';
export type { LockDefaults, LockOptions } from './core/lock/lock.options.js';
export { LockService } from './core/lock.service.js';
export type { ListOptions, RevokeOptions } from './core/operating.js';
export type { Duration } from './core/option-checks.js';
export { isSnowflake, snowflakePresets, type ParsedSnowflake, type SnowflakeBits } from './core/snowflake/layout.js';
export type { SnowflakeOptions } from './core/snowflake/snowflake.options.js';
export { SnowflakeService } from './core/snowflake/snowflake.service.js';
export { memory } from './strategies/memory/memory.strategy.js';
export type {
  Backend,
  Capability,
  Finding,
  Leases,
  ListedLock,
  LockHolder,
  LockRequest,
  LockState,
  Operating,
  RecordChange,
  Results,
  Strategy,
  StrategyContext,
  Ticket,
  TicketObserver,
  TickRecords,
  Turns,
} from './core/strategy.js';
