import type { Node, Question } from './node.js';
import { countOf, reaches, type Judge, type Quorum } from './quorum.js';
import type { TokenClock } from './token-clock.js';
import { REVOKED } from './votes.lua.js';

/** The share of a ttl that is left to a node whose clock runs fast. */
const DRIFT = 0.02;
/** How long slow nodes get when a renewal or a release needs their answers. A renewal then copies the lock to others. */
const SLOW_NODE_GRACE = 100;

const NO_COPY = new Error('Too few of those that answer have the lock, or can be given it.');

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

  /** Resolves to `undefined` once a majority has both the lock and its token. */
  async acquire(rank: number, grace: number): Promise<Refusal | undefined> {
    const { quorum, tokens } = this;
    const { problem } = quorum;
    if (problem) throw problem;
    const proposed = (this.token = tokens.propose());
    const step = ['acquire', `${this.id}`, `${this.ttl}`, `${proposed}`, `${rank}`];
    this.since = performance.now();
    const encode = (node: Node): string[] | undefined => this.#touching(node, step);
    const outcome = await quorum.decide({ key: this.lock, helper: 'waiters', encode }, this.#count, grace);
    if (outcome !== 'won') return outcome;
    if (this.token === proposed) return undefined;
    // The next holder's majority shares a node with this one, and can have the key there only after the token is stored.
    const stored = await quorum.agrees(this.#renewal('extend', this.ttl), grace);
    return stored ? undefined : { obstacles: [], conclusive: false };
  }

  /**
   * Resolves to whether the lock is still held. Nodes that lack it are then given a copy, so that it outlives any
   * minority, and nodes that restart one after another.
   */
  async extend(ms: number): Promise<'held' | 'lost' | 'revoked'> {
    const { quorum } = this;
    const sentAt = performance.now();
    // A copy is safe only while the grant has never expired, so an answer that comes after its end is no use.
    const lapsed = (): boolean => performance.now() >= this.since + this.ttl * (1 - DRIFT);
    const earlier = this.#lastAnswers;
    const judge: Judge<number, 'held' | 'lost' | 'revoked' | 'too few'> = (answers, pending) => {
      this.#lastAnswers = answers;
      if (answers.includes(REVOKED)) return 'revoked';
      if (countOf(0, answers) > quorum.spare) return 'lost';
      if (countOf(1, answers) >= quorum.majority) return 'held';
      return pending > 0 ? undefined : 'too few';
    };
    const outcome = await quorum.decide(this.#renewal('extend', ms), judge, SLOW_NODE_GRACE);
    if (outcome === 'lost' || outcome === 'revoked') return outcome;
    if (lapsed()) return 'lost';
    if (outcome === 'too few') {
      if (!(await quorum.agrees(this.#renewal('spread', ms), this.ttl / 3))) throw quorum.outage([NO_COPY]);
      if (lapsed()) return 'lost';
    } else if (earlier.includes(0) || this.#lastAnswers.includes(0)) quorum.tell(this.#renewal('spread', ms));
    this.since = Math.max(this.since, sentAt);
    return 'held';
  }

  /**
   * Takes the votes back, and resolves once a majority has answered. It resolves to true if the lock was `granted`, but so
   * many nodes lacked it that another process could have had a majority.
   */
  release(keepUntil = 0, granted = false): Promise<boolean> {
    const { quorum } = this;
    this.#over = true;
    const keepFor = (): number => Math.max(0, Math.ceil(keepUntil - performance.now()));
    // It travels behind the request on the same connection, so it needn't wait for a straggler's vote.
    const question: Question = {
      key: this.lock,
      helper: 'waiters',
      priority: 'release',
      encode: () => ['release', `${this.id}`, keepFor()],
    };
    return quorum.decide<'done' | 'lacked', boolean>(
      (node, answered, failed) => {
        if (!this.#touched.has(node)) return answered('done');
        // A release that ran twice finds no lock the second time.
        const onReply = (reply: number, _: number, repeated: boolean): void =>
          answered(reply === 0 && !repeated ? 'lacked' : 'done');
        node.release(this.id, question, onReply, failed);
      },
      (answers, pending) => granted && reaches(quorum.spare + 1, countOf('lacked', answers), pending),
      SLOW_NODE_GRACE,
    );
  }

  readonly #count: Judge<Vote, 'won' | Refusal> = (votes, pending) => {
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
    if (pending > 0 && obstacles.length <= spare) return undefined;
    return { obstacles, conclusive: obstacles.some((one) => countOf(one, obstacles) > spare) };
  };

  #renewal(name: 'extend' | 'spread', ms: number): Question {
    const step = [name, `${this.id}`, `${ms}`, `${this.token}`];
    return { key: this.lock, priority: 'renewal', light: true, encode: (node) => this.#touching(node, step) };
  }

  /** Notes that `node` is sent the step. After the release it withdraws the step, which could bring the key back. */
  #touching(node: Node, step: string[]): string[] | undefined {
    if (this.#over) return undefined;
    this.#touched.add(node);
    return step;
  }
}
