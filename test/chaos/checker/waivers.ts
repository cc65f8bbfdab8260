import { workerOf, type Beginning, type Event, type Waiver } from '../history.js';
import type { Hold, Spell } from './holds.js';

/** A fault that weakens a promise. See `Fault` for `withinGrace`. */
export interface Weakening extends Spell {
  readonly withinGrace?: boolean;
}

/** The faults of a history that weaken a promise, and for whom. */
export class Waivers {
  readonly lease: number;
  readonly #grace: number;
  readonly #spells: Record<Waiver, Weakening[]> = { exclusion: [], confirmed: [], tokens: [], ids: [] };
  /** When a worker, or with `servers` each of them, was paused, starved or cut off. By their beginnings. */
  readonly #absences: (Spell & { target: string })[] = [];

  constructor(history: Event[], { lease, recovery, grace = 0 }: Beginning) {
    this.lease = lease;
    this.#grace = grace;
    const ends = new Map(history.flatMap((event) => (event.type === 'heal' ? [[event.fault, event.at]] : [])));
    for (const event of history) {
      if (event.type === 'stall') {
        const target = event.by === 'runner' ? 'servers' : workerOf(event.by);
        this.#absences.push({ from: event.at - event.atOnce, to: event.at, target });
      }
      if (event.type !== 'fault') continue;
      const { at: from, target, excuses, withinGrace } = event;
      const to = ends.get(event.fault) ?? Infinity;
      for (const waiver of event.waives) this.#spells[waiver].push({ from, to, withinGrace });
      // Neither another loss of data nor an overload keeps a process from putting its locks back.
      if (withinGrace || !excuses.includes('delays')) continue;
      if (!excuses.includes('refusals')) this.#absences.push({ from, to, target });
      else if (excuses.includes('losses')) this.#absences.push({ from, to: to + recovery, target });
    }
    this.#absences.sort((a, b) => a.from - b.from);
  }

  of(waiver: Waiver): readonly Weakening[] {
    return this.#spells[waiver];
  }

  /** Whether a server may have lost what it stored at some time between these two. */
  mayHaveLostData(since: number, until: number) {
    return this.of('exclusion').some(({ from, to }) => from <= until && to >= since);
  }

  /**
   * Whether an application is sure of the grace after that fault. It is, unless something else kept it away for half of a
   * grace. The package's own word doesn't count, so one that is slow to notice a loss has no excuse.
   */
  arrivesInTime(application: string, { from, to, withinGrace }: Weakening) {
    if (!withinGrace) return false;
    const worker = workerOf(application);
    let [away, countedTo] = [0, from];
    for (const absence of this.#absences) {
      if (absence.to <= countedTo || (absence.target !== 'servers' && absence.target !== worker)) continue;
      const end = Math.min(absence.to, to + this.#grace);
      if (absence.from > to + this.#grace) break;
      away += end - Math.max(absence.from, countedTo);
      countedTo = end;
    }
    return away < this.#grace / 2;
  }

  /** Whether an application may have missed the grace of a loss between these two times. */
  mayHaveMissedGrace(application: string, since: number, until: number) {
    return this.of('exclusion').some(
      (fault) =>
        fault.withinGrace && fault.from <= until && fault.to >= since && !this.arrivesInTime(application, fault),
    );
  }

  /** The faults in which a server may have lost this grant, while its holder may be unaware: for its ttl, and no longer. */
  lossesOf(hold: Hold, at: number) {
    return this.of(hold.confirmed ? 'confirmed' : 'exclusion').filter(
      ({ from, to }) => hold.asked <= to && at >= from && at < to + Math.max(this.lease, hold.ttl ?? 0),
    );
  }

  /** Whether a server may have lost this grant for good. Nobody puts back a key that is only kept taken. */
  mayBeForgotten(hold: Hold, at: number) {
    return this.lossesOf(hold, at).some((fault) => hold.believedUntil < at || !this.arrivesInTime(hold.by, fault));
  }
}
