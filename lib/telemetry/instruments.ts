import {
  ValueType,
  type Counter,
  type Histogram,
  type Meter,
  type ObservableGauge,
  type UpDownCounter,
} from '@opentelemetry/api';
import type { TracedCall } from '../core/lock/call-tracing.js';

export const ATTRIBUTES = {
  name: 'nestjs_distributed.lock.name',
  kind: 'nestjs_distributed.lock.kind',
  outcome: 'nestjs_distributed.lock.outcome',
  replayed: 'nestjs_distributed.once.replayed',
  strategy: 'nestjs_distributed.strategy.name',
  system: 'nestjs_distributed.strategy.system',
  errorType: 'error.type',
} as const;

export interface Instruments {
  readonly waitDuration: Histogram;
  readonly holdDuration: Histogram;
  readonly waiting: UpDownCounter;
  readonly held: UpDownCounter;
  readonly calls: Counter;
  readonly losses: Counter;
  readonly outages: Counter;
  readonly jobDelay: Histogram;
  readonly jobOverdue: ObservableGauge;
}

/** In seconds. The SDK's own buckets are made for milliseconds, and would put nearly every call into the first. */
const BUCKETS = [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300];

/** A tick that was missed can be hours late. */
const JOB_BUCKETS = [...BUCKETS, 900, 3600, 21_600, 86_400];

const seconds = (description: string, buckets = BUCKETS) => ({
  description,
  unit: 's',
  advice: { explicitBucketBoundaries: buckets },
});
const count = (unit: string, description: string) => ({ description, unit, valueType: ValueType.INT });

export function createInstruments(meter: Meter): Instruments {
  return {
    waitDuration: meter.createHistogram(
      'nestjs_distributed.lock.wait.duration',
      seconds('How long a call waited until it got its lock or gave up.'),
    ),
    holdDuration: meter.createHistogram(
      'nestjs_distributed.lock.hold.duration',
      seconds('How long a call held its lock.'),
    ),
    waiting: meter.createUpDownCounter(
      'nestjs_distributed.lock.waiting',
      count('{call}', 'Calls that wait for a lock.'),
    ),
    held: meter.createUpDownCounter(
      'nestjs_distributed.lock.held',
      count('{call}', 'Calls that got their lock and have not let go of it.'),
    ),
    calls: meter.createCounter('nestjs_distributed.lock.calls', count('{call}', 'Calls that have ended, by outcome.')),
    losses: meter.createCounter(
      'nestjs_distributed.lock.losses',
      count('{key}', 'Keys that were lost while held, counted at once, even if their call never ends.'),
    ),
    outages: meter.createCounter(
      'nestjs_distributed.outages',
      count('{outage}', 'Times that a server stopped serving lock requests or renewals.'),
    ),
    jobDelay: meter.createHistogram(
      'nestjs_distributed.job.delay',
      seconds('How long after its tick a run of a scheduled job began.', JOB_BUCKETS),
    ),
    jobOverdue: meter.createObservableGauge('nestjs_distributed.job.overdue', {
      description: 'For how long a scheduled job has had a tick that is due and not done.',
      unit: 's',
    }),
  };
}

const MAX_PREFIXES = 50;
/** A word before the first colon. With a digit, a dot or an @ it might be an id or an address. */
const PREFIX = /^[a-z][a-z_-]{0,31}(?=:)/i;

/** Names calls for spans and metrics. However many keys there are, the names are few, and none is made of a whole key. */
export class LockNames {
  readonly #byPrefix = new Map<string, string>();

  of({ label, keys }: Pick<TracedCall, 'label' | 'keys'>): string {
    if (label !== undefined) return label;
    const prefix = PREFIX.exec(keys[0]!)?.[0];
    if (prefix === undefined) return '*';
    if (this.#byPrefix.size < MAX_PREFIXES && !this.#byPrefix.has(prefix)) this.#byPrefix.set(prefix, `${prefix}:*`);
    return this.#byPrefix.get(prefix) ?? '*';
  }
}
