import { Layout } from '../../core/snowflake/layout.js';
import { clash, decodeLayouts, LAYOUTS_SLOT } from '../../core/snowflake/layout-watch.js';
import { decode, isFree } from '../../core/snowflake/slot-record.js';
import { snowflakeSettings } from '../../core/snowflake/snowflake.options.js';
import type { Backend } from '../../core/strategy.js';
import { EXIT } from '../exit-status.js';
import { note, print, printJson, printTable, relativeTime } from '../output.js';
import { connected, inNamespace, readSlot, targetOf, type CommonFlags } from '../target.js';

const READS_AT_ONCE = 64;
const MAX_SLOTS = 65_536;

/** A slot that has ever been used. The layout is missing if its record names none. */
interface Worker {
  readonly slot: number;
  readonly state: 'held' | 'expired' | 'free' | 'unreadable';
  readonly owner?: string;
  readonly expiresAt?: Date;
  readonly mark?: Date;
  readonly layout?: Pick<Layout, 'epoch' | 'bits'>;
}

export async function showWorkers(flags: CommonFlags): Promise<number> {
  const target = await targetOf(flags);
  const { workers, layouts } = await connected(target, ({ backend }) =>
    readWorkers(backend, snowflakeSettings(target.snowflake).layout),
  );
  if (flags.json) printJson(workers);
  else if (workers.length === 0) print(`No worker slot has been used${inNamespace(target)}`);
  else {
    printTable(
      ['SLOT', 'STATE', 'EXPIRES', 'MARK', 'EPOCH', 'BITS', 'OWNER'],
      workers.map(({ slot, state, expiresAt, mark, layout, owner }) => [
        slot,
        state,
        relativeTime(expiresAt),
        mark?.toJSON(),
        layout?.epoch,
        layout && Object.values(layout.bits).join('/'),
        owner,
      ]),
    );
  }
  const [first, ...others] = layouts;
  const clashes = others.filter(([, layout]) => clash(first![1], layout));
  for (const [slot, layout] of clashes) {
    note(
      `Slot ${first![0]} has ${first![1].describe()}, but slot ${slot} has ${layout.describe()}. ` +
        `${clash(first![1], layout)} Give all instances the same snowflake.epoch and snowflake.bits.`,
    );
  }
  return clashes.length > 0 ? EXIT.failed : EXIT.ok;
}

/** Also gives each layout that is in use, with one slot that has it. */
async function readWorkers(backend: Backend, own: Layout): Promise<{ workers: Worker[]; layouts: [number, Layout][] }> {
  const recorded = decodeLayouts((await readSlot(backend, LAYOUTS_SLOT)).stored) ?? [];
  const slots = Math.max(own.slots, ...recorded.map(({ layout }) => layout.slots));
  if (slots > MAX_SLOTS) note(`The layout has ${slots} slots. Only the first ${MAX_SLOTS} are read.`);
  const workers: Worker[] = [];
  const layouts = new Map<string | undefined, [number, Layout]>();
  for (let from = 0; from < Math.min(slots, MAX_SLOTS); from += READS_AT_ONCE) {
    const batch = Array.from({ length: Math.min(READS_AT_ONCE, slots - from) }, (_, index) =>
      readSlot(backend, from + index),
    );
    for (const [index, { stored, now }] of (await Promise.all(batch)).entries()) {
      if (stored === undefined) continue;
      const [slot, record] = [from + index, decode(stored)];
      const holder = record?.holder;
      const layout = Layout.fromText(holder?.layout);
      const state = !record ? 'unreadable' : !holder ? 'free' : isFree(record, now) ? 'expired' : 'held';
      if (layout && state === 'held') layouts.set(holder!.layout, [slot, layout]);
      workers.push({
        slot,
        state,
        owner: holder?.owner,
        expiresAt: holder && new Date(holder.expires),
        mark: record && new Date(record.mark),
        layout: layout && { epoch: layout.epoch, bits: layout.bits },
      });
    }
  }
  return { workers, layouts: [...layouts.values()] };
}
