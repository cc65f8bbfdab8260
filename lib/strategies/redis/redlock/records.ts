import { randomBytes, randomInt } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { BackendUnavailableError } from '../../../core/errors.js';
import type { RecordChange } from '../../../core/strategy.js';
import type { Question } from './node.js';
import { graceAfter, pauseAfter, type Judge, type Quorum } from './quorum.js';

const MAX_ROUNDS = 40;
/** How many changes a state remembers. */
const HISTORY = 32;
/** How long the other nodes get when the first majority includes one that may have forgotten the record. */
const OTHER_NODES_TIMEOUT = 500;

/** A record, and the changes that led to it. */
interface State {
  /** The ids of the latest changes, newest first. A writer may replace its own earlier id, but never shortens the list. */
  readonly changes: readonly string[];
  readonly record?: string;
}

/** A node's memory of a record isn't `intact` if it lost data and has been given no record since. */
type Reply = [promised: number, accepted: number, state: string, intact: 0 | 1, now: number];

type Register = [field: string, accepted: number, state: string];

interface Reading {
  readonly state: State;
  /** Whether a majority has it, so that no later reading can miss it. */
  readonly chosen: boolean;
  readonly now: number;
}

/**
 * Whether the `doubtful` change may be part of `state` although its id is missing. An id drops off only the end of a full
 * list, after all older ids. So if one of those is still there, the change was never made.
 */
function mayHaveForgotten(state: State, doubtful: State): boolean {
  return state.changes.length === HISTORY && !state.changes.some((id) => doubtful.changes.includes(id));
}

/**
 * The records of worker slots, or of scheduled jobs, as registers over a majority. This is CASPaxos: a majority promises
 * a ballot and tells the latest state, and then a majority that has promised nothing higher accepts the changed state.
 */
export class Records {
  #ballot = 0;
  /** For each field, the id of our last change that is known to have taken effect. Nobody will look for it again. */
  readonly #settled = new Map<string, string>();

  constructor(
    private readonly quorum: Quorum,
    private readonly hash: string,
    /** What a field stands for, in messages. */
    private readonly noun: string,
  ) {}

  async update(field: string, change: RecordChange): Promise<void> {
    /** A change that some nodes may have accepted. A rival may yet adopt it, so `change` can't simply be called again. */
    let doubtful: State | undefined;
    for (let round = 0; round < MAX_ROUNDS; round++) {
      if (round > 0) await sleep(pauseAfter(round));
      // A ballot that follows the clock is usually higher than the last writer's, so the first round succeeds.
      const ballot = (this.#ballot = Math.max(this.#ballot + 1, Date.now() * 1000) + randomInt(1000));
      const reading = await this.#prepare(field, ballot);
      if (!reading) continue;
      const { state, chosen, now } = reading;
      const accept = (next: State): Promise<boolean> =>
        this.quorum.agrees(this.#question(['accept', field, `${ballot}`, JSON.stringify(next)]), graceAfter(round));

      if (doubtful) {
        // Once a higher ballot is accepted, the change is either part of that state or can never be.
        if (!(await accept(state))) continue;
        if (state.changes.includes(doubtful.changes[0]!)) return this.#settle(field, doubtful);
        if (mayHaveForgotten(state, doubtful)) break;
        doubtful = undefined;
        continue;
      }
      const record = change(state.record, now);
      if (record !== undefined) {
        const earlier = state.changes.filter((id) => id !== this.#settled.get(field));
        const changes = [randomBytes(6).toString('base64url'), ...earlier].slice(0, HISTORY);
        doubtful = { changes, record };
      }
      if ((chosen && !doubtful) || (await accept(doubtful ?? state))) return this.#settle(field, doubtful);
    }
    throw new BackendUnavailableError(`Too many processes are changing ${this.noun} ${field} at once.`);
  }

  /** The latest record of each field that the nodes have. It changes nothing, so it may show a change that is under way. */
  async list(): Promise<[field: string, record: string][]> {
    const judge: Judge<Register[], Register[]> = (replies, pending) => (pending > 0 ? undefined : replies.flat());
    const registers = await this.quorum.decide(
      { key: this.hash, encode: () => ['records'] },
      judge,
      OTHER_NODES_TIMEOUT,
    );
    const latest = new Map(registers.toSorted((a, b) => a[1] - b[1]).map(([field, , state]) => [field, state]));
    return [...latest].flatMap(([field, state]) => {
      const { record } = JSON.parse(state) as State;
      return record === undefined ? [] : [[field, record]];
    });
  }

  #settle(field: string, written: State | undefined): void {
    if (written) this.#settled.set(field, written.changes[0]!);
  }

  /** Resolves to `null` if a rival has a higher ballot. */
  async #prepare(field: string, ballot: number): Promise<Reading | null> {
    const judge: Judge<Reply, Reply[] | null> = (replies, pending) => {
      const highest = Math.max(...replies.map(([promised]) => promised));
      this.#ballot = Math.max(this.#ballot, highest);
      if (highest >= ballot) return null;
      // A node that lost data may have been the only link to the last write's majority, so the others are heard too.
      // If they stay silent, what it forgot is older than its quarantine, and a range of ids reserved so long ago has passed.
      const intact = replies.filter((reply) => reply[3] === 1).length;
      return intact >= this.quorum.majority || pending === 0 ? [...replies] : undefined;
    };
    const replies = await this.quorum.decide(
      this.#question(['prepare', field, `${ballot}`]),
      judge,
      OTHER_NODES_TIMEOUT,
    );
    return replies && this.#read(replies);
  }

  #question(step: string[]): Question {
    return { key: this.hash, priority: 'renewal', encode: () => step };
  }

  #read(replies: Reply[]): Reading {
    const [, latest, state] = replies.reduce((best, reply) => (reply[1] > best[1] ? reply : best));
    return {
      state: state ? (JSON.parse(state) as State) : { changes: [] },
      chosen: replies.filter(([, accepted]) => accepted === latest).length >= this.quorum.majority,
      // The median, so that one wrong clock neither frees a slot early nor pushes a mark ahead.
      now: replies.map((reply) => reply[4]).toSorted((a, b) => a - b)[(replies.length - 1) >> 1]!,
    };
  }
}
