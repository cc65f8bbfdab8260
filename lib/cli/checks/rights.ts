import type { LockService } from '../../core/lock.service.js';
import { encodeLayouts, LAYOUTS_SLOT } from '../../core/snowflake/layout-record.js';
import { snowflakeSettings } from '../../core/snowflake/snowflake.options.js';
import type { Capability } from '../../core/strategy.js';
import { messageOf } from '../output.js';
import type { Connection, Target } from '../target.js';
import { findingsOf, type Finding } from './finding.js';

const finding = findingsOf('rights');
const AT_ONCE = { wait: 0 };

/** Each uses a key of its own, and leaves nothing that lasts. */
const TRIALS: Record<'lock' | Exclude<Capability, 'ticks'>, (locks: LockService, key: string) => Promise<unknown>> = {
  lock: (locks, key) => locks.withLock(key, () => locks.inspect(key), AT_ONCE),
  shared: (locks, key) => locks.withLock(key, () => {}, { ...AT_ONCE, shared: true }),
  limit: (locks, key) => locks.withLock(key, () => {}, { ...AT_ONCE, limit: 2 }),
  holdAtLeast: (locks, key) => locks.withLock(key, () => {}, { ...AT_ONCE, holdAtLeast: 500 }),
  once: (locks, key) => locks.once(key, () => 1, { ...AT_ONCE, keep: '10s' }).then(() => locks.forget(key)),
  lease: async (locks, key) => locks.endLease(await locks.extendLease(await locks.lease(key, { ttl: '10s' }), '10s')),
  list: (locks, key) => locks.withLock(key, () => locks.list({ prefix: key, limit: 1 }), AT_ONCE),
  revoke: (locks, key) => locks.acquire(key, AT_ONCE).then(() => locks.revoke(key)),
};

/** Does once each thing that the strategy offers. */
export async function checkRights({ locks, backend }: Connection, target: Target, prefix: string): Promise<Finding[]> {
  const trials = new Map<string, () => Promise<unknown>>(
    (['lock', ...target.strategy.offers] as const)
      .filter((name) => name !== 'ticks')
      .map((name) => [name, () => TRIALS[name](locks, prefix + name)]),
  );
  if (snowflakeSettings(target.snowflake).enabled) {
    trials.set('worker slots', () => backend.updateSlot(LAYOUTS_SLOT, (stored) => stored ?? encodeLayouts([])));
  }
  const failures: Finding[] = [];
  // One at a time: a server that refuses one step may refuse all that travel with it.
  for (const [name, trial] of trials) {
    try {
      await trial();
    } catch (error) {
      const remedy = `If the server refused it, give this user the rights that the manual's page on ${target.strategy.name} lists.`;
      failures.push(finding('problem', `Trying ${name} failed. ${messageOf(error)}`, remedy));
      if (name === 'lock') break;
    }
  }
  return failures.length > 0 ? failures : [finding('ok', `Tried ${[...trials.keys()].join(', ')}.`)];
}
