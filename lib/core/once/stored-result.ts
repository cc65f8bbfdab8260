import { KeyReusedError, ResultNotStoredError } from '../errors.js';
import { quote } from '../lock/keys.js';
import { fromItems, toItems } from './plain-data.js';

/** What the server keeps for a key, as JSON. docs/formats/once.md describes it. */
interface StoredResult {
  readonly version: 1;
  /** The fencing token of the run. */
  readonly token?: number;
  /** The hash of the first call's fingerprint, if it had one. */
  readonly fingerprint?: string;
  readonly value?: unknown;
  /** In place of `value`: why there is none. */
  readonly notStored?: string;
}

/** Turns one call's result into the text to store, and stored text into that call's result. */
export class ResultCodec {
  constructor(
    private readonly key: string,
    /** Hashed. */
    private readonly fingerprint: string | undefined,
  ) {}

  /** The grant's `token` makes the text unlike that of any other run. */
  encode(result: unknown, token: number): { stored: string; error?: ResultNotStoredError } {
    return encodeResult(this.key, result, this.fingerprint, token);
  }

  decode(stored: string): unknown {
    return decodeResult(this.key, stored, this.fingerprint);
  }
}

/** The text to store for `result` and, if that doesn't hold the result, the error for the call that ran. */
export function encodeResult(
  key: string,
  result: unknown,
  fingerprint: string | undefined,
  token?: number,
): { stored: string; error?: ResultNotStoredError } {
  const record: StoredResult = { version: 1, token, fingerprint };
  try {
    return { stored: JSON.stringify({ ...record, value: toItems(result) }) };
  } catch (cause) {
    // A getter of the user's may have thrown anything.
    const notStored = cause instanceof Error ? cause.message.slice(0, 300) : 'reading it failed';
    return {
      stored: JSON.stringify({ ...record, notStored }),
      error: new ResultNotStoredError(notStoredMessage(key, notStored), { result }),
    };
  }
}

/** A new copy of the result in `stored`, for a caller with that fingerprint. */
export function decodeResult(key: string, stored: string, fingerprint: string | undefined): unknown {
  const record = readable(key, (): StoredResult => {
    const parsed = JSON.parse(stored);
    if (parsed.version !== 1) throw new TypeError('It is of another version.');
    return parsed;
  });
  if (record.fingerprint !== fingerprint) {
    throw new KeyReusedError(
      `The key ${quote(key)} was first used with ${record.fingerprint ? 'another' : 'no'} fingerprint, so this call did ` +
        'not run, and was not given that result. Use a new key for a different request.',
    );
  }
  if (typeof record.notStored === 'string') throw new ResultNotStoredError(notStoredMessage(key, record.notStored));
  return readable(key, () => fromItems(record.value));
}

function notStoredMessage(key: string, why: string): string {
  return (
    `The work for ${quote(key)} is done and won't run again, but its result was not stored: ${why}. ` +
    'Return plain data of up to 256 kB, such as the id of what was made.'
  );
}

function readable<T>(key: string, read: () => T): T {
  try {
    return read();
  } catch (cause) {
    throw new ResultNotStoredError(
      `The work for ${quote(key)} counts as done, but its result can't be read: a later version of this package stored ` +
        'it, or it was changed on the server. Call forget() to have the work run again.',
      { cause },
    );
  }
}
