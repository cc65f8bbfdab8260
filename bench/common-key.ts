// Whether one key that a whole fleet uses slows down the other keys, on a PostgreSQL whose commits are slow.
import { createDistributed, type LockService } from 'nestjs-distributed/core';
import { postgres } from 'nestjs-distributed/postgres';
import { cleanupScope, onCleanup } from '../test/support/cleanup.js';
import { PostgresServer } from '../test/support/postgres-server.js';
import { sleep } from '../test/support/time.js';
import { figure, median, percentile, printTable, progress } from './report.js';
import { target } from './targets.js';

const [INSTANCES, PERIOD, DURATION] = [40, 200, 2000];

/** How long a commit takes, in milliseconds. */
const COMMITS = [10, 30];

type Use = (locks: LockService) => Promise<unknown>;
const work = () => sleep(5);

/** The first is the yardstick. */
const USES: Record<string, Use> = {
  'not at all': async () => {},
  "`onBusy: 'skip'`": (locks) => locks.withLock('common', work, { onBusy: 'skip' }),
  'in a queue': (locks) => locks.withLock('common', work),
  '`shared`': (locks) => locks.withLock('common', work, { shared: true }),
  '`limit: 5`': (locks) => locks.withLock('common', work, { limit: 5 }),
  '`once`': (locks) => locks.once('common', work, { keep: 100 }),
};

/** Calls `call` five times a second, from a random start, but never beside itself. It gives the number of failures. */
async function repeat(call: () => Promise<unknown>) {
  let failures = 0;
  const end = performance.now() + DURATION;
  for (let due = performance.now() + Math.random() * PERIOD; Math.max(due, performance.now()) < end; due += PERIOD) {
    await sleep(Math.max(due - performance.now(), 0));
    await call().catch(() => failures++);
  }
  return failures;
}

/** How long each free key took to get, and how many calls for one failed. */
async function measure(fleet: LockService[], use: Use) {
  const waits: number[] = [];
  const takeFreeKey = (locks: LockService, index: number) => {
    const began = performance.now();
    return locks.withLock(`free:${index}`, () => waits.push(performance.now() - began), { wait: 0 });
  };
  const common = Promise.all(fleet.map((locks) => repeat(() => use(locks))));
  const failures = await Promise.all(fleet.map((locks, index) => repeat(() => takeFreeKey(locks, index))));
  await common;
  return { waits, failed: failures.reduce((sum, count) => sum + count) };
}

async function startInstance(url: string) {
  const app = await createDistributed({ strategy: postgres({ url }), snowflake: false });
  onCleanup(() => app.close());
  return app.locks;
}

export async function commonKey() {
  const rows = Object.keys(USES).map((name) => [name]);
  for (const commit of COMMITS) {
    progress(`A common key, with commits of ${commit} ms`);
    const cleanUp = cleanupScope();
    // The delay stands in for a standby or a network disk.
    const { url } = await PostgresServer.start({ fsync: 'on', commit_delay: commit * 1000, commit_siblings: 0 });
    const fleet = await Promise.all(Array.from({ length: INSTANCES }, () => startInstance(url)));
    await measure(fleet, USES['not at all']!);
    const medians = [];
    let failures = 0;
    for (const [index, use] of Object.values(USES).entries()) {
      const { waits, failed } = await measure(fleet, use);
      medians.push(median(waits));
      failures += failed;
      rows[index]!.push(
        `${figure(median(waits))} (${figure(percentile(waits, 0.99))})${failed ? `, ${failed} failed` : ''}`,
      );
    }
    const worst = Math.max(...medians.slice(1)) / medians[0]!;
    const title = `PostgreSQL, free keys beside a common one, ${commit} ms commits`;
    target(title, 'at most 2x their time without it', worst, 'x', worst <= 2 && failures === 0);
    await cleanUp();
  }
  printTable(
    'Free keys beside a common key',
    ['The common key is used', ...COMMITS.map((commit) => `${commit} ms commits`)],
    rows,
  );
}
