import { randomBytes, randomInt } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { BackendUnavailableError } from '../../errors.js';
import type { Backend } from '../strategy.js';
import { graceAfter, pauseAfter, type Judge, type Quorum } from './quorum.js';

const MAX_ROUNDS = 40;
const HISTORY = 32;
/** How long the other nodes get when the first majority includes one that may have forgotten the slot. */
const RECOLLECTION = 500;

/** A slot's record, the number of changes that led to it, and the ids of the latest of them, newest first. */
interface State {
  readonly version: number;
  readonly changes: readonly string[];
  readonly record?: string;
}

/** A node's memory of a slot isn't `intact` if it lost data and has been given no record since. */
type Reply = [promised: number, accepted: number, state: string, intact: 0 | 1, now: number];

interface Reading {
  readonly state: State;
  /** Whether a majority has it, so that no later reading can miss it. */
  readonly chosen: boolean;
  readonly now: number;
}

/**
 * Worker slots as registers over a majority, by CASPaxos: a ballot is promised by a majority, which tells the latest
 * state, and the changed state is then accepted by a majority that has promised nothing higher.
 */
export class Slots {
  #ballot = 0;

  constructor(
    private readonly quorum: Quorum,
    private readonly key: string,
  ) {}

  async update(slot: number, change: Parameters<Backend['updateSlot']>[1]): Promise<void> {
    /** A change that some nodes may have accepted. A rival may yet adopt it, so `change` can't simply be called again. */
    let doubtful: State | undefined;
    for (let round = 0; round < MAX_ROUNDS; round++) {
      if (round > 0) await sleep(pauseAfter(round));
      // Following the clock spares most first rounds a refusal.
      const ballot = (this.#ballot = Math.max(this.#ballot + 1, Date.now() * 1000) + randomInt(1000));
      const reading = await this.#prepare(slot, ballot);
      if (!reading) continue;
      const { state, chosen, now } = reading;
      const accept = (next: State): Promise<boolean> =>
        this.quorum.agrees(this.key, () => ['accept', `${slot}`, `${ballot}`, JSON.stringify(next)], graceAfter(round));

      if (doubtful) {
        // Once a higher ballot is accepted, the change is either part of that state or can never be.
        if (!(await accept(state))) continue;
        if (state.changes.includes(doubtful.changes[0]!)) return;
        if (state.version - doubtful.version >= HISTORY) break;
        doubtful = undefined;
        continue;
      }
      const record = change(state.record, now);
      if (record !== undefined) {
        const changes = [randomBytes(6).toString('base64url'), ...state.changes].slice(0, HISTORY);
        doubtful = { version: state.version + 1, changes, record };
      }
      if ((chosen && !doubtful) || (await accept(doubtful ?? state))) return;
    }
    throw new BackendUnavailableError(`Too many processes are changing worker slot ${slot} at once.`);
  }

  /** Resolves to `null` if a rival has a higher ballot. */
  async #prepare(slot: number, ballot: number): Promise<Reading | null> {
    const judge: Judge<Reply, Reply[] | null> = (replies, last) => {
      const highest = Math.max(...replies.map(([promised]) => promised));
      this.#ballot = Math.max(this.#ballot, highest);
      if (highest >= ballot) return null;
      // A node that lost data may have been the only link to the last write's majority, so the others are heard too.
      // If they stay silent, what it forgot is older than its quarantine, and a range reserved so long ago has passed.
      const intact = replies.filter((reply) => reply[3] === 1).length;
      return intact >= this.quorum.majority || last ? [...replies] : undefined;
    };
    const step = ['prepare', `${slot}`, `${ballot}`];
    const replies = await this.quorum.decide(this.key, () => step, judge, RECOLLECTION);
    return replies && this.#read(replies);
  }

  #read(replies: Reply[]): Reading {
    const [, latest, state] = replies.reduce((best, reply) => (reply[1] > best[1] ? reply : best));
    return {
      state: state ? (JSON.parse(state) as State) : { version: 0, changes: [] },
      chosen: replies.filter(([, accepted]) => accepted === latest).length >= this.quorum.majority,
      // The median, so that one wrong clock neither ends a lease early nor pushes a mark ahead.
      now: replies.map((reply) => reply[4]).toSorted((a, b) => a - b)[(replies.length - 1) >> 1]!,
    };
  }
}
