import type { BackendUnavailableError } from '../../../core/errors.js';

/**
 * One atomic step on one key. It must be safe to repeat, since it is sent again if the connection drops before its
 * answer. Either `answered` or `failed` is called, once, unless it is withdrawn.
 */
export interface Step {
  readonly key: string;
  /** The token counter that goes with the key. Only steps with the same one travel together. */
  readonly counter: string;
  /** Further keys to declare, which a Cluster needs to know. */
  readonly helpers?: readonly string[] | undefined;
  /** Whether it costs the server little, like a renewal. */
  readonly light?: boolean;
  /** Whether it is large enough to have a script to itself. */
  readonly heavy?: boolean;
  /** What waits to be sent goes in this order: renewals, releases, the rest, repeats. An overtaken step may withdraw. */
  readonly priority?: 'renewal' | 'release' | 'repeat' | undefined;
  /** Whether its answer counts without the replicas' confirmation. */
  readonly unconfirmed?: boolean;
  /** Whether this reply changed nothing that matters, so that it counts even if too few replicas confirm. */
  readonly grantsNothing?: ((reply: unknown) => boolean) | undefined;
  /** Its name and arguments, asked for each time that it is sent. `undefined` withdraws it. */
  encode(): (string | number)[] | undefined;
  /** `sentAt` is a reading of `performance.now()` from before it was last written. */
  answered(reply: unknown, sentAt: number): void;
  /** `since` is when the server went out of reach. A refusal has none. */
  failed(error: BackendUnavailableError, since?: number): void;
}

interface Entry {
  readonly step: Step;
  next: Entry | undefined;
}

interface Lane {
  first: Entry | undefined;
  last: Entry | undefined;
}

const emptyLane = (): Lane => ({ first: undefined, last: undefined });

/** The steps that wait to be sent, by priority and then in order of arrival. */
export class StepQueue {
  size = 0;
  readonly #lanes = { renewal: emptyLane(), release: emptyLane(), rest: emptyLane(), repeat: emptyLane() };

  add(step: Step): void {
    const lane = this.#laneOf(step);
    const entry = { step, next: undefined };
    if (lane.last) lane.last.next = entry;
    else lane.first = entry;
    lane.last = entry;
    this.size++;
  }

  /** Returns steps that were taken to the front, in the order given. */
  putBack(steps: readonly Step[]): void {
    for (const step of steps.toReversed()) {
      const lane = this.#laneOf(step);
      lane.first = { step, next: lane.first };
      lane.last ??= lane.first;
    }
    this.size += steps.length;
  }

  take(): Step | undefined {
    const { renewal, release, rest, repeat } = this.#lanes;
    const lane = renewal.first ? renewal : release.first ? release : rest.first ? rest : repeat;
    const entry = lane.first;
    if (!entry) return undefined;
    lane.first = entry.next;
    if (!entry.next) lane.last = undefined;
    this.size--;
    return entry.step;
  }

  takeAll(): Step[] {
    return Array.from({ length: this.size }, () => this.take()!);
  }

  #laneOf({ priority }: Step): Lane {
    return this.#lanes[priority ?? 'rest'];
  }
}
