import { moment } from '../support/time.js';

const INTERVAL = 25;
/** A process is starved if it is kept waiting for this much of a second, in milliseconds. */
export const STARVED = 200;

/**
 * Notices when this process is kept from running, so that the checker doesn't blame the package for it. In a worker, time spent
 * computing doesn't count: that is the package's own doing. In the runner it does, since it holds up every proxy.
 */
export class StallWatch {
  readonly #timer = setInterval(() => this.#look(), INTERVAL).unref();
  #delays: { from: number; lost: number }[] = [];
  #lookedAt = moment();
  #cpu = process.cpuUsage();

  constructor(
    private readonly watched: 'worker' | 'runner',
    private readonly report: (stall: { from: number; atOnce: number }, now: number) => void,
  ) {}

  /** Runs `pause`, which is meant to stop the process, and reports nothing for it. */
  overlook(pause: () => void) {
    this.#look();
    pause();
    this.#lookedAt = moment();
  }

  stop() {
    this.#look();
    clearInterval(this.#timer);
  }

  #look() {
    const [from, now, { user, system }] = [this.#lookedAt, moment(), process.cpuUsage(this.#cpu)];
    this.#lookedAt = now;
    this.#cpu = process.cpuUsage();
    const lost = now - from - Math.max(INTERVAL, this.watched === 'worker' ? (user + system) / 1000 : 0);
    if (lost < 10) return;
    this.#delays = [...this.#delays.filter((delay) => delay.from > now - 1000), { from, lost }];
    if (this.#delays.reduce((sum, delay) => sum + delay.lost, 0) >= STARVED)
      this.report({ from: this.#delays[0]!.from, atOnce: lost }, now);
  }
}
