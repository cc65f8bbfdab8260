import { clearTimeout, setTimeout } from '../../shared/real-time.js';
import { ignore } from '../connection/failures.js';
import type { Node, Question } from './node.js';
import type { Judge, Quorum } from './quorum.js';
import type { TokenClock } from './token-clock.js';
import { REVOKED } from './votes.lua.js';

/** The share of a ttl that is left to a node whose clock runs fast. */
const DRIFT = 0.02;
/** How long slow nodes get when a renewal or a release needs their answers. A renewal then copies the lock to others. */
const RENEWAL_GRACE = 100;

type Vote = [granted: 1, token: number, micros: number] | [granted: 0, obstacle: string];

/** What stood in the way on the nodes that refused, and whether one and the same thing rules a majority out. */
export interface Refusal {
  readonly obstacles: readonly string[];
  readonly conclusive: boolean;
}

/**
 * One try for a majority and, if it wins, the grant that follows. Each has an id of its own, so a release that arrives
 * late, on an old connection, can't take a vote away from a later try.
 */
export class Attempt {
  token = 0;
  /** A moment before any node began the present ttl. */
  since = 0;
  /** The nodes that may have its key. */
  readonly #touched = new Set<Node>();
  /** The answers to the last renewal. Those of slow nodes are added after it is decided, and serve the next. */
  #lastAnswers: readonly number[] = [];
  #over = false;

  constructor(
    private readonly quorum: Quorum,
    private readonly tokens: TokenClock,
    readonly id: number,
    private readonly lock: string,
    private readonly ttl: number,
  ) {}

  /** Resolves to `undefined` once a majority has both the lock and its token. It may never settle after `release`. */
  async acquire(rank: number, grace: number): Promise<Refusal | undefined> {
    const { quorum, tokens } = this;
    const { problem } = quorum;
    if (problem) throw problem;
    const proposed = (this.token = tokens.propose());
    const step = ['acquire', `${this.id}`, `${this.ttl}`, `${proposed}`, `${rank}`];
    this.since = performance.now();
    const encode = (node: Node): string[] | undefined => this.#touching(node, step);
    const outcome = await quorum.decide({ key: this.lock, withWaiters: true, encode }, this.#count, grace);
    if (outcome !== 'won') return outcome;
    if (this.token === proposed) return undefined;
    // The next holder's majority shares a node with this one, and can have the key there only after the token is stored.
    const stored = await quorum.agrees(this.#renewal('extend', this.ttl), grace);
    return stored ? undefined : { obstacles: [], conclusive: false };
  }

  /**
   * Resolves to whether the lock is still held. Nodes that lack it are then given a copy, so that it outlives any
   * minority, and nodes that restart one after another. It may never settle after `release`.
   */
  async extend(ms: number): Promise<'held' | 'lost' | 'revoked'> {
    const { quorum } = this;
    const sentAt = performance.now();
    // A copy is safe only while the grant has never expired, so an answer that comes after its end is no use.
    const lapsed = (): boolean => performance.now() >= this.since + this.ttl * (1 - DRIFT);
    const earlier = this.#lastAnswers;
    const judge: Judge<number, 'held' | 'lost' | 'revoked' | 'short'> = (answers, last) => {
      this.#lastAnswers = answers;
      if (answers.includes(REVOKED)) return 'revoked';
      const lacking = answers.filter((answer) => answer === 0).length;
      if (lacking > quorum.spare) return 'lost';
      return answers.length - lacking >= quorum.majority ? 'held' : last ? 'short' : undefined;
    };
    const outcome = await quorum.decide(this.#renewal('extend', ms), judge, RENEWAL_GRACE);
    if (outcome === 'lost' || outcome === 'revoked') return outcome;
    if (lapsed()) return 'lost';
    if (outcome === 'short') {
      if (!(await quorum.agrees(this.#renewal('spread', ms), this.ttl / 3))) throw quorum.outage([NO_COPY]);
      if (lapsed()) return 'lost';
    } else if (earlier.includes(0) || this.#lastAnswers.includes(0)) quorum.poll(this.#renewal('spread', ms), ignore);
    this.since = Math.max(this.since, sentAt);
    return 'held';
  }

  /**
   * Resolves once a majority has answered. A node that misses the release gets it when it returns. For a lock that was
   * `granted`, it resolves to `'gone'` if so many nodes lacked it that another could have had a majority.
   */
  async release(keepUntil = 0, granted = false): Promise<'gone' | void> {
    const { nodes, spare } = this.quorum;
    const mayBeGone = granted && !this.#over;
    this.#over = true;
    if (this.#touched.size === 0) return;
    let [lacking, unheard] = [0, nodes.length];
    let onAnswer = ignore;
    const heard = (lacked: boolean): void => {
      unheard--;
      if (lacked) lacking++;
      onAnswer();
    };
    await this.quorum.onMajority((node, done, failed) => {
      const answered = (lacked: boolean): void => (heard(lacked), done());
      if (!this.#touched.has(node)) answered(false);
      else this.#releaseOn(node, keepUntil, answered, (error) => (heard(false), failed(error)));
    });
    if (!mayBeGone) return;
    const isDecided = (): boolean => lacking > spare || lacking + unheard <= spare;
    if (!isDecided()) {
      await new Promise<void>((resolve) => {
        const timer = setTimeout(resolve, RENEWAL_GRACE);
        onAnswer = () => void (isDecided() && resolve(clearTimeout(timer)));
      });
    }
    return lacking > spare ? 'gone' : undefined;
  }

  /** It travels behind the request on the same connection, so it needn't wait for a straggler's answer. */
  #releaseOn(node: Node, keepUntil: number, answered: (lacked: boolean) => void, failed: (error: Error) => void): void {
    const missed = (error: Error): void => {
      // A node that refuses a step on a sound connection may do so for good, and what it is owed would pile up.
      if (node.problem) node.owe(this.id, () => this.#releaseOn(node, keepUntil, ignore, ignore));
      failed(error);
    };
    if (node.problem) return missed(node.problem);
    const keepFor = (): number => Math.max(0, Math.ceil(keepUntil - performance.now()));
    const encode = (): (string | number)[] => ['release', `${this.id}`, keepFor()];
    node.send(
      { key: this.lock, withWaiters: true, priority: 'release', encode },
      (reply, _, repeated) => answered(reply === 0 && !repeated),
      missed,
    );
  }

  readonly #count: Judge<Vote, 'won' | Refusal> = (votes, last) => {
    const { majority, spare } = this.quorum;
    const obstacles = votes.flatMap((vote) => (vote[0] ? [] : [vote[1]]));
    if (votes.length - obstacles.length >= majority) {
      for (const vote of votes) {
        if (!vote[0]) continue;
        this.token = Math.max(this.token, vote[1]);
        this.tokens.saw(vote[1], vote[2]);
      }
      return 'won';
    }
    if (!last && obstacles.length <= spare) return undefined;
    return { obstacles, conclusive: obstacles.some((one) => obstacles.filter((each) => each === one).length > spare) };
  };

  #renewal(name: 'extend' | 'spread', ms: number): Question {
    const step = [name, `${this.id}`, `${ms}`, `${this.token}`];
    return { key: this.lock, priority: 'renewal', light: true, encode: (node) => this.#touching(node, step) };
  }

  #touching(node: Node, step: string[]): string[] | undefined {
    if (this.#over) return undefined;
    this.#touched.add(node);
    return step;
  }
}

const NO_COPY = new Error('Too few of those that answer have the lock, or can be given it.');
