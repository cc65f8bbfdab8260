import type { BackendUnavailableError } from '../../../core/errors.js';
import { LinkedQueue } from '../../../core/linked-queue.js';

/**
 * The order in which steps that wait are sent. The core's scheduler limits new calls, but not renewals, and not the requests
 * that a strategy repeats by itself, of which there can be any number after a reconnect.
 */
const RANKS = { reclaim: 0, renewal: 1, release: 2, usual: 3, repeat: 4 };

/** A step's name and arguments, as the script gets them. */
export type StepArgs = (string | number)[];

/**
 * One atomic step on one key. It must be safe to repeat, since it is sent again if the connection drops before its
 * answer. Either `answered` or `failed` is called, once, unless it is withdrawn.
 */
export interface Step {
  readonly key: string;
  /** A helper key that it touches, beyond those that every step on its key declares. */
  readonly helper?: 'result' | 'waiters' | undefined;
  /** Whether it costs the server little, like a renewal. */
  readonly light?: boolean | undefined;
  /** Whether it is large enough to have a script to itself. */
  readonly heavy?: boolean;
  readonly priority?: keyof typeof RANKS | undefined;
  /** Whether its answer counts without the replicas' confirmation. */
  readonly unconfirmed?: boolean;
  /** Whether this reply changed nothing that matters, so that it counts even if too few replicas confirm. */
  readonly grantsNothing?: ((reply: unknown) => boolean) | undefined;
  /** It is called each time that the step is sent. `undefined` withdraws the step. */
  encode(): StepArgs | undefined;
  /** `sentAt` is a reading of `performance.now()` from before it was last written. If it was `repeated`, it may have run twice. */
  answered(reply: unknown, sentAt: number, repeated: boolean): void;
  /** `since` is when the server went out of reach. A refusal has none. */
  failed(error: BackendUnavailableError, since?: number): void;
}

/** The steps that wait to be sent to one server. */
export class StepQueue {
  /** Two for each priority: the steps that were put back, and the new ones. */
  readonly #queues = Object.keys(RANKS).flatMap(() => [new LinkedQueue<Step>(), new LinkedQueue<Step>()]);
  /** Numbers the steps as each is first put back, which is the order in which they were first sent. */
  readonly #places = new WeakMap<Step, number>();
  #nextPlace = 0;
  /** Whether a step has come back once more, and so may be behind later ones that there was no room to send with it. */
  #outOfOrder = false;

  get empty(): boolean {
    return this.#queues.every(({ size }) => size === 0);
  }

  add(step: Step): void {
    this.#queues[2 * RANKS[step.priority ?? 'usual'] + 1]!.join(step);
  }

  /** A step that has to be sent again keeps its place ahead of those that were made since. */
  putBack(step: Step): void {
    if (this.#places.has(step)) this.#outOfOrder = true;
    else this.#places.set(step, this.#nextPlace++);
    this.#queues[2 * RANKS[step.priority ?? 'usual']]!.join(step);
  }

  take(): Step | undefined {
    if (this.#outOfOrder) this.#restoreOrder();
    for (const queue of this.#queues) if (queue.size > 0) return queue.shift();
    return undefined;
  }

  takeAll(): Step[] {
    return this.#queues.flatMap(drain);
  }

  #restoreOrder(): void {
    this.#outOfOrder = false;
    const byPlace = (a: Step, b: Step): number => this.#places.get(a)! - this.#places.get(b)!;
    for (const rank of Object.values(RANKS)) {
      const putBack = this.#queues[2 * rank]!;
      for (const step of drain(putBack).toSorted(byPlace)) putBack.join(step);
    }
  }
}

function drain(queue: LinkedQueue<Step>): Step[] {
  return Array.from({ length: queue.size }, () => queue.shift()!);
}
