import { InvalidOptionsError } from '../errors.js';
import { show } from '../option-checks.js';
import type { StrategyContext } from '../strategy.js';
import type { Clock } from './clock.js';
import { Layout } from './layout.js';
import { isFree, isUnrenewed, type SlotHolder } from './slot-record.js';
import { POLL_INTERVAL, type SlotReading, type SlotStore } from './slot-store.js';

/** Where the layouts in use are recorded. No layout has this slot, so no instance of any version takes it for one. */
export const LAYOUTS_SLOT = -1;

/** A layout that was used on these slots, and the slot of one instance that used it. See docs/formats.md. */
interface RecordedLayout {
  readonly layout: Layout;
  readonly slot: number;
}

const VERSION = 1;

/** Gives `undefined` for text that isn't a record of this version, which is then left alone. */
export function decodeLayouts(stored: string | undefined): RecordedLayout[] | undefined {
  if (stored === undefined) return [];
  try {
    const { v, layouts } = JSON.parse(stored) as { v: unknown; layouts: { layout: unknown; slot: number }[] };
    const entries = layouts.map(({ layout, slot }) => ({ layout: Layout.fromText(layout), slot }));
    const valid = v === VERSION && entries.every(({ layout, slot }) => layout && Number.isInteger(slot));
    return valid ? (entries as RecordedLayout[]) : undefined;
  } catch {
    return undefined;
  }
}

export function encodeLayouts(entries: readonly RecordedLayout[]): string {
  return JSON.stringify({ v: VERSION, layouts: entries.map(({ layout, slot }) => ({ layout: layout.text, slot })) });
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
  readonly #warnedOf = new Set<string>();
  /** Holders that we have waited for in vain. If the server's clock has stepped back, they still seem to have their slots. */
  readonly #gone: SlotHolder[] = [];

  constructor(
    private readonly layout: Layout,
    private readonly store: SlotStore,
    private readonly clock: Clock,
    private readonly logger: StrategyContext['logger'],
  ) {}

  /**
   * Records our layout, and throws if it can collide with a running instance's. Of two that start together, the later
   * one finds the earlier in the record. It resolves to `false` after it has waited for an instance that turned out to
   * have stopped: the caller must then renew its slot and ask again.
   */
  async admit(ownSlot: number, log: (message: string) => void): Promise<boolean> {
    for (const entry of await this.#record(ownSlot)) {
      const seen = await this.#findHolder(entry);
      if (!seen || !canCollide(this.layout, entry.layout)) {
        this.#warn(entry.layout, seen);
        continue;
      }
      const { owner, lease } = seen.holder;
      log(`Waiting up to ${lease} ms to see whether ${show(owner)}, which has another id layout, is still running.`);
      if (!(await this.#isRenewed(entry.layout, seen))) return false;
      await this.#replace({ layout: this.layout, slot: ownSlot }, []);
      throw new InvalidOptionsError(
        `${this.#describe(entry.layout, seen)} To change the layout before any id is stored, stop the others first.`,
      );
    }
    return true;
  }

  /** Repeats the check every minute until the store is closed. An instance that is running only warns. */
  async keepWatching(ownSlot: () => number): Promise<void> {
    while (!this.store.closed) {
      try {
        await this.store.pause(INTERVAL);
        for (const entry of await this.#record(ownSlot())) this.#warn(entry.layout, await this.#findHolder(entry));
      } catch {
        // The slot's renewal reports the outage.
      }
    }
  }

  /** Adds our layout to the record if it is missing, and resolves to the others. */
  #record(ownSlot: number): Promise<RecordedLayout[]> {
    const { layout } = this;
    return this.store.updateText(LAYOUTS_SLOT, (stored) => {
      const all = decodeLayouts(stored);
      if (!all) return { answer: [] };
      const others = all.filter((entry) => entry.layout.text !== layout.text);
      if (others.length < all.length) return { answer: others };
      return { write: encodeLayouts([...all, { layout, slot: ownSlot }].slice(-MAX_LAYOUTS)), answer: others };
    });
  }

  #replace({ layout, slot }: RecordedLayout, replacement: RecordedLayout[]): Promise<void> {
    return this.store.updateText(LAYOUTS_SLOT, (stored) => {
      const all = decodeLayouts(stored)?.flatMap((entry) =>
        entry.layout.text === layout.text && entry.slot === slot ? replacement : entry,
      );
      return { write: all && encodeLayouts(all), answer: undefined };
    });
  }

  /**
   * An instance that has a slot with the entry's layout. The one that the entry names may be long gone while others run,
   * so the entry is removed only if a search of the slots finds none.
   */
  async #findHolder(entry: RecordedLayout): Promise<Sighting | undefined> {
    const { layout } = entry;
    let seen = this.#sighting(layout, await this.store.read(entry.slot));
    if (seen) return seen;
    if (canCollide(this.layout, layout)) {
      for await (const reading of this.store.scan({ first: 0, count: Math.min(layout.slots, MAX_SEARCHED) })) {
        seen = this.#sighting(layout, reading);
        if (seen) break;
      }
    }
    await this.#replace(entry, seen ? [{ layout, slot: seen.slot }] : []);
    return seen;
  }

  /** The slot's holder, if it has `layout` and may be running. */
  #sighting(layout: Layout, { slot, record, now }: SlotReading): Sighting | undefined {
    const holder = record && !isFree(record, now) ? record.holder : undefined;
    if (holder?.layout !== layout.text || this.#gone.some((gone) => isUnrenewed(gone, holder))) return undefined;
    return { slot, holder };
  }

  /** A crashed instance keeps its slot for a while, so only a renewal shows that the holder is running. */
  async #isRenewed(layout: Layout, { slot, holder }: Sighting): Promise<boolean> {
    for (const seenAt = this.clock.elapsed(); ; await this.store.pause(POLL_INTERVAL)) {
      const overdue = this.clock.elapsed() - seenAt >= holder.lease;
      const latest = this.#sighting(layout, await this.store.read(slot))?.holder;
      // A new floor is not a renewal: an instance that was refused, as we may be, has claimed the slot afresh.
      if (latest?.owner !== holder.owner || latest.floor !== holder.floor) return false;
      if (!isUnrenewed(latest, holder)) return true;
      if (overdue) break;
    }
    this.#gone.push(holder);
    return false;
  }

  #warn(other: Layout, seen: Sighting | undefined): void {
    if (this.#warnedOf.has(other.text) || !clash(this.layout, other)) return;
    this.#warnedOf.add(other.text);
    this.logger.warn(this.#describe(other, seen));
  }

  #describe(other: Layout, seen: Sighting | undefined): string {
    const who = seen ? `The instance ${show(seen.holder.owner)} uses` : 'An instance, which may have stopped, used';
    return (
      `${who} the same worker slots with another id layout: ${other.describe()}, where this one has ` +
      `${this.layout.describe()}. ${clash(this.layout, other)} Give all of them the same snowflake.epoch and ` +
      'snowflake.bits, or, if their ids never meet, a namespace each.'
    );
  }
}
