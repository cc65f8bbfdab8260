export type { RedisAddress, RedisClient } from './strategies/redis/endpoint.js';
export { redis, type RedisStrategyOptions } from './strategies/redis/redis.strategy.js';
export { redlock, type RedlockOptions } from './strategies/redlock/redlock.strategy.js';
