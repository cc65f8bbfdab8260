import { KeyReusedError, ResultNotStoredError } from '../errors.js';
import { quote } from '../lock/keys.js';
import type { ResultClasses } from './result-classes.js';
import { fromItems, toItems, UnlistedClass } from './result-items.js';

/** What the server keeps for a key, as JSON. docs/formats/once.md describes it. */
interface StoredResult {
  readonly version: 1;
  /** The fencing token of the run. */
  readonly token?: number;
  /** The hash of the first call's fingerprint, if it had one. */
  readonly fingerprint?: string;
  /** The first call's `KeyParts.offsets`, if a template made its key. */
  readonly parts?: string;
  readonly value?: unknown;
  /** In place of `value`: why there is none. */
  readonly notStored?: string;
}

/** Where a call's arguments stand in its key. `'pay:{0}:{1}'` makes one key of ('a:b', 'c') and of ('a', 'b:c'). */
export interface KeyParts {
  /** Where each placeholder's value begins and ends, such as `'4-7,8-9'`. */
  readonly offsets: string;
  /** Whether each value but the last ends at the first place where it could. Only one way to fill a key does. */
  readonly shortest: boolean;
}

const REMEDY = 'Return up to 256 kB of plain data and instances of listed classes, such as the id of what was made.';

/** Turns one call's result into the text to store, and stored text into that call's result. */
export class ResultCodec {
  constructor(
    private readonly key: string,
    /** Hashed. */
    private readonly fingerprint: string | undefined,
    private readonly classes: ResultClasses = new Map(),
    private readonly parts?: KeyParts,
  ) {}

  /**
   * The grant's `token` makes the text unlike that of any other run. If the text doesn't hold the result, `error` is for
   * the call that ran, and `why` is its reason and remedy alone.
   */
  encode(result: unknown, token: number): { stored: string; error?: ResultNotStoredError; why?: string } {
    const record: StoredResult = { version: 1, token, fingerprint: this.fingerprint, parts: this.parts?.offsets };
    try {
      return { stored: JSON.stringify({ ...record, value: toItems(result, this.classes) }) };
    } catch (cause) {
      // A getter of the user's may have thrown anything.
      const notStored = cause instanceof Error ? cause.message.slice(0, 300) : 'reading it failed';
      const stored = JSON.stringify({ ...record, notStored });
      return { stored, error: this.#notStored(notStored, { result }), why: `${notStored}. ${REMEDY}` };
    }
  }

  /** A new copy of the result in `stored`. */
  decode(stored: string): unknown {
    const record = this.#read((): StoredResult => {
      const parsed = JSON.parse(stored);
      if (parsed.version !== 1) throw new TypeError('It is of another version.');
      return parsed;
    });
    const { parts } = this;
    // A result that doesn't say how its key was filled goes to one of the ways only, so two never share it.
    if (parts && (record.parts === undefined ? !parts.shortest : record.parts !== parts.offsets)) {
      throw this.#reused(
        'may have been made from other arguments first',
        "An argument holds the text that separates the key's parts: escape it in a key function, as with encodeURIComponent.",
      );
    }
    if (record.fingerprint !== this.fingerprint) {
      throw this.#reused(
        `was first used with ${record.fingerprint ? 'another' : 'no'} fingerprint`,
        'Use a new key for a different request.',
      );
    }
    if (typeof record.notStored === 'string') throw this.#notStored(record.notStored);
    return this.#read(() => fromItems(record.value, this.classes));
  }

  #reused(how: string, remedy: string): KeyReusedError {
    return new KeyReusedError(
      `The key ${quote(this.key)} ${how}, so this call did not run, and was not given that result. ${remedy}`,
    );
  }

  #notStored(why: string, outcome?: { result: unknown }): ResultNotStoredError {
    return new ResultNotStoredError(
      `The work for ${quote(this.key)} is done and won't run again, but its result was not stored: ${why}. ${REMEDY}`,
      outcome,
    );
  }

  #read<T>(read: () => T): T {
    try {
      return read();
    } catch (cause) {
      const why =
        cause instanceof UnlistedClass
          ? `it has an instance of ${quote(cause.message)}. Add the class of that name to the option classes.`
          : 'a later version of this package stored it, or it was changed on the server. Call forget() to have the work run again.';
      throw new ResultNotStoredError(
        `The work for ${quote(this.key)} counts as done, but its result can't be read: ${why}`,
        { cause },
      );
    }
  }
}
