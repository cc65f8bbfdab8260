import { systemClock } from '../../core/snowflake/clock.js';
import { Layout, writeBits } from '../../core/snowflake/layout.js';
import { clash, decodeLayouts, LAYOUTS_SLOT } from '../../core/snowflake/layout-watch.js';
import { isFree } from '../../core/snowflake/slot-record.js';
import { slotsOf, SlotStore, type SlotReading } from '../../core/snowflake/slot-store.js';
import { snowflakeSettings } from '../../core/snowflake/snowflake.options.js';
import { EXIT } from '../exit-status.js';
import { note, print, printJson, printTable, relativeTime } from '../output.js';
import { inNamespace, type CommonFlags, type Connection } from '../target.js';

const MAX_SLOTS = 65_536;
const READ_TIMEOUT = 5000;

/** A slot that has ever been used. The layout is missing if its record names none. */
interface Worker {
  readonly slot: number;
  readonly state: 'held' | 'expired' | 'free' | 'unreadable';
  readonly owner?: string;
  readonly expiresAt?: Date;
  readonly mark?: Date;
  readonly layout?: Layout;
}

export async function showWorkers(connection: Connection, flags: CommonFlags): Promise<number> {
  const workers = await readWorkers(connection);
  if (flags.json) printJson(workers);
  else if (workers.length === 0) print(`No worker slot has been used${inNamespace(connection.target)}`);
  else {
    printTable(
      ['SLOT', 'STATE', 'LEASE ENDS', 'MARK', 'EPOCH', 'BITS', 'OWNER'],
      workers.map(({ slot, state, expiresAt, mark, layout, owner }) => [
        slot,
        state,
        relativeTime(expiresAt),
        mark?.toJSON(),
        layout?.epoch,
        layout && writeBits(layout.bits),
        owner,
      ]),
    );
  }
  const clashes = clashesAmong(workers);
  for (const each of clashes) note(`${each} Give all instances the same snowflake.epoch and snowflake.bits.`);
  return clashes.length > 0 ? EXIT.failed : EXIT.ok;
}

async function readWorkers({ strategy, target }: Connection): Promise<Worker[]> {
  const store = new SlotStore(slotsOf(strategy), systemClock, READ_TIMEOUT, READ_TIMEOUT);
  const recorded = await store.updateText(LAYOUTS_SLOT, (stored) => ({ answer: decodeLayouts(stored) ?? [] }));
  const slots = Math.max(
    snowflakeSettings(target.snowflake).layout.slots,
    ...recorded.map(({ layout }) => layout.slots),
  );
  if (slots > MAX_SLOTS) note(`The layout has ${slots} slots. Only the first ${MAX_SLOTS} are read.`);
  const workers: Worker[] = [];
  for await (const reading of store.scan({ first: 0, count: Math.min(slots, MAX_SLOTS) })) {
    // A slot that was never used has the mark 0.
    if (reading.record?.mark !== 0) workers.push(workerOf(reading));
  }
  return workers.toSorted((first, second) => first.slot - second.slot);
}

function workerOf({ slot, record, now }: SlotReading): Worker {
  if (!record) return { slot, state: 'unreadable' };
  const { holder } = record;
  const mark = new Date(record.mark);
  if (!holder) return { slot, state: 'free', mark };
  const state = isFree(record, now) ? 'expired' : 'held';
  const layout = Layout.fromText(holder.layout);
  return { slot, state, owner: holder.owner, expiresAt: new Date(holder.expires), mark, layout };
}

/** Compares each layout that is in use with the first. */
function clashesAmong(workers: readonly Worker[]): string[] {
  const inUse = new Map<string, { slot: number; layout: Layout }>();
  for (const { slot, state, layout } of workers)
    if (layout && state === 'held') inUse.set(layout.text, { slot, layout });
  const [first, ...others] = inUse.values();
  return others.flatMap(({ slot, layout }) => {
    const harm = clash(first!.layout, layout);
    if (!harm) return [];
    return `Slot ${first!.slot} has ${first!.layout.describe()}, but slot ${slot} has ${layout.describe()}. ${harm}`;
  });
}
