/** What the server keeps for one worker slot. This is a released format: see docs/formats.md. */
export interface SlotRecord {
  /** The last Unix millisecond that anyone may have used. */
  readonly mark: number;
  readonly holder?: SlotHolder;
}

/** The process that is using a slot. Its range lies above `floor`, up to the record's mark. */
export interface SlotHolder {
  readonly owner: string;
  /** The last millisecond that anyone else may have used. Handing back never takes the mark below it. */
  readonly floor: number;
  /** The slot's expiry, on the server's clock, and the holder's `snowflake.lease`. */
  readonly expires: number;
  readonly lease: number;
  /** The holder's `Layout.text`. The first release's records lack it. */
  readonly layout?: string;
}

const VERSION = 1;

/** Gives `undefined` for text that isn't a record of this version. Its mark is unknown, so that slot is never used. */
export function decode(stored: string | undefined): SlotRecord | undefined {
  if (stored === undefined) return { mark: 0 };
  try {
    const { v, mark, owner, floor, expires, lease, layout } = JSON.parse(stored);
    if (v !== VERSION || !Number.isSafeInteger(mark)) return undefined;
    if (owner === undefined) return { mark };
    if (typeof owner !== 'string' || ![floor, expires, lease].every(Number.isSafeInteger)) return undefined;
    return { mark, holder: { owner, floor, expires, lease, ...(typeof layout === 'string' && { layout }) } };
  } catch {
    return undefined;
  }
}

export function encode({ mark, holder }: SlotRecord): string {
  return JSON.stringify({ v: VERSION, mark, ...holder });
}

export function isFree({ holder }: SlotRecord, now: number): boolean {
  return !holder || holder.expires <= now;
}

/** Whether nobody took or renewed the slot between two sightings of its holder. */
export function isUnrenewed(first: SlotHolder | undefined, second: SlotHolder | undefined): boolean {
  return first?.owner === second?.owner && first?.expires === second?.expires;
}

/** The record that also accounts for someone else's ids up to `used`, or `undefined` if this one does. */
export function raised({ mark, holder }: SlotRecord, used: number): SlotRecord | undefined {
  if ((holder?.floor ?? mark) >= used) return undefined;
  return { mark: Math.max(mark, used), holder: holder && { ...holder, floor: used } };
}
