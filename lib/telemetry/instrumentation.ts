import type { Channel, ChannelListener } from 'node:diagnostics_channel';
import {
  metrics,
  trace,
  type Attributes,
  type MeterProvider,
  type ObservableResult,
  type Tracer,
  type TracerProvider,
} from '@opentelemetry/api';
import {
  callChannel,
  onceChannel,
  outageChannel,
  type TracedCall,
  type TracedOnce,
} from '../core/lock/call-tracing.js';
import { channels } from '../core/lock/lock.events.js';
import { overdueChannel, runChannel, type JobDelay } from '../core/ticks/job.js';
import { VERSION } from '../core/version.js';
import { CallRecorder, guarded, traceOnce } from './call-recorder.js';
import { ATTRIBUTES, createInstruments, LockNames, type Instruments } from './instruments.js';

/** The strategy that an event is about, and the job if it is about one. */
type Subject = { strategy: string; name?: string };

const attributesOf = ({ name, strategy }: Subject): Attributes => ({
  ...(name !== undefined && { [ATTRIBUTES.name]: name }),
  [ATTRIBUTES.strategy]: strategy,
});

function listener<Message>(channel: Channel, record: (message: Message) => void): [Channel, ChannelListener] {
  return [channel, (message) => guarded(() => record(message as Message))];
}

/**
 * Spans and metrics for every lock call of this process. Put it into an OpenTelemetry SDK's `instrumentations`, or call
 * `enable()` to use the global providers. It patches no module, so it can start at any time.
 */
export class DistributedInstrumentation {
  readonly instrumentationName: string = 'nestjs-distributed';
  readonly instrumentationVersion: string = VERSION;
  readonly #names = new LockNames();
  #enabled = false;
  #tracerProvider: TracerProvider | undefined;
  #meterProvider: MeterProvider | undefined;
  #made: { provider: MeterProvider; instruments: Instruments } | undefined;

  readonly #listeners = new Map([
    listener(callChannel, (call: TracedCall) => {
      call.tracer ??= new CallRecorder(call, this.#names.of(call), this.#tracer(), this.#instruments());
    }),
    listener(onceChannel, (call: TracedOnce) => traceOnce(call, this.#names.of(call), this.#tracer())),
    listener(outageChannel, (event: Subject) => this.#instruments().outages.add(1, attributesOf(event))),
    listener(channels.lost, (event: Subject) => this.#instruments().losses.add(1, attributesOf(event))),
    listener(runChannel, (delay: JobDelay) =>
      this.#instruments().jobDelay.record(delay.ms / 1000, attributesOf(delay)),
    ),
  ]);

  /** Records the calls that begin from now on. Safe to repeat. */
  enable(): void {
    if (!this.#enabled) for (const [channel, listen] of this.#listeners) channel.subscribe(listen);
    this.#enabled = true;
    // The gauge has to exist even if no job ever gets to run.
    guarded(() => this.#instruments());
  }

  /** Records no new calls. Those under way are followed to their end. */
  disable(): void {
    for (const [channel, listen] of this.#listeners) channel.unsubscribe(listen);
    this.#enabled = false;
  }

  setTracerProvider(provider: TracerProvider): void {
    this.#tracerProvider = provider;
  }

  setMeterProvider(provider: MeterProvider): void {
    this.#meterProvider = provider;
    guarded(() => this.#instruments());
  }

  getConfig(): { enabled?: boolean } {
    return { enabled: this.#enabled };
  }

  setConfig({ enabled = true }: { enabled?: boolean }): void {
    if (enabled) this.enable();
    else this.disable();
  }

  #tracer(): Tracer {
    const provider = this.#tracerProvider ?? trace.getTracerProvider();
    return provider.getTracer(this.instrumentationName, this.instrumentationVersion);
  }

  readonly #observeJobs = (gauge: ObservableResult): void => {
    if (this.#enabled)
      overdueChannel.publish((delay: JobDelay) => guarded(() => gauge.observe(delay.ms / 1000, attributesOf(delay))));
  };

  /** Looked up at each use: a meter that was taken before the SDK started would stay silent for good. */
  #instruments(): Instruments {
    const provider = this.#meterProvider ?? metrics.getMeterProvider();
    if (this.#made?.provider !== provider) {
      const meter = provider.getMeter(this.instrumentationName, this.instrumentationVersion);
      this.#made?.instruments.jobOverdue.removeCallback(this.#observeJobs);
      this.#made = { provider, instruments: createInstruments(meter) };
      this.#made.instruments.jobOverdue.addCallback(this.#observeJobs);
    }
    return this.#made.instruments;
  }
}
