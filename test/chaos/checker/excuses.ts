import { EXCUSES, workerOf, type Beginning, type Event, type Excuse, type Question } from '../history.js';
import type { Spell } from './holds.js';

/** How long a worker may take to catch up after a pause, in milliseconds. */
const CATCHING_UP = 300;

/** A holder whose renewals are answered always has this share of its ttl ahead. */
const LEAST_LEFT = 0.6;

/** An application, and what it asked for. */
type Caller = { by: string; lane: string; question: Question };

interface Excusing extends Spell {
  readonly target: string;
  readonly excuses: readonly Excuse[];
  readonly lanes?: string[];
  /** A lock with at least this ttl must outlast it. */
  readonly sparesTtl?: number;
}

/** When each worker had which excuse: through a fault on it or on the servers, or because the machine was starved. */
export class Excuses {
  readonly #all: Excusing[] = [];
  readonly #lease: number;
  readonly #merged = new Map<string, Spell[]>();

  constructor(history: Event[], { lease, recovery, grace }: Beginning) {
    this.#lease = lease;
    const ttlFor = (ms: number) => (ms + recovery) / LEAST_LEFT;
    const ends = new Map(history.flatMap((event) => (event.type === 'heal' ? [[event.fault, event.at]] : [])));
    const backAtWork = history.filter(({ type }) => type === 'judged').map(({ at }) => at);
    for (const event of history) {
      if (event.type === 'stall') {
        const { from, at, by } = event;
        const target = by === 'runner' ? 'servers' : workerOf(by);
        const sparesTtl = grace ? ttlFor(at - from) : undefined;
        this.#all.push({ from, to: at + Math.min(at - from, recovery), target, excuses: EXCUSES, sparesTtl });
      } else if (event.type === 'fault') {
        const { at: from, target, excuses, lanes } = event;
        const healed = ends.get(event.fault) ?? Infinity;
        const to = excuses.includes('refusals')
          ? Math.max(healed + recovery, backAtWork.find((at) => at >= healed) ?? 0)
          : healed + CATCHING_UP;
        const sparesTtl = event.withinGrace ? ttlFor(healed - from) : undefined;
        this.#all.push({ from, to, target, excuses, lanes, sparesTtl });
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
    // No process puts a lease back.
    const ttl = caller.lane === 'lease' ? 0 : (caller.question.ttl ?? this.#lease);
    const name = `${worker} ${caller.lane} ${ttl} ${excuse}`;
    let spells = this.#merged.get(name);
    if (spells) return spells;
    this.#merged.set(name, (spells = []));
    for (const { from, to, target, excuses, lanes = [caller.lane], sparesTtl = Infinity } of this.#all) {
      if (excuse === 'losses' && ttl >= sparesTtl) continue;
      if (!excuses.includes(excuse) || !lanes.includes(caller.lane) || (target !== 'servers' && target !== worker))
        continue;
      const before = from <= (spells.at(-1)?.to ?? -Infinity) ? spells.pop()! : { from, to };
      spells.push({ from: before.from, to: Math.max(before.to, to) });
    }
    return spells;
  }
}
