export type { RedisAddress, RedisClient } from './strategies/redis/connection/endpoint.js';
export { redis, type RedisStrategyOptions } from './strategies/redis/single/redis.strategy.js';
export { redlock, type RedlockOptions } from './strategies/redis/redlock/redlock.strategy.js';
