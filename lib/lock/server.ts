import type { Backend, Strategy, StrategyContext } from '../strategies/strategy.js';
import type { Alarms } from './alarms.js';

/** A key's waiters that ask within this many milliseconds of each other share one ping. */
const PING_SHARED_FOR = 250;

/** One connected strategy, with what its locks share. */
export class Server {
  readonly #pings = new Map<string, Promise<void>>();
  #pingedAt = -Infinity;

  constructor(
    /** Its name in `strategies`, or `'default'`. */
    readonly name: string,
    readonly strategy: Strategy,
    readonly backend: Backend,
    readonly alarms: Alarms,
    readonly logger: StrategyContext['logger'],
  ) {}

  ping(key: string, now: number): Promise<void> {
    if (now - this.#pingedAt > PING_SHARED_FOR) {
      this.#pingedAt = now;
      this.#pings.clear();
    }
    if (!this.#pings.has(key)) this.#pings.set(key, this.backend.ping(key));
    return this.#pings.get(key)!;
  }
}
