import { LockLostError } from '../../errors.js';
import type { Alarm } from '../../server/alarms.js';
import { within } from '../call-chain.js';
import { quote } from '../keys.js';
import type { CallLock } from '../lock.js';
import type { LockSettings } from '../lock.options.js';

/**
 * Keeps a lock while its caller pulls values from the result. Nothing says that a caller has walked away, so one that
 * asks for nothing for a whole ttl loses the lock, as a dead process would.
 */
export class Consumption implements Alarm {
  dueAt = 0;
  heapIndex = -1;
  #ended = false;
  #isAsking: () => boolean = () => false;
  #onFailure: (error: LockLostError) => unknown = () => {};
  #failure: LockLostError | undefined;

  constructor(
    private readonly lock: CallLock,
    private readonly settings: LockSettings,
  ) {}

  /** `stop` ends the source early. The lock, unless it has been lost, is kept until that has settled. */
  begin(isAsking: () => boolean, stop: (error: LockLostError) => unknown): void {
    this.#isAsking = isAsking;
    this.#onFailure = stop;
    this.lock.signal.addEventListener('abort', () => this.failure);
    this.asked();
  }

  /** Why the result may do no more work, if it may not. */
  get failure(): LockLostError | undefined {
    const loss = this.#ended ? undefined : this.lock.loss;
    if (loss !== undefined) this.#fail(loss);
    return this.#failure;
  }

  asked(): void {
    if (!this.#ended) this.settings.strategy.alarms.set(this, performance.now() + this.settings.ttl);
  }

  /** Runs a step of the source as part of the handler, so that it sees `locks.current()` and re-enters the lock. */
  run<T>(step: () => T): T {
    return within(this.lock, step);
  }

  end(): Promise<unknown> | undefined {
    this.#ended = true;
    this.settings.strategy.alarms.clear(this);
    return this.lock.finish();
  }

  ring(): void {
    if (this.#isAsking()) return this.asked();
    this.#fail(
      `The lock ${quote(this.lock.keys[0])} was released, since nothing was read from its handler's result for one ttl ` +
        `(${this.settings.ttl} ms). Read it sooner, or raise ttl.`,
    );
  }

  #fail(why: string): void {
    if (this.#failure) return;
    const failure = (this.#failure = new LockLostError(why, this.lock.call));
    const stop = async (): Promise<unknown> => this.run(() => this.#onFailure(failure));
    const end = (): unknown => this.end();
    // The consumer is told of the failure, which matters more than an error of the source's clean-up.
    stop().then(end, end);
  }
}
