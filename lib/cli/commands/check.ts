import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { ignore, messageOf } from '../../core/caught.js';
import { encodeLayouts, LAYOUTS_SLOT } from '../../core/snowflake/layout-watch.js';
import { snowflakeSettings } from '../../core/snowflake/snowflake.options.js';
import type { Backend, Capability, Finding, Ticket } from '../../core/strategy.js';
import { findingsOf } from '../../strategies/shared/findings.js';
import { EXIT } from '../exit-status.js';
import { printJson, printTable } from '../output.js';
import { connected, targetOf, type CommonFlags, type Connection } from '../target.js';

const SLOW_ROUND_TRIP = 50;
const LARGE_OFFSET = 1000;
const SLOW_HAND_OFF = 2000;
/** How long the waiter waits. A strategy needs that long to find out that no wake-up arrives. */
const HOLD_TIME = 1500;

export async function check(flags: CommonFlags): Promise<number> {
  const target = await targetOf(flags, { migrate: true });
  const warnings = new Set<string>();
  const connect = <T>(work: (connection: Connection) => Promise<T>): Promise<T> =>
    connected(target, work, (warning) => warnings.add(warning));
  const findings = await connect((first) => connect((second) => runChecks(first, second, [...warnings])));

  if (flags.json) printJson(findings);
  else {
    const rows = findings.flatMap(({ status, check: name, message, remedy }) => [
      [status, name, message],
      ...(remedy === undefined ? [] : [['', '', `Remedy: ${remedy}`]]),
    ]);
    printTable(['STATUS', 'CHECK', 'FINDING'], rows);
  }
  return findings.some(({ status }) => status === 'problem') ? EXIT.failed : EXIT.ok;
}

async function runChecks(first: Connection, second: Connection, logged: string[]): Promise<Finding[]> {
  const prefix = `nestjs-distributed:check:${randomUUID()}:`;
  const checks: Record<string, () => Promise<Finding[]>> = {
    'round trip': () => checkRoundTrip(first.backend),
    clock: () => checkClock(first.backend),
    rights: () => checkRights(first, prefix),
    'wake-ups': () => checkWakeUps(first, second, `${prefix}wake-up`),
    // The second connection has just waited, so it knows whether wake-ups arrive. A strategy that judges its server includes
    // all that it has logged; of any other, the warnings of its start are shown.
    settings: async () =>
      second.backend.operating?.check() ?? logged.map((warning) => findingsOf('start-up')('warning', warning)),
  };
  const findings: Finding[] = [];
  for (const [name, run] of Object.entries(checks)) {
    try {
      findings.push(...(await run()));
    } catch (error) {
      findings.push(findingsOf(name)('problem', messageOf(error), 'Mend what the message names, and check again.'));
    }
  }
  return findings;
}

async function checkRoundTrip(backend: Backend): Promise<Finding[]> {
  const finding = findingsOf('round trip');
  let best = Infinity;
  for (let round = 0; round < 5; round++) {
    const began = performance.now();
    await backend.ping();
    best = Math.min(best, performance.now() - began);
  }
  const took = `${best.toFixed(1)} ms at best.`;
  if (best < SLOW_ROUND_TRIP) return [finding('ok', took)];
  return [finding('warning', `${took} A locked call makes two.`, 'Run the app in the same region as the server.')];
}

async function checkClock(backend: Backend): Promise<Finding[]> {
  const finding = findingsOf('clock');
  const before = Date.now();
  let now!: number;
  await backend.updateSlot(LAYOUTS_SLOT, (_, serverTime) => void (now = serverTime));
  // The server read its clock at some time between our two readings, so only what lies outside them is certain.
  const offset = Math.round(now - Math.min(Math.max(now, before), Date.now()));
  if (Math.abs(offset) < LARGE_OFFSET)
    return [finding('ok', "The server's clock and this machine's agree to within a second.")];
  return [
    finding(
      'warning',
      `The server's clock is ${(Math.abs(offset) / 1000).toFixed(1)} s ${offset > 0 ? 'ahead of' : 'behind'} this machine's. ` +
        'The times in ids and leases are off, and setting the clock right in one step can end locks early.',
      'Keep both clocks in time with NTP, and have it correct them gradually.',
    ),
  ];
}

const AT_ONCE = { wait: 0 };

/** Each uses a key of its own, and leaves nothing that lasts. */
const TRIALS: Record<'lock' | Capability, (connection: Connection, key: string) => Promise<unknown>> = {
  lock: ({ locks }, key) => locks.withLock(key, () => locks.inspect(key), AT_ONCE),
  shared: ({ locks }, key) => locks.withLock(key, ignore, { ...AT_ONCE, shared: true }),
  limit: ({ locks }, key) => locks.withLock(key, ignore, { ...AT_ONCE, limit: 2 }),
  holdAtLeast: ({ locks }, key) => locks.withLock(key, ignore, { ...AT_ONCE, holdAtLeast: 500 }),
  once: ({ locks }, key) => locks.once(key, () => 1, { ...AT_ONCE, keep: '10s' }).then(() => locks.forget(key)),
  lease: async ({ locks }, key) =>
    locks.endLease(await locks.extendLease(await locks.lease(key, { ttl: '10s' }), '10s')),
  list: ({ locks }, key) => locks.withLock(key, () => locks.list({ prefix: key, limit: 1 }), AT_ONCE),
  revoke: ({ locks }, key) => locks.acquire(key, AT_ONCE).then(() => locks.revoke(key)),
  // Records can't be deleted, so this makes none. It writes an existing one back as it is, or else only reads.
  async ticks({ backend: { ticks } }, unusedKey) {
    const [key = unusedKey] = (await ticks!.list()).keys();
    await ticks!.update(key, (stored) => stored);
  },
  // A call with callsPerTurn would hide a refusal: it just goes on without turns.
  async turns({ backend }, key) {
    let ticket!: Ticket;
    try {
      await new Promise((held, failed) => {
        const lost = (): void => failed(new Error('The lock was not granted.'));
        const request = { key, kind: 'exclusive', limit: 1, ttl: 10_000, queue: false } as const;
        ticket = backend.request(request, { held, busy: lost, lost, failed });
      });
      await backend.turns!.reserve(ticket, 1);
    } finally {
      await ticket.release();
    }
  },
};

/** Does once each thing that the strategy offers. */
async function checkRights(connection: Connection, prefix: string): Promise<Finding[]> {
  const { backend, target } = connection;
  const finding = findingsOf('rights');
  const offered = ['lock', ...target.strategy.offers] as const;
  const trials = new Map<string, () => Promise<unknown>>(
    offered.map((name) => [name, () => TRIALS[name](connection, prefix + name)]),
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

/** Hands a key from one connection to another. */
async function checkWakeUps(holder: Connection, waiter: Connection, key: string): Promise<Finding[]> {
  const finding = findingsOf('wake-ups');
  const lock = await holder.locks.acquire(key, AT_ONCE);
  const [grantedAt, releasedAt] = await Promise.all([
    waiter.locks.withLock(key, () => performance.now(), { wait: '10s' }),
    sleep(HOLD_TIME).then(() => (void lock.release(), performance.now())),
  ]);
  const took = `A waiter got the key ${Math.round(grantedAt - releasedAt)} ms after its release.`;
  if (waiter.backend.polling) return [finding('warning', `${took} It had to poll, since no wake-up arrives.`)];
  if (grantedAt - releasedAt < SLOW_HAND_OFF) return [finding('ok', took)];
  return [finding('warning', took, 'Connect to the server directly: a proxy in between may be dropping its messages.')];
}
