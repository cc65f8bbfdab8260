import { holderOf } from '../redis/names.js';
import type { LockState } from '../strategy.js';
import type { Judge, Quorum } from './quorum.js';

const GRACE = 100;

/** A holder is whoever has the key on a majority, or may have, counting the nodes that don't answer. */
export function inspect(quorum: Quorum, lock: string): Promise<LockState> {
  const judge: Judge<[waiting: number, value?: string], LockState> = (answers, last, unheard) => {
    const values = answers.flatMap(([, value]) => value ?? []);
    const [copies = []] = values
      .map((value) => values.filter((other) => ownerOf(other) === ownerOf(value)))
      .toSorted((a, b) => b.length - a.length);
    const possible = copies.length + unheard >= quorum.majority;
    if (possible && copies.length < quorum.majority && !last) return undefined;
    // A node may still have the token that was first proposed, which is lower.
    const value = copies.toSorted().at(-1) ?? '';
    return {
      holders: possible ? [holderOf(/^nd1 (.*)/s.exec(value)?.[1] ?? '')] : [],
      waiting: Math.max(...answers.map(([waiting]) => waiting)),
    };
  };
  return quorum.decide(lock, () => ['inspect'], judge, GRACE);
}

function ownerOf(value: string): string {
  return value.replace(/^nd1 \d+ /, '');
}
