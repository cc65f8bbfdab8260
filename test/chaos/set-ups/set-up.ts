import type { StrategySpec } from '../../support/strategy-spec.js';
import type { Fault } from '../fault.js';
import type { Books } from '../history.js';
import type { Lane } from '../lanes.js';

/** A way to deploy the package. */
export interface SetUp {
  readonly title: string;
  readonly lanes: Lane[];
  /** The longest that a holder goes on believing without a word from the servers, in milliseconds. */
  readonly lease: number;
  /** The strategy's `grace`, in milliseconds, if a fault can begin one. */
  readonly grace?: number;
  /** It gets only the faults that have `withinGrace`. Its workers hold locks for long, and start new instances meanwhile. */
  readonly onlyLosses?: boolean;
  /** Its clients have a single connection each, on which they send heartbeats: none listens, and none is ever idle. */
  readonly hasSessions?: boolean;
  /** How many further instances each worker's process runs. They try one common key, and take free keys beside it. */
  readonly companions?: number;
  /** It needs what the release lacks, so it has no mixed fleet. */
  readonly withoutRelease?: boolean;
  start(): Promise<Servers>;
}

/** The running servers of a set-up. */
export interface Servers {
  /** Each port that a worker may dial. */
  readonly ports: number[];
  /**
   * How a worker reaches them, given the port that it must dial for each. `second` serves the lane of that name,
   * and `database` is the wallet's URL.
   */
  strategies(via: (port: number) => number): { strategy: StrategySpec; second?: StrategySpec; database?: string };
  readonly faults: Fault[];
  /** Faults under which they stay in reach. An answer that is slow then excuses nothing, since the package may be its cause. */
  readonly everyday?: Fault[];
  /** All that they store, other than what is meant to stay: token counters, epochs, worker slots, node markers and the records of jobs. */
  leftovers(): Promise<string[]>;
  /** What the wallet's database has. */
  books?(): Promise<Books>;
}
