// Three processes move money between accounts, and are frozen past their locks' ttl at random moments.
import { fork, type ChildProcess } from 'node:child_process';
import { randomInt } from 'node:crypto';
import { on, once } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import { DataSource } from 'typeorm';
import { Account, DATABASE, RESET } from './database.js';
import type { Report } from './teller.js';

const FREEZES = Number(process.env.FREEZES ?? 10);

if (!process.env.DATABASE_URL) throw new Error('Set DATABASE_URL to a PostgreSQL in which to keep the accounts.');
const database = await new DataSource(DATABASE).initialize();
const balances = () => database.manager.sum(Account, 'balance');
const tellers = Array.from({ length: 3 }, () => fork(new URL('teller.js', import.meta.url)));
// A teller that fails has printed why. None must be left frozen.
for (const teller of tellers) teller.on('exit', (code) => code !== 0 && process.exit(1));
for (const signal of ['SIGINT', 'SIGTERM']) process.once(signal, () => process.exit(1));
process.on('exit', () => tellers.forEach((teller) => teller.kill('SIGKILL')));

async function reportOf(teller: ChildProcess): Promise<Report> {
  for await (const [message] of on(teller, 'message')) if (message !== 'locked') return message;
  throw new Error('A teller gave no report.');
}

async function freezeOne(): Promise<void> {
  const teller = tellers[randomInt(tellers.length)]!;
  await once(teller, 'message');
  const delay = randomInt(20);
  if (delay > 3) await sleep(delay);
  teller.kill('SIGSTOP');
  await sleep(750);
  teller.kill('SIGCONT');
  await sleep(100);
}

await Promise.all(tellers.map(reportOf));
for (const order of ['unfenced', 'fenced']) {
  await database.query(RESET);
  const before = await balances();
  const reports = Promise.all(tellers.map(reportOf));
  for (const teller of tellers) teller.send(order);
  // Without the fence, it goes on until the damage shows.
  let freezes = 0;
  for (; order === 'fenced' ? freezes < FREEZES : freezes < 40 && (await balances()) === before; freezes++)
    await freezeOne();
  for (const teller of tellers) teller.send('stop');
  const done = await reports;
  const sum = (field: keyof Report): number => done.reduce((total, report) => total + report[field], 0);
  console.log(
    `${order === 'fenced' ? 'With the fence' : 'Without the fence'}: the total went from ${before} to ${await balances()} ` +
      `in ${freezes} freezes. Transfers: ${sum('made')} made, ${sum('interrupted')} interrupted, ${sum('refused')} wrongly refused.`,
  );
}
for (const teller of tellers) teller.disconnect();
await database.destroy();
