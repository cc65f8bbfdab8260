import { redis } from 'nestjs-distributed/redis';

export const strategy = redis({ url: process.env.REDIS_URL });
