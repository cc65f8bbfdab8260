import { zookeeper } from 'nestjs-distributed/zookeeper';

export const strategy = zookeeper({ connect: process.env.ZOOKEEPER_CONNECT });
