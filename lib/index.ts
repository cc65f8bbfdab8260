export { DistributedModule } from './distributed.module.js';
export type { DistributedOptions } from './distributed.options.js';
export * from './errors.js';
export { DistributedHealthIndicator, type DistributedHealth } from './health.indicator.js';
export type { LockKey } from './lock/keys.js';
export { LOCK_CHANNELS, type LockEvent } from './lock/lock.events.js';
export { LockInterceptor } from './lock/lock.interceptor.js';
export type { Lock } from './lock/lock.js';
export type { LockDefaults, LockOptions } from './lock/lock.options.js';
export { LockService } from './lock/lock.service.js';
export { WhileLeader, type LeaderOptions } from './lock/while-leader.decorator.js';
export { WithLock } from './lock/with-lock.decorator.js';
export type { Duration } from './option-checks.js';
export type { ParsedSnowflake, SnowflakeBits } from './snowflake/layout.js';
export { ParseSnowflakePipe } from './snowflake/parse-snowflake.pipe.js';
export { snowflakePresets } from './snowflake/presets.js';
export type { SnowflakeOptions } from './snowflake/snowflake.options.js';
export { SnowflakeService } from './snowflake/snowflake.service.js';
export { memory } from './strategies/memory/memory.strategy.js';
export type {
  Backend,
  Capability,
  LockHolder,
  LockRequest,
  LockState,
  Strategy,
  StrategyContext,
  Ticket,
  TicketObserver,
} from './strategies/strategy.js';
