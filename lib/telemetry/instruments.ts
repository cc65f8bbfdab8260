import { ValueType, type Meter } from '@opentelemetry/api';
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

export type Instruments = ReturnType<typeof createInstruments>;

/** In seconds. The SDK's own buckets are made for milliseconds, and would put nearly every call into the first. */
const BUCKETS = [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300];

/** A tick that was missed can be hours late. */
const JOB_BUCKETS = [...BUCKETS, 900, 3600, 21_600, 86_400];

export function createInstruments(meter: Meter) {
  const histogram = (name: string, description: string, buckets = BUCKETS) =>
    meter.createHistogram(name, { description, unit: 's', advice: { explicitBucketBoundaries: buckets } });
  const counter = (name: string, unit: string, description: string) =>
    meter.createCounter(name, { description, unit, valueType: ValueType.INT });
  const callsNow = (name: string, description: string) =>
    meter.createUpDownCounter(name, { description, unit: '{call}', valueType: ValueType.INT });
  return {
    waitDuration: histogram(
      'nestjs_distributed.lock.wait.duration',
      'How long a call waited until it got its lock or gave up.',
    ),
    holdDuration: histogram('nestjs_distributed.lock.hold.duration', 'How long a call held its lock.'),
    waiting: callsNow('nestjs_distributed.lock.waiting', 'Calls that wait for a lock.'),
    held: callsNow('nestjs_distributed.lock.held', 'Calls that got their lock and have not let go of it.'),
    calls: counter('nestjs_distributed.lock.calls', '{call}', 'Calls that have ended, by outcome.'),
    losses: counter(
      'nestjs_distributed.lock.losses',
      '{key}',
      'Keys that were lost while held, counted at once, even if their call never ends.',
    ),
    outages: counter(
      'nestjs_distributed.outages',
      '{outage}',
      'Times that a server stopped serving lock requests or renewals.',
    ),
    jobDelay: histogram(
      'nestjs_distributed.job.delay',
      'How long after its tick a run of a scheduled job began.',
      JOB_BUCKETS,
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
