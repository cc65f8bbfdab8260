// What our being there costs a transaction that takes no lock.
import { Child } from '../test/support/child.js';
import { PostgresServer } from '../test/support/postgres-server.js';
import { figure, median, percentile, printTable } from './report.js';
import { target } from './targets.js';

const LIBRARIES = ['@nestjs-cls/transactional', 'typeorm-transactional', 'TypeORM'];
const PAIRS = 2;
const ROUNDS = 30;

/** Each side has processes of its own, since async context slows a whole process. They take short turns. */
export async function transactionCosts() {
  const { url } = await PostgresServer.start({ fsync: 'on' });
  const rows: string[][] = [];
  for (const library of LIBRARIES) {
    const [without, seen, percents] = [[], [], []] as [number[], number[], number[]];
    for (let pair = 0; pair < PAIRS; pair++) {
      const start = (transactions: boolean) => Child.start('timed-transactions', { url, library, transactions });
      const sides = [await start(false), await start(true)];
      for (let round = 0; round < ROUNDS; round++) {
        for (const side of round % 2 ? [0, 1] : [1, 0])
          [without, seen][side]!.push(await sides[side]!.call('measure', 50));
        percents.push(100 * (seen.at(-1)! / without.at(-1)! - 1));
      }
      await Promise.all(sides.map((side) => side.kill()));
    }
    const slower = median(percents);
    const spread = `${figure(percentile(percents, 0.25))} to ${figure(percentile(percents, 0.75))}`;
    rows.push([library, figure(slower), spread]);
    target(`A transaction with no lock, ${library}`, 'at most 2% slower', slower, '%', slower <= 2);
  }
  printTable('A transaction with no lock', ['Library', 'Slower, %', 'Middle half of the rounds'], rows);
}
