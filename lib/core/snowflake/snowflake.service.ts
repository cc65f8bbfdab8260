import { InvalidOptionsError } from '../errors.js';
import { IMPORT_THE_MODULE, madeByHand } from '../missing-module.js';
import { integer, invalid } from '../option-checks.js';
import type { Generator } from './generator.js';
import { explain, type Layout, type ParsedSnowflake } from './layout.js';
import { instant, type Instant } from './snowflake.options.js';

const MAX_BATCH = 1_000_000;
const SAFE_BITS = 53;

/** Issues and reads Snowflake ids. Every method is synchronous, and one service's ids always increase. */
export class SnowflakeService {
  /** Nest logs this with the class when it can't inject it. @internal */
  static readonly fix = IMPORT_THE_MODULE;

  private readonly layout!: Layout;
  private readonly generator!: Generator;

  /** @internal */
  constructor(layout: Layout, generator: Generator) {
    if (!generator) throw madeByHand('SnowflakeService');
    // Not #fields, which would break behind a Proxy; not enumerable, so that logging a service doesn't print its insides.
    Object.defineProperties(this, {
      layout: { value: layout, enumerable: false },
      generator: { value: generator, enumerable: false },
    });
  }

  /** The datacenter field of the ids being issued. Unless it is fixed, it changes if the slot is lost. */
  get datacenterId(): number {
    return this.layout.splitSlot(this.generator.slot).datacenterId;
  }

  /** The worker field of the ids being issued. Unless it is fixed, it changes if the slot is lost. */
  get workerId(): number {
    return this.layout.splitSlot(this.generator.slot).workerId;
  }

  /** A new id as a decimal string, which JSON and ORMs carry without losing digits. */
  nextId(): string {
    return this.generator.next().toString();
  }

  /** A new id as a bigint. */
  nextBigInt(): bigint {
    return this.generator.next();
  }

  /** A new id as a safe integer. Only for layouts of 53 bits or fewer. */
  nextNumber(): number {
    if (this.layout.width > SAFE_BITS) {
      throw new InvalidOptionsError(
        `nextNumber() needs a layout of ${SAFE_BITS} bits or fewer, but this one has ${this.layout.width}. ` +
          'Use nextId() or nextBigInt(), or configure snowflakePresets.safeInteger.',
      );
    }
    return Number(this.generator.next());
  }

  /** Up to 1,000,000 new ids, in order. It blocks for a millisecond for each full sequence (4,096 ids by default). */
  nextBatch(count: number): BigInt64Array {
    return this.generator.batch(integer('The count of nextBatch', count, 0, MAX_BATCH));
  }

  /** An id's fields. Throws `InvalidIdError` for all but a decimal string, a bigint or a safe integer of this layout. */
  parse(id: string | bigint | number): ParsedSnowflake {
    return this.layout.decompose(this.layout.read(id));
  }

  /** A drawing of an id's bits, field by field, with their values. */
  explain(id: string | bigint | number): string {
    return explain(this.layout, this.layout.read(id));
  }

  /** The lowest id with a timestamp at or after `date`. */
  minIdAt(date: Instant): string {
    const { epoch, end } = this.layout;
    const time = instant('The date of minIdAt', date);
    if (time > end) throw invalid('The date of minIdAt', date, `within the layout's time, up to ${iso(end)}`);
    return this.layout.compose(Math.max(time, epoch), 0).toString();
  }

  /** The highest id with a timestamp at or before `date`. */
  maxIdAt(date: Instant): string {
    const { epoch, end } = this.layout;
    const time = instant('The date of maxIdAt', date);
    if (time < epoch) throw invalid('The date of maxIdAt', date, `at or after the epoch, ${iso(epoch)}`);
    return (this.layout.compose(Math.min(time, end) + 1, 0) - 1n).toString();
  }
}

function iso(time: number): string {
  return new Date(time).toISOString();
}
