import type { Beginning, Event, Excuse, Question } from '../history.js';
import { Excuses } from './excuses.js';

/** How long a release may be on its way after its call has settled, in milliseconds. */
const RELEASE_IN_FLIGHT = 400;

/** A call, from its question to its outcome. */
export interface Call {
  readonly name: string;
  readonly by: string;
  readonly question: Question;
  readonly lane: string;
  readonly keys: string[];
  readonly asked: number;
  entered?: number;
  /** The fencing token of its first key. */
  token?: number;
  left?: number;
  /** Without an outcome, the last that was heard of its application. */
  ended: number;
  outcome?: string;
  result?: string;
  /** Whether it died, or may have been slow through no fault of the package. */
  hindered: boolean;
  /** After this, nothing of it can be on a server or on its way there. */
  goneAt: number;
}

/** All the calls of a history. */
export class Calls {
  readonly all: Call[] = [];
  readonly excuses: Excuses;
  readonly #byName = new Map<string, Call>();
  readonly #byKey = new Map<string, Call[]>();
  readonly #lastHeard = new Map<string, number>();
  readonly #operations = { revoke: [] as Call[], forget: [] as Call[] };

  constructor(history: Event[], beginning: Beginning) {
    const { lease } = beginning;
    this.excuses = new Excuses(history, beginning);
    for (const event of history) {
      this.#lastHeard.set(event.by, event.at);
      if (event.type === 'ask') this.#add(event);
      if (event.type !== 'enter' && event.type !== 'settle') continue;
      const call = this.#byName.get(`${event.by}#${event.call}`);
      if (!call) continue;
      if (event.type === 'enter') Object.assign(call, { entered: event.at, token: event.tokens[call.keys[0]!] });
      else Object.assign(call, { ended: event.at, outcome: event.outcome, left: event.left, result: event.result });
    }

    for (const call of this.all) {
      const { ttl = 0, keep = 0 } = call.question;
      if (call.outcome === undefined) call.ended = this.lastHeardOf(call.by);
      const releasedAt = call.ended + RELEASE_IN_FLIGHT;
      const spell = this.excuses.last(call, 'delays', call.asked, releasedAt);
      call.hindered = call.outcome === undefined || spell !== undefined;
      // A dead waiter keeps its place for a lease, and at the end of that may be handed the key for another.
      const remains = call.outcome === undefined || this.excuses.last(call, 'remains', call.asked, releasedAt);
      const lingers = remains ? 2 * Math.max(ttl, lease) : 0;
      call.goneAt = Math.max(call.ended, spell?.to ?? 0) + lingers + keep + RELEASE_IN_FLIGHT;
    }
  }

  named(name: string) {
    return this.#byName.get(name);
  }

  lastHeardOf(application: string) {
    return this.#lastHeard.get(application)!;
  }

  /** The other calls that may have had, or waited for, one of this call's keys while it lasted. */
  rivalsOf(call: Call) {
    return call.keys.flatMap((key) =>
      this.#byKey
        .get(key)!
        .filter((other) => other.asked <= call.ended && other.goneAt >= call.asked && other !== call),
    );
  }

  /** The calls of `revoke` or `forget` that may have reached one of `keys` between `from` and `to`. */
  operationsOn(lane: 'revoke' | 'forget', keys: string[], from: number, to: number) {
    return this.#operations[lane].filter(
      (each) => each.asked <= to && each.goneAt >= from && keys.includes(each.keys[0]!),
    );
  }

  isExcused(call: Call, excuse: Excuse) {
    return this.excuses.last(call, excuse, call.asked, call.ended) !== undefined;
  }

  #add(question: Question & Event) {
    const { by, at, lane, keys } = question;
    const name = `${by}#${question.call}`;
    const call: Call = { name, by, question, lane, keys, asked: at, ended: at, hindered: false, goneAt: at };
    this.all.push(call);
    this.#byName.set(name, call);
    if (lane === 'revoke' || lane === 'forget') return void this.#operations[lane].push(call);
    for (const key of keys) (this.#byKey.get(key) ?? this.#byKey.set(key, []).get(key)!).push(call);
  }
}
