import type { Rule } from '../chaos/checker/findings.js';
import type { Patch } from './patch.js';
import type { Plan } from './plan.js';

/** A mistake in the core, and the rule that must then be found broken. */
export interface PlantedBug extends Patch {
  readonly name: string;
  readonly rule: Rule;
  /** The lanes and faults without which it can't show. `--broken` plays only the episodes that have them all. */
  readonly needs?: string[];
}

export function canShow({ needs = [] }: PlantedBug, { lanes, sideLanes, steps }: Plan) {
  const present = [...lanes, ...sideLanes, ...steps.map(({ fault }) => fault.name)];
  return needs.every((need) => present.includes(need));
}

export const PLANTED_BUGS: PlantedBug[] = [
  {
    name: 'A ttl is counted from the arrival of its answer',
    rule: 'exclusion',
    needs: ['exclusive', 'hold replies back'],
    file: 'lock/key-lock.ts',
    find: 'since -= suspensionSince(since);',
    replace: 'since = now;',
  },
  {
    name: 'The margin of a ttl is added, not taken off',
    rule: 'exclusion',
    needs: ['exclusive', 'lose requests'],
    file: 'lock/key-lock.ts',
    find: 'since + ttl - margin(ttl)',
    replace: 'since + ttl + margin(ttl)',
  },
  {
    name: 'The time that a machine was suspended is not counted',
    rule: 'exclusion',
    needs: ['exclusive', 'suspend the machine'],
    file: 'lock/key-lock.ts',
    find: 'this.#expiry -= missed;',
    replace: '',
  },
  {
    name: '`held` relies on a timer and does not read the clock',
    rule: 'exclusion',
    file: 'lock/lock.ts',
    find: 'if (!keyLock.isHeld(now))',
    replace: "if (keyLock.state !== 'held')",
  },
  {
    name: '`holdAtLeast` is stored for half its time',
    rule: 'exclusion',
    needs: ['holdAtLeast'],
    file: 'lock/acquisition.ts',
    find: 'keyLock.keep(this.#settings.holdAtLeast)',
    replace: 'keyLock.keep(this.#settings.holdAtLeast / 2)',
  },
  {
    name: 'A lease is given out though the server did not make it',
    rule: 'exclusion',
    needs: ['lease', 'lose requests'],
    file: 'lease.ts',
    find: 'leases!.make(keyLock.ticket, hash, ttl)',
    replace: 'leases!.make(keyLock.ticket, hash, ttl).catch(() => true)',
  },
  {
    name: 'A loss does not abort the signal',
    rule: 'losses',
    file: 'lock/key-lock.ts',
    find: 'this.watchers?.forEach((watcher) => watcher());',
    replace: '',
  },
  {
    name: 'A call succeeds though its lock was lost',
    rule: 'losses',
    file: 'lock/locker.ts',
    find: 'if (lock.loss !== undefined) {',
    replace: 'if (false) {',
  },
  {
    name: '`revoke` does not wait for the holder to let go',
    rule: 'losses',
    file: 'operating.ts',
    find: 'await untilGone(locker, strategy, key, new Set(tokens));',
    replace: ';',
  },
  {
    name: '`once` does not look for a result again when it has the lock',
    rule: 'results',
    needs: ['once'],
    file: 'once/once.ts',
    find: 'if (stored !== undefined) return giveOut(stored);',
    replace: '',
  },
  {
    name: '`once` gives out a result that was not stored',
    rule: 'results',
    needs: ['once'],
    file: 'once/once.ts',
    find: 'const answer = await storing;',
    replace: "const answer = await storing.then(() => 'stored', () => 'stored');",
  },
  {
    name: '`once` gives a forgotten result to those who waited for its run',
    rule: 'results',
    needs: ['once'],
    file: 'once/once.ts',
    find: "if (answer === 'stored') giveOut(stored);",
    replace: 'giveOut(stored);',
  },
  {
    name: 'A call that nobody awaits re-enters',
    rule: 'unawaited calls',
    file: 'lock/nesting.ts',
    find: "if (typeof onResult !== 'function') return",
    replace: 'if (false) return',
  },
  {
    name: "An event's listener re-enters",
    rule: 'exclusion',
    file: 'lock/call-chain.ts',
    find: 'chain.run(new Task(true), work)',
    replace: 'patiently(work)',
  },
  {
    name: 'An event gives up when its wait ends',
    rule: 'unawaited calls',
    file: 'lock/call-chain.ts',
    find: 'new Task(true)',
    replace: 'new Task(false)',
  },
  {
    name: 'A job skips the ticks that it has missed',
    rule: 'jobs',
    needs: ['billing'],
    file: 'ticks/job.ts',
    find: "catchUp === 'all' ? first :",
    replace: '',
  },
  {
    name: 'A run of a job counts though it lost its lock',
    rule: 'jobs',
    needs: ['billing', 'pause'],
    file: 'ticks/job.ts',
    find: 'const ended = lock.held && ',
    replace: 'const ended = ',
  },
  {
    name: 'A job gives its lock back before the server knows that the run has ended',
    rule: 'jobs',
    needs: ['billing'],
    file: 'ticks/job.ts',
    find: 'this.#outcome && lock.held; failures++',
    replace: 'false; failures++',
  },
  {
    name: 'Ids begin at the clock, below what the slot has issued',
    rule: 'ids',
    file: 'snowflake/reservation.ts',
    find: 'const used = Math.max(position, ours ? holder.floor : mark);',
    replace: 'const used = position;',
  },
  {
    name: 'A call that gives up keeps its place and its keys',
    rule: 'leftovers',
    file: 'lock/locker.ts',
    find: 'acquisition.giveUp();',
    replace: '',
  },
  {
    name: 'Several keys are taken in the order given',
    rule: 'progress',
    needs: ['several'],
    file: 'lock/acquisition.ts',
    find: 'wait.keys.toSorted()',
    replace: 'wait.keys',
  },
  {
    name: 'The first renewal comes too late',
    rule: 'bystanders',
    file: 'lock/key-lock.ts',
    find: 'Math.floor(since / step + 10)',
    replace: 'Math.floor(since / step + 28)',
  },
  {
    name: 'A call that tries once gives the server no time to answer',
    rule: 'outages',
    file: 'lock/wait.ts',
    find: 'Math.max(this.#deadline, silentAt)',
    replace: 'this.#deadline',
  },
];
