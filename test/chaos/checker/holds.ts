import type { Entry, Event } from '../history.js';

type Reading = Extract<Event, { type: 'read' }>;

/** A call whose handler began. */
export interface Hold extends Entry {
  readonly name: string;
  readonly by: string;
  readonly at: number;
  readonly readings: Reading[];
  /** If it asked for one of its own. */
  readonly ttl?: number;
  outcome?: string;
  /** Its keys stay taken until here, whatever becomes of it, unless they are revoked. */
  keptUntil: number;
  /**
   * It is proved to have believed in its lock from `at` until here: a belief begins before the handler, and doesn't
   * return once it has ended. `-Infinity` if there is no proof, as when it was paused on its way in.
   */
  believedUntil: number;
}

/** The time in which a fault was at work. One that never healed has no end. */
export interface Spell {
  readonly from: number;
  readonly to: number;
}

/** A server counts in whole milliseconds, on a clock that may run a little faster than ours. */
export const atLeast = (ms: number) => ms * 0.98 - 3;

/** In the order in which they began. */
export function holdsOf(history: Event[]) {
  const holds = new Map<string, Hold>();
  const ttls = new Map<string, number>();
  for (const event of history) {
    if (!('call' in event)) continue;
    const name = `${event.by}#${event.call}`;
    if (event.type === 'ask' && event.ttl) ttls.set(name, event.ttl);
    if (event.type === 'enter') {
      // A key is kept from its grant, which came after the question.
      const keptUntil = event.keep ? event.asked + atLeast(event.keep) : -Infinity;
      holds.set(name, { ...event, name, ttl: ttls.get(name), readings: [], believedUntil: -Infinity, keptUntil });
    }
    const hold = holds.get(name);
    if (hold && event.type === 'kept') hold.keptUntil = event.until;
    else if (hold && event.type === 'read') {
      hold.readings.push(event);
      if (event.held ?? !event.aborted) hold.believedUntil = Math.max(hold.believedUntil, event.at);
    } else if (hold && event.type === 'settle') {
      hold.outcome = event.outcome;
      // A success says that the whole handler was protected.
      if (event.outcome === 'ok') hold.believedUntil = Math.max(hold.believedUntil, event.left ?? -Infinity);
    }
  }
  return [...holds.values()];
}

export function byKey(holds: Hold[]) {
  const keys = new Map<string, Hold[]>();
  for (const hold of holds) {
    for (const key of Object.keys(hold.tokens)) (keys.get(key) ?? keys.set(key, []).get(key)!).push(hold);
  }
  return keys;
}
