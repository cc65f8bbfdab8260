import { WorkerIdUnavailableError } from '../errors.js';
import { show } from '../option-checks.js';
import type { Clock } from './clock.js';
import type { Range } from './generator.js';
import type { Layout } from './layout.js';
import { isFree, isUnrenewed, type SlotHolder } from './slot-record.js';
import type { SlotStore } from './slot-store.js';

/** The slots that a process may take: `count` of them, a power of two, from `first` on. */
export interface SlotPool {
  readonly first: number;
  readonly count: number;
}

/** A range that the server has stored as ours, and when that was decided, on the monotonic clock. */
export interface Claim {
  readonly range: Range;
  readonly decidedAt: number;
}

export type ClaimResult = Claim | 'unreadable' | SlotHolder;

export function isClaim(result: ClaimResult): result is Claim {
  return typeof result === 'object' && 'range' in result;
}

export interface SlotSearch {
  readonly pool: SlotPool;
  readonly layout: Layout;
  readonly store: SlotStore;
  readonly clock: Clock;
  log(message: string): void;
  /** Takes the slot if it is free, or if the `overdue` holder has not renewed it. Otherwise it says who has it. */
  claim(slot: number, overdue?: SlotHolder): Promise<ClaimResult>;
}

const PROBES_AT_ONCE = 64;
export const POLL_INTERVAL = 100;

export function slotName(layout: Layout, slot: number): string {
  const { datacenterId, workerId } = layout.splitSlot(slot);
  return `worker id ${workerId} of datacenter ${datacenterId}`;
}

/** Claims a slot of the pool, or rejects with `WorkerIdUnavailableError`. */
export async function findSlot(search: SlotSearch): Promise<Claim> {
  const { pool, layout, store } = search;
  if (pool.count === 1) return waitForSlot(search, pool.first);

  let doubtful: number | undefined;
  for (const slots of shuffledBatches(pool)) {
    const probes = slots.map((slot) =>
      store.update(slot, (record, now) => {
        // An expiry that is further off than its holder asked for shows that the server's clock has stepped back.
        // That holder may be dead.
        if (record?.holder && record.holder.expires - now > record.holder.lease) doubtful ??= slot;
        return { answer: record && isFree(record, now) ? [slot] : [] };
      }),
    );
    for (const slot of (await Promise.all(probes)).flat()) {
      const result = await search.claim(slot);
      if (isClaim(result)) return result;
    }
  }
  if (doubtful !== undefined) return waitForSlot(search, doubtful);

  const scope = pool.count < layout.slots ? ` of datacenter ${layout.splitSlot(pool.first).datacenterId}` : '';
  throw new WorkerIdUnavailableError(
    `No worker id is free: all ${pool.count} worker slots${scope} are taken. Run fewer instances, give the layout more ` +
      "worker bits, or set snowflake: false where no ids are made. A crashed instance's slot is free after snowflake.lease.",
  );
}

/** Claims one particular slot, waiting for it to expire. A renewal shows that the holder lives. */
async function waitForSlot({ layout, store, clock, log, claim }: SlotSearch, slot: number): Promise<Claim> {
  const name = slotName(layout, slot);
  let result = await claim(slot);
  if (typeof result === 'object' && !isClaim(result)) {
    const holder = result;
    const seenAt = clock.elapsed();
    log(
      `Waiting up to ${holder.lease} ms for ${name}: it is reserved for ${show(holder.owner)}, which may have crashed.`,
    );
    while (typeof result === 'object' && !isClaim(result) && isUnrenewed(result, holder)) {
      await store.pause(POLL_INTERVAL);
      // Also timed here, because the server's clock may have stepped back.
      result = await claim(slot, clock.elapsed() - seenAt >= holder.lease ? holder : undefined);
    }
  }
  if (isClaim(result)) return result;
  throw new WorkerIdUnavailableError(
    result === 'unreadable'
      ? `The record of ${name} is damaged, or was written by a later version of this package. Upgrade, or use another workerId.`
      : `Another running instance, ${show(result.owner)}, has ${name}. Give each instance its own snowflake.workerId, ` +
          'or leave it unset, in a layout with enough worker bits, to have a free one picked.',
  );
}

/** Visits each slot once, in a random order, without listing them: one alone, as it is usually free, then many at once. */
export function* shuffledBatches({ first, count }: SlotPool): Iterable<number[]> {
  // An odd stride reaches every remainder of a power of two.
  const stride = Math.floor((Math.random() * Math.min(count, 2 ** 20)) / 2) * 2 + 1;
  let offset = Math.floor(Math.random() * count);
  for (let left = count, size = 1; left > 0; left -= size, size = Math.min(left, PROBES_AT_ONCE)) {
    yield Array.from({ length: size }, () => first + (offset = (offset + stride) % count));
  }
}
