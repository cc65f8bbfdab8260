import type { Random } from '../chaos/random.js';
import type { SimulatedProcess } from './process.js';
import type { World } from './world.js';

export type Mishap =
  | 'refuse connections'
  | 'lose requests'
  | 'lose replies'
  | 'lose wake-ups'
  | 'delay wake-ups'
  | 'hold requests back'
  | 'hold replies back'
  /** The client is told of a failure, and the request arrives after all, behind later ones. */
  | 'deliver requests after their failure'
  | 'add latency';

/** What befalls a `share` of the messages until some time. */
export interface Trouble {
  readonly mishap: Mishap;
  readonly share: number;
  readonly until: number;
}

/** The way between one machine and the server. Without trouble, requests keep their order, and so do replies. */
export class Network {
  /** Its own, and the server's. */
  readonly troubles = new Set<Trouble>();
  #lastRequest = 0;
  #lastReply = 0;

  constructor(
    private readonly world: World,
    private readonly random: Random,
    /** The longest journey one way, in milliseconds. */
    private readonly latency: number,
  ) {}

  /** Has the server run `operation`. The process hears one of the two outcomes, or neither for as long as a trouble lasts. */
  send<T>(from: SimulatedProcess, operation: () => T, answered: (answer: T) => void, failed: () => void) {
    const { world } = this;
    const sentAt = Math.floor(from.moment());
    const fail = (earliest: number, latest: number) =>
      void world.at(this.random.integer(earliest, latest), () => from.receive(failed));
    const serve = () => {
      const answer = operation();
      const lost = this.#befalls('lose replies', world.now);
      if (lost) return fail(world.now, lost.until);
      const leaves = this.#befalls('hold replies back', world.now)?.until ?? world.now;
      this.#lastReply = Math.max(this.#lastReply, this.#arrival(leaves));
      world.at(this.#lastReply, () => from.receive(() => answered(answer)));
    };

    if (this.#befalls('refuse connections', sentAt)) return fail(sentAt + 1, sentAt + 1);
    const late = this.#befalls('deliver requests after their failure', sentAt);
    if (late) world.at(this.random.integer(sentAt + 1, late.until), operation);
    const lost = late ?? this.#befalls('lose requests', sentAt);
    if (lost) return fail(sentAt + 1, lost.until);
    const leaves = this.#befalls('hold requests back', sentAt)?.until ?? sentAt;
    world.at((this.#lastRequest = Math.max(this.#lastRequest, this.#arrival(leaves))), serve);
  }

  /** A wake-up travels apart from the replies, so it may overtake them. */
  wake(to: SimulatedProcess, task: () => void) {
    const { now } = this.world;
    if (this.#befalls('lose wake-ups', now) || this.#befalls('lose replies', now)) return;
    if (this.#befalls('refuse connections', now)) return;
    const delay = this.#befalls('delay wake-ups', now) ? this.random.integer(0, 200) : 0;
    this.world.at(this.#arrival(this.#befalls('hold replies back', now)?.until ?? now + delay), () => to.receive(task));
  }

  #arrival(leaves: number) {
    return leaves + this.random.integer(1, this.latency) + (this.#befalls('add latency', leaves) ? 20 : 0);
  }

  #befalls(mishap: Mishap, time: number) {
    for (const trouble of this.troubles)
      if (trouble.mishap === mishap && time < trouble.until && this.random.chance(trouble.share)) return trouble;
    return undefined;
  }
}
