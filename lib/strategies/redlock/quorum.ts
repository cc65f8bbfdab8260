import { BackendUnavailableError } from '../../errors.js';
import type { Encode, Node } from './node.js';

/** The state of one question to all nodes. */
export interface Tally<R> {
  readonly answers: R[];
  readonly errors: BackendUnavailableError[];
  pending: number;
}

/** Gives the outcome, or `undefined` to hear more answers. It must give one if these are the `last`. */
export type Judge<R, T> = (answers: R[], last: boolean, unheard: number) => T | undefined;

/** Puts questions to all nodes at once. */
export class Quorum {
  readonly majority: number;
  /** How many nodes a majority can do without. */
  readonly spare: number;

  constructor(readonly nodes: readonly Node[]) {
    this.majority = Math.floor(nodes.length / 2) + 1;
    this.spare = nodes.length - this.majority;
  }

  /** Why no majority can be asked, if none can. */
  get problem(): BackendUnavailableError | undefined {
    const down = this.nodes.filter((node) => !node.ready);
    return down.length > this.spare ? this.outage(down.map((node) => node.problem)) : undefined;
  }

  outage(errors: readonly Error[]): BackendUnavailableError {
    const need = `Redlock needs ${this.majority} of its ${this.nodes.length} nodes.`;
    return new BackendUnavailableError([need, ...errors.map(({ message }) => message)].join(' '));
  }

  /** Calls `news` after each answer or failure, at least once, and never before this returns. */
  poll<R>(key: string, encode: Encode, news: (tally: Tally<R>) => void): void {
    const tally: Tally<R> = { answers: [], errors: [], pending: 0 };
    for (const node of this.nodes) {
      if (!node.ready) {
        tally.errors.push(node.problem);
        continue;
      }
      tally.pending++;
      node.send<R>(
        key,
        encode,
        (answer) => {
          tally.pending--;
          tally.answers.push(answer);
          news(tally);
        },
        (error) => {
          tally.pending--;
          tally.errors.push(error);
          news(tally);
        },
      );
    }
    if (tally.errors.length > this.spare) process.nextTick(news, tally);
  }

  /**
   * Rejects as soon as no majority can answer. Once one has, `judge` is asked after each answer. If it wants more, the
   * other nodes get `grace` ms, so that a frozen one holds nothing up for longer.
   */
  decide<R, T>(key: string, encode: Encode, judge: Judge<R, T>, grace = 0): Promise<T> {
    return new Promise((resolve, reject) => {
      let decided = false;
      let timer: NodeJS.Timeout | undefined;
      const consider = ({ answers }: Tally<R>, last: boolean): void => {
        const outcome = judge(answers, last, this.nodes.length - answers.length);
        if (outcome === undefined) return;
        decided = true;
        clearTimeout(timer);
        resolve(outcome);
      };
      this.poll<R>(key, encode, (tally) => {
        if (decided) return;
        if (tally.errors.length > this.spare) {
          decided = true;
          reject(this.outage(tally.errors));
        } else if (tally.answers.length >= this.majority) {
          consider(tally, tally.pending === 0);
          if (!decided) timer ??= setTimeout(consider, grace, tally, true);
        }
      });
    });
  }

  /** Resolves to whether a majority answered 1. */
  agrees(key: string, encode: Encode, grace: number): Promise<boolean> {
    const judge: Judge<number, boolean> = (answers, last) => {
      const ayes = answers.filter((answer) => answer === 1).length;
      if (ayes >= this.majority) return true;
      return last || answers.length - ayes > this.spare ? false : undefined;
    };
    return this.decide(key, encode, judge, grace);
  }
}

/** How long slow nodes get when the others disagree. It grows, in case their votes are the only way to a majority. */
export const graceAfter = (splits: number): number => Math.min(20 * 3 ** splits, 1000);

/** The random pause after a split vote, within a range that grows until the rivals miss each other. */
export const pauseAfter = (splits: number): number => Math.random() * Math.min(4 * 2 ** splits, 100);
