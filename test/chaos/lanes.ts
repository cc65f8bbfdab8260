import type { LockOptions } from 'nestjs-distributed';
import type { Random } from './random.js';

/** The `ttl` of locks and the lease of worker slots, in milliseconds. */
export const LEASE = 1000;

/** Each worker has one caller in each lane. A lane says what that caller asks for next. */
export const LANES = {
  exclusive: () => ({ keys: ['one'], options: {} }),
  several: (random) => ({
    keys: random.pick([['left'], ['right'], ['left', 'right'], ['right', 'left', 'one']]),
    options: {},
  }),
  shared: (random) => ({ keys: ['book'], options: { shared: random.chance(0.7) } }),
  limit: (random) => ({ keys: ['pool'], options: random.chance(0.9) ? { limit: 2 } : {} }),
  holdAtLeast: () => ({ keys: ['job'], options: { holdAtLeast: 120 } }),
  second: (random) => ({
    keys: [random.pick(['other', 'another'])],
    options: { strategy: 'second', ...random.pick([{}, {}, { shared: true }, { limit: 2 }]) },
  }),
} satisfies Record<string, (random: Random) => { keys: string[]; options: LockOptions & { holdAtLeast?: number } }>;

export type Lane = keyof typeof LANES;

export const EVERY_KIND: Lane[] = ['exclusive', 'several', 'shared', 'limit', 'holdAtLeast'];

/** Every key of the lanes, for faults that aim at the server which has one. */
export const KEYS = ['one', 'left', 'right', 'book', 'pool', 'job', 'other', 'another'];
