import { sleep } from '../support/time.js';
import type { Excuse, Waiver } from './history.js';
import type { Random } from './random.js';

export const FAMILIES = ['process', 'clock', 'network', 'server', 'failover', 'load', 'operator'] as const;

/** Something that goes wrong with a `Target`. */
export interface Fault<Target = unknown> {
  readonly name: string;
  readonly family: (typeof FAMILIES)[number];
  readonly waives?: Waiver[];
  /** The server loses data, and only one master serves. It waives nothing for a holder that arrives within the grace. */
  readonly withinGrace?: boolean;
  /** All of them, unless it says otherwise. */
  readonly excuses?: Excuse[];
  /** If it has any, only the calls in these lanes are excused. */
  readonly lanes?: string[];
  /** Brings it about, lets it last for about `ms`, and resolves once its cause is gone. */
  inject(ms: number, random: Random, target: Target): Promise<unknown>;
}

export async function freeze(programs: { freeze(): void; thaw(): void }[], ms: number) {
  for (const program of programs) program.freeze();
  await sleep(ms);
  for (const program of programs) program.thaw();
}
