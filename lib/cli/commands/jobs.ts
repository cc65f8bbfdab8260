import { decodeTickRecord, type TickRecord } from '../../core/ticks/tick-record.js';
import type { LockHolder } from '../../core/strategy.js';
import { InvalidOptionsError } from '../../core/errors.js';
import { nameHolder, print, printJson, printTable, relativeTime } from '../output.js';
import { inNamespace, type CommonFlags, type Connection } from '../target.js';

/** A tick that was due this recently may be about to begin. */
const TIME_TO_BEGIN = 5000;

interface JobState {
  readonly key: string;
  readonly state: 'idle' | 'running' | 'failed' | 'overdue' | 'unreadable';
  /** The last tick whose run succeeded. */
  readonly lastTick?: Date;
  /** The tick that is running, or else the next to run. */
  readonly nextTick?: Date;
  readonly failedTick?: Date;
  readonly runner?: LockHolder;
}

export async function showJobs(connection: Connection, flags: CommonFlags): Promise<void> {
  const { target } = connection;
  if (!target.strategy.offers.includes('ticks'))
    throw new InvalidOptionsError(
      `The ${target.strategy.name} strategy keeps no scheduled jobs. Choose another with --strategy.`,
    );
  const jobs = await readJobs(connection);
  if (flags.json) printJson(jobs);
  else if (jobs.length === 0) print(`No job with @OncePerTick has been started${inNamespace(target)}`);
  else {
    printTable(
      ['STATE', 'LAST TICK', 'NEXT TICK', 'RUNNER', 'KEY'],
      jobs.map(({ key, state, lastTick, nextTick, runner }) => [
        state,
        lastTick?.toJSON(),
        relativeTime(nextTick),
        runner && nameHolder(runner),
        key,
      ]),
    );
  }
}

async function readJobs({ locks, strategy }: Connection): Promise<JobState[]> {
  const records = await strategy.ask('new', '', ({ ticks }) => ticks!.list(), Infinity);
  const jobs: JobState[] = [];
  for (const key of [...records.keys()].toSorted()) {
    const record = decodeTickRecord(records.get(key));
    // The token tells the runner from an instance that only holds the key to read the record.
    const holders = record?.token === undefined ? [] : (await locks.inspect(key)).holders;
    const runner = holders.find(({ fencingToken }) => fencingToken === record!.token);
    jobs.push({
      key,
      state: runner ? 'running' : stateOf(record),
      lastTick: dateOf(record?.done),
      nextTick: dateOf(record?.open ?? record?.next),
      failedTick: dateOf(record?.failed),
      runner,
    });
  }
  return jobs;
}

function stateOf(record: TickRecord | undefined): JobState['state'] {
  if (!record) return 'unreadable';
  const { open, next = Infinity, notBefore = -Infinity, failed } = record;
  if (Math.max(open ?? next, notBefore) < Date.now() - TIME_TO_BEGIN) return 'overdue';
  return failed === undefined ? 'idle' : 'failed';
}

const dateOf = (moment: number | undefined): Date | undefined => (moment === undefined ? undefined : new Date(moment));
