import {
  context,
  diag,
  SpanStatusCode,
  trace,
  type Attributes,
  type Context,
  type Span,
  type Tracer,
} from '@opentelemetry/api';
import type { CallTracer, TracedCall, TracedOnce } from '../core/lock/call-tracing.js';
import { ATTRIBUTES, type Instruments } from './instruments.js';

type Settlement = Parameters<CallTracer['settled']>[0];

/** By the error's code, for a call that never got its lock. */
const REFUSALS = new Map<unknown, string>([
  ['LOCK_TIMEOUT', 'timeout'],
  ['BACKEND_UNAVAILABLE', 'unavailable'],
]);

/** A span processor or an exporter that throws must not cost a call its lock, or its release. */
export function guarded(record: () => void): void {
  try {
    record();
  } catch (error) {
    diag.error('nestjs-distributed could not record a lock call.', error);
  }
}

/** `type` is the error's name. */
function markFailed(span: Span, type: unknown): void {
  span.setAttribute(ATTRIBUTES.errorType, typeof type === 'string' ? type : '_OTHER');
  span.setStatus({ code: SpanStatusCode.ERROR });
}

/** Turns one call into a span, with a child for its wait, and into measurements. Messages hold keys, so none is recorded. */
export class CallRecorder implements CallTracer {
  readonly #attributes: Attributes;
  readonly #span: Span;
  readonly #waitSpan: Span;
  readonly #context: Context;
  #stage: 'waiting' | 'holding' | 'released' = 'waiting';
  #stageBegan = performance.now();
  #lost = false;
  #settlement: Settlement | undefined;

  constructor(
    call: TracedCall,
    name: string,
    tracer: Tracer,
    private readonly instruments: Instruments,
  ) {
    const attributes = (this.#attributes = {
      [ATTRIBUTES.name]: name,
      [ATTRIBUTES.kind]: call.kind,
      [ATTRIBUTES.strategy]: call.strategy,
      [ATTRIBUTES.system]: call.system,
    });
    this.#span = tracer.startSpan(`lock ${name}`, { attributes });
    this.#context = trace.setSpan(context.active(), this.#span);
    this.#waitSpan = tracer.startSpan(`wait ${name}`, { attributes }, this.#context);
    instruments.waiting.add(1, attributes);
  }

  granted(): void {
    this.#stage = 'holding';
    guarded(() => {
      this.instruments.held.add(1, this.#attributes);
      this.#endWait();
    });
  }

  within<T>(handler: () => T): T {
    return context.with(this.#context, handler);
  }

  released(lost: boolean): void {
    this.#stage = 'released';
    this.#lost = lost;
    guarded(() => {
      this.instruments.held.add(-1, this.#attributes);
      this.instruments.holdDuration.record(this.#endStage(), this.#attributes);
      if (this.#settlement) this.#end(this.#settlement);
    });
  }

  settled(settlement: Settlement): void {
    this.#settlement = settlement;
    if (this.#stage === 'waiting') guarded(() => this.#endWait());
    // After `acquire`, or a handler that returned a stream, the call goes on until its release.
    if (this.#stage !== 'holding') guarded(() => this.#end(settlement));
  }

  #endWait(): void {
    this.instruments.waiting.add(-1, this.#attributes);
    this.instruments.waitDuration.record(this.#endStage(), this.#attributes);
    this.#waitSpan.end();
  }

  /** In seconds. */
  #endStage(): number {
    const began = this.#stageBegan;
    this.#stageBegan = performance.now();
    return (this.#stageBegan - began) / 1000;
  }

  #end(settlement: Settlement): void {
    const outcome = this.#outcomeOf(settlement);
    this.instruments.calls.add(1, { ...this.#attributes, [ATTRIBUTES.outcome]: outcome });
    this.#span.setAttribute(ATTRIBUTES.outcome, outcome);
    if (this.#lost) markFailed(this.#span, 'LockLostError');
    else if (typeof settlement === 'object') markFailed(this.#span, (settlement.error as Error | undefined)?.name);
    this.#span.end();
  }

  #outcomeOf(settlement: Settlement): string {
    if (this.#lost) return 'lost';
    if (typeof settlement === 'string') return settlement;
    if (this.#stage === 'released') return 'error';
    return REFUSALS.get((settlement.error as { code?: unknown } | undefined)?.code) ?? 'cancelled';
  }
}

/** Puts a span around a call of `once`. One that waits for another's result takes no lock, and would otherwise leave a gap. */
export function traceOnce(call: TracedOnce, name: string, tracer: Tracer): void {
  const { run, strategy, system } = call;
  const attributes = { [ATTRIBUTES.name]: name, [ATTRIBUTES.strategy]: strategy, [ATTRIBUTES.system]: system };
  const span = tracer.startSpan(`once ${name}`, { attributes });
  call.run = async () => {
    try {
      const result = await context.with(trace.setSpan(context.active(), span), run);
      span.setAttribute(ATTRIBUTES.replayed, !call.ran());
      return result;
    } catch (error) {
      markFailed(span, (error as Error | undefined)?.name);
      throw error;
    } finally {
      guarded(() => span.end());
    }
  };
}
