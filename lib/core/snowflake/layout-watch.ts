import { InvalidOptionsError } from '../errors.js';
import { show } from '../option-checks.js';
import type { StrategyContext } from '../strategy.js';
import type { Clock } from './clock.js';
import { Layout } from './layout.js';
import { isFree, isUnrenewed, type SlotHolder } from './slot-record.js';
import { POLL_INTERVAL, shuffledBatches } from './slot-search.js';
import type { SlotStore } from './slot-store.js';

/** Where the layouts in use are recorded. No layout has this slot, so no instance of any version takes it for one. */
export const LAYOUTS_SLOT = -1;

/** A layout that was used on these slots, and the slot of one instance that used it. See docs/formats.md. */
interface RecordedLayout {
  readonly layout: string;
  readonly slot: number;
}

const VERSION = 1;
const WRITTEN = /^(\d{1,15}):(\d\d?)\/(\d\d?)\/(\d\d?)\/(\d\d?)$/;

/** Such as `'1514736000000:41/5/5/12'`. */
export function writeLayout({ epoch, bits }: Layout): string {
  return `${epoch}:${bits.timestamp}/${bits.datacenter}/${bits.worker}/${bits.sequence}`;
}

export function readLayout(text: unknown): Layout | undefined {
  const fields = typeof text === 'string' && WRITTEN.exec(text)?.slice(1).map(Number);
  if (!fields) return undefined;
  const [epoch, timestamp, datacenter, worker, sequence] = fields as [number, number, number, number, number];
  return new Layout(epoch, { timestamp, datacenter, worker, sequence });
}

/** Gives `undefined` for text that isn't a record of this version, which is then left alone. */
export function decodeLayouts(stored: string | undefined): RecordedLayout[] | undefined {
  if (stored === undefined) return [];
  try {
    const { v, layouts } = JSON.parse(stored) as { v: unknown; layouts: RecordedLayout[] };
    const valid = v === VERSION && layouts.every(({ layout, slot }) => readLayout(layout) && Number.isInteger(slot));
    return valid ? layouts : undefined;
  } catch {
    return undefined;
  }
}

export function encodeLayouts(layouts: readonly RecordedLayout[]): string {
  return JSON.stringify({ v: VERSION, layouts });
}

export function describeLayout({ epoch, bits }: Layout): string {
  const widths = `${bits.timestamp}/${bits.datacenter}/${bits.worker}/${bits.sequence}`;
  return `epoch ${new Date(epoch).toISOString()} and bits ${widths}`;
}

/** More timestamp bits alone change no id. */
function canCollide(first: Layout, second: Layout): boolean {
  return first.epoch !== second.epoch || first.slots !== second.slots || first.sequences !== second.sequences;
}

/** What goes wrong when two layouts share worker slots, if anything. */
export function clash(first: Layout, second: Layout): string | undefined {
  if (canCollide(first, second)) return 'The two can issue the same id.';
  return first.workers === second.workers ? undefined : 'The two read different datacenter and worker ids from one id.';
}

const INTERVAL = 60_000;
const MAX_LAYOUTS = 16;
/** No more slots than this are read in search of an instance with another layout. */
const MAX_SEARCHED = 2 ** 14;

interface Sighting {
  readonly slot: number;
  readonly holder: SlotHolder;
}

/**
 * Keeps instances whose layouts can give the same id from sharing worker slots. One record lists the layouts in use, so
 * an instance that agrees with the others finds that out with one read.
 */
export class LayoutWatch {
  readonly #written: string;
  readonly #warnedOf = new Set<string>();
  /** Holders that we have waited for in vain. If the server's clock has stepped back, they still seem to have their slots. */
  readonly #gone: SlotHolder[] = [];

  constructor(
    private readonly layout: Layout,
    private readonly clock: Clock,
    private readonly logger: StrategyContext['logger'],
  ) {
    this.#written = writeLayout(layout);
  }

  /**
   * Records our layout, and throws if it can collide with a running instance's. Of two that start together, the later
   * one finds the earlier in the record. It resolves to `false` after it has waited for an instance that turned out to
   * have stopped: the caller must then renew its slot and ask again.
   */
  async admit(store: SlotStore, ownSlot: number, log: (message: string) => void): Promise<boolean> {
    for (const entry of await this.#record(store, ownSlot)) {
      const seen = await this.#findHolder(store, entry);
      if (!seen || !canCollide(this.layout, readLayout(entry.layout)!)) {
        this.#warn(entry.layout, seen);
        continue;
      }
      const { owner, lease } = seen.holder;
      log(`Waiting up to ${lease} ms to see whether ${show(owner)}, which has another id layout, is still running.`);
      if (!(await this.#isRenewed(store, seen))) return false;
      await this.#replace(store, { layout: this.#written, slot: ownSlot }, undefined);
      throw new InvalidOptionsError(
        `${this.#describe(entry.layout, seen)} To change the layout before any id is stored, stop the others first.`,
      );
    }
    return true;
  }

  /** Repeats the check every minute until the store is closed. An instance that is running only warns. */
  async keepWatching(store: SlotStore, ownSlot: () => number): Promise<void> {
    for (;;) {
      await store.pause(INTERVAL);
      try {
        for (const entry of await this.#record(store, ownSlot()))
          this.#warn(entry.layout, await this.#findHolder(store, entry));
      } catch {
        // The slot's renewal reports the outage.
      }
    }
  }

  /** Adds our layout to the record if it is missing, and resolves to the others. */
  #record(store: SlotStore, ownSlot: number): Promise<RecordedLayout[]> {
    return store.updateText(LAYOUTS_SLOT, (stored) => {
      const all = decodeLayouts(stored);
      const answer = all?.filter(({ layout }) => layout !== this.#written) ?? [];
      if (answer.length !== all?.length) return { answer };
      return { write: encodeLayouts([...all, { layout: this.#written, slot: ownSlot }].slice(-MAX_LAYOUTS)), answer };
    });
  }

  /**
   * An instance that has a slot with the entry's layout. The one that the entry names may be long gone while others run,
   * so the entry is removed only if a search of the slots finds none.
   */
  async #findHolder(store: SlotStore, entry: RecordedLayout): Promise<Sighting | undefined> {
    let seen = await this.#read(store, entry.slot, entry.layout);
    if (seen) return seen;
    const other = readLayout(entry.layout)!;
    if (canCollide(this.layout, other)) {
      for (const slots of shuffledBatches({ first: 0, count: Math.min(other.slots, MAX_SEARCHED) })) {
        seen = (await Promise.all(slots.map((slot) => this.#read(store, slot, entry.layout)))).find(Boolean);
        if (seen) break;
      }
    }
    await this.#replace(store, entry, seen?.slot);
    return seen;
  }

  #read(store: SlotStore, slot: number, layout: string | undefined): Promise<Sighting | undefined> {
    return store.update(slot, (record, now) => {
      const holder = record && !isFree(record, now) ? record.holder : undefined;
      const counts = holder && holder.layout === layout && !this.#gone.some((gone) => isUnrenewed(gone, holder));
      return { answer: counts ? { slot, holder } : undefined };
    });
  }

  /** A crashed instance keeps its slot for a while, so only a renewal shows that the holder is running. */
  async #isRenewed(store: SlotStore, { slot, holder }: Sighting): Promise<boolean> {
    for (const seenAt = this.clock.elapsed(); ; await store.pause(POLL_INTERVAL)) {
      const overdue = this.clock.elapsed() - seenAt >= holder.lease;
      const latest = (await this.#read(store, slot, holder.layout))?.holder;
      // A new floor is not a renewal: an instance that was refused, as we may be, has claimed the slot afresh.
      if (latest?.owner !== holder.owner || latest.floor !== holder.floor) return false;
      if (!isUnrenewed(latest, holder)) return true;
      if (overdue) break;
    }
    this.#gone.push(holder);
    return false;
  }

  /** Has the entry name another slot or, without one, removes it. */
  #replace(store: SlotStore, { layout, slot }: RecordedLayout, next: number | undefined): Promise<void> {
    return store.updateText(LAYOUTS_SLOT, (stored) => {
      const all = decodeLayouts(stored)?.flatMap((entry) =>
        entry.layout !== layout || entry.slot !== slot ? [entry] : next === undefined ? [] : [{ layout, slot: next }],
      );
      return { write: all && encodeLayouts(all), answer: undefined };
    });
  }

  #warn(written: string, seen: Sighting | undefined): void {
    if (this.#warnedOf.has(written) || !clash(this.layout, readLayout(written)!)) return;
    this.#warnedOf.add(written);
    this.logger.warn(this.#describe(written, seen));
  }

  #describe(written: string, seen: Sighting | undefined): string {
    const other = readLayout(written)!;
    const who = seen ? `The instance ${show(seen.holder.owner)} uses` : 'An instance, which may have stopped, used';
    return (
      `${who} the same worker slots with another id layout: ${describeLayout(other)}, where this one has ` +
      `${describeLayout(this.layout)}. ${clash(this.layout, other)} Give all of them the same snowflake.epoch and ` +
      'snowflake.bits, or, if their ids never meet, a namespace each.'
    );
  }
}
