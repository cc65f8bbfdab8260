import { Child } from '../test/support/child.js';
import { cleanupScope } from '../test/support/cleanup.js';
import type { StrategySpec } from '../test/support/strategy-spec.js';
import { moment, sleep, until } from '../test/support/time.js';
import { OURS } from './contenders.js';
import { MANY_KEYS, ONE_CALLER, run } from './races.js';
import { figure, median, printTable, progress } from './report.js';
import { SERVERS } from './servers.js';

const TTL = 5000;

/** The times from a holder's last line, and from its death, to the first line of a waiter in another process. */
async function takeOvers(strategy: StrategySpec) {
  const start = () => Child.start('app', { strategy, lock: { ttl: TTL, wait: '1 min' } });
  const [holder, waiter] = await Promise.all([start(), start()]);
  async function takeOver(end: () => Promise<number>) {
    holder.events.length = 0;
    void holder.call('hold', 'key');
    await holder.event('entered');
    const entered = waiter.call('enter', 'key');
    await until(async () => (await waiter.call('inspect', 'key')).waiting === 1);
    await sleep(5);
    const endedAt = await end();
    return (await entered).at - endedAt;
  }
  const handOffs = [];
  for (let round = 0; round < 21; round++)
    handOffs.push(await takeOver(async () => (await holder.call('finish'), (await holder.event('left')).at)));
  const recovery = await takeOver(async () => (await holder.kill(), moment()));
  return [median(handOffs), recovery];
}

/** The strategies side by side, a millisecond from their servers. */
export async function comparison() {
  const rows = [];
  for (const [name, startServers] of Object.entries(SERVERS)) {
    progress(`Comparing ${name}`);
    const cleanUp = cleanupScope();
    const spec = await (await startServers(true))({ delay: 1 });
    const races = [
      { ...MANY_KEYS, rounds: 5 },
      { ...ONE_CALLER, rounds: 3 },
    ] as const;
    // Java takes long to compile the server's hot code.
    const [many, one] = await run([...races], [{ name: OURS, spec }], name === 'ZooKeeper' ? 6000 : 1500);
    rows.push([name, ...[one[0]!.rate, many[0]!.rate, ...(await takeOvers(spec))].map(figure)]);
    await cleanUp();
  }
  printTable(
    'The strategies side by side',
    [
      'Strategy',
      'One caller, locks a second',
      '64 keys, locks a second',
      'Hand-off, ms',
      `After kill -9 with a ttl of ${TTL / 1000} s, ms`,
    ],
    rows,
  );
}
