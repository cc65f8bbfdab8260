import * as six from 'ioredis';
import * as five from 'ioredis5';
import { onCleanup } from './cleanup.js';

/** Both supported major versions, for `describe.each`. Their types don't fit each other, so both pass for version 6. */
export const DRIVERS = [
  {
    version: 5,
    Redis: five.Redis as unknown as typeof six.Redis,
    Cluster: five.Cluster as unknown as typeof six.Cluster,
  },
  { version: 6, Redis: six.Redis, Cluster: six.Cluster },
];

/** A user's own client, which is disconnected at clean-up. */
export function owned<T extends six.Redis | six.Cluster>(client: T) {
  client.on('error', () => {});
  onCleanup(() => client.disconnect());
  return client;
}
