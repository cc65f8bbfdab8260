import { EXCUSES, workerOf, type Event, type Excuse } from '../history.js';
import type { Spell } from './holds.js';

/** How long a worker may take to catch up after a pause, in milliseconds. */
const CATCHING_UP = 300;

/** An application, and the lane of its calls. */
type Caller = { by: string; lane: string };

/** When each worker had which excuse: through a fault on it or on the servers, or because the machine was starved. */
export class Excuses {
  readonly #all: (Spell & { target: string; excuses: readonly Excuse[]; lanes?: string[] })[] = [];
  readonly #merged = new Map<string, Spell[]>();

  constructor(history: Event[], recovery: number) {
    const ends = new Map(history.flatMap((event) => (event.type === 'heal' ? [[event.fault, event.at]] : [])));
    const backAtWork = history.filter(({ type }) => type === 'judged').map(({ at }) => at);
    for (const event of history) {
      if (event.type === 'stall') {
        const { from, at, by } = event;
        const target = by === 'runner' ? 'servers' : workerOf(by);
        this.#all.push({ from, to: at + Math.min(at - from, recovery), target, excuses: EXCUSES });
      } else if (event.type === 'fault') {
        const { at: from, target, excuses, lanes } = event;
        const healed = ends.get(event.fault) ?? Infinity;
        const to = excuses.includes('refusals')
          ? Math.max(healed + recovery, backAtWork.find((at) => at >= healed) ?? 0)
          : healed + CATCHING_UP;
        this.#all.push({ from, to, target, excuses, lanes });
      }
    }
    this.#all.sort((a, b) => a.from - b.from);
  }

  /** The last stretch between `from` and `to` in which that caller had that excuse. */
  last(caller: Caller, excuse: Excuse, from: number, to: number) {
    const spell = this.of(caller, excuse).findLast((each) => each.from <= to);
    return spell && spell.to >= from ? spell : undefined;
  }

  /** In order, and apart from each other. */
  of(caller: Caller, excuse: Excuse): readonly Spell[] {
    const worker = workerOf(caller.by);
    const name = `${worker} ${caller.lane} ${excuse}`;
    let spells = this.#merged.get(name);
    if (spells) return spells;
    this.#merged.set(name, (spells = []));
    for (const { from, to, target, excuses, lanes = [caller.lane] } of this.#all) {
      if (!excuses.includes(excuse) || !lanes.includes(caller.lane) || (target !== 'servers' && target !== worker))
        continue;
      const before = from <= (spells.at(-1)?.to ?? -Infinity) ? spells.pop()! : { from, to };
      spells.push({ from: before.from, to: Math.max(before.to, to) });
    }
    return spells;
  }
}
