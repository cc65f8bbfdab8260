import { quote } from '../lock/keys.js';
import type { LockHolder, LockState, StrategyContext } from '../strategy.js';

/** In each period, up to so many keys are logged, each once. */
const PERIOD = 30_000;
const KEYS_PER_PERIOD = 5;

/** Logs who holds a key that calls are timing out on. Their errors go to their callers, who often answer 409 and log nothing. */
export class TimeoutLog {
  readonly #logged = new Set<string>();
  #periodEnd = -Infinity;

  constructor(
    private readonly inspect: (key: string) => Promise<LockState>,
    private readonly logger: StrategyContext['logger'],
  ) {}

  report(key: string): void {
    const now = performance.now();
    if (now >= this.#periodEnd) {
      this.#periodEnd = now + PERIOD;
      this.#logged.clear();
    }
    if (this.#logged.size >= KEYS_PER_PERIOD || this.#logged.has(key)) return;
    this.#logged.add(key);
    const log = ({ holders: [holder, ...others], waiting }: LockState): void => {
      const who = holder ? `It is held ${describe(holder)}` : 'Its holder has let go since';
      const more = others.length > 0 ? `, and by ${others.length} more` : '';
      this.logger.warn(`Calls are timing out on the lock ${quote(key)}. ${who}${more}. ${waiting} wait for it.`);
    };
    // A server that fails now is reported to the calls that meet the failure.
    this.inspect(key).then(log, () => {});
  }
}

function describe({ kind, host, pid, since, expiresAt }: LockHolder): string {
  const kept = kind === 'lease' || kind === 'holdAtLeast';
  const owner = kept
    ? `by a ${kind}`
    : host === undefined
      ? 'by another client'
      : `by process ${pid} on ${quote(host)}`;
  const end = expiresAt && ` until ${expiresAt.toISOString()}${kept ? '' : ', unless it is renewed'}`;
  return `${owner}${since ? ` from ${since.toISOString()}` : ''}${end ?? ''}`;
}
