/** What the server keeps for a job. All moments are Unix milliseconds on the server's clock. */
export interface TickRecord {
  /** No tick up to this moment is still to run. It never goes down. */
  settled: number;
  /** The first tick after that, by the schedule of the instance that wrote last. Missing if there is none. */
  next?: number;
  /** The last tick whose run succeeded. */
  done?: number;
  /** The tick of the last run, if that threw. */
  failed?: number;
  /** A tick that has been chosen to run, and has not ended. Whoever gets the lock runs it. */
  open?: number;
  /** How often the open tick has been begun, and the fencing token of the last run. */
  attempts?: number;
  token?: number;
  /** No run begins before this moment. */
  notBefore?: number;
}

const FIELDS = ['settled', 'next', 'done', 'failed', 'open', 'attempts', 'token', 'notBefore'] as const;
const LAST_DATE = 8.64e15;

export function encodeTickRecord(record: TickRecord): string {
  return JSON.stringify(record, [...FIELDS]);
}

/** Returns `undefined` for text that is no record. Fields that it doesn't know are left out. */
export function decodeTickRecord(text: string | undefined): TickRecord | undefined {
  try {
    const parsed = JSON.parse(text!);
    const fields = FIELDS.filter((name) => name === 'settled' || parsed[name] !== undefined);
    const fits = (name: keyof TickRecord): boolean =>
      Number.isInteger(parsed[name]) && (name === 'token' || Math.abs(parsed[name]) <= LAST_DATE);
    if (!fields.every(fits)) return undefined;
    return Object.fromEntries(fields.map((name) => [name, parsed[name]])) as unknown as TickRecord;
  } catch {
    return undefined;
  }
}

/** Marks every tick up to `moment` as not to run, the open one included. */
export function settle(record: TickRecord, moment: number): void {
  record.settled = Math.max(record.settled, moment);
  if (record.open !== undefined && record.open <= moment) closeTick(record);
}

export function closeTick(record: TickRecord): void {
  record.open = record.attempts = record.token = undefined;
}

/** Whether a tick whose run threw is still to run. */
export function awaitsRetry({ failed, settled }: TickRecord): boolean {
  return failed !== undefined && failed > settled;
}

/** Whether the server has lost what an instance `knew`: its record is gone, is older, or was begun afresh by a newcomer. */
export function isBehind(stored: TickRecord | undefined, knew: TickRecord): boolean {
  if (!stored) return true;
  // A record that shows no run has only the time of a start, which says nothing of the ticks before it.
  if (showsRun(stored) !== showsRun(knew) && stored.settled !== knew.settled) return showsRun(knew);
  return stored.settled < knew.settled;
}

const showsRun = ({ done, failed, open }: TickRecord): boolean => (done ?? failed ?? open) !== undefined;
