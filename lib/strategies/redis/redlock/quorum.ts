import { backOff } from '../../../core/server/back-off.js';
import { BackendUnavailableError } from '../../../core/errors.js';
import { afterSilence, nextTick } from '../../shared/real-time.js';
import type { Node, Question } from './node.js';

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
    const problems = this.nodes.flatMap((node) => node.problem ?? []);
    return problems.length > this.spare ? this.outage(problems) : undefined;
  }

  /** When the majority went out of reach, if it has. */
  get outageSince(): number | undefined {
    const moments = this.nodes.flatMap(({ problem, server }) => (problem ? server.commands.downSince : []));
    return moments.toSorted((a, b) => a - b)[this.spare];
  }

  /** Whether there is a majority of which no node would deliver a message to this process. */
  get polling(): boolean {
    return this.nodes.filter(({ server }) => server.wakeUps).length <= this.spare;
  }

  checkListeners(): void {
    for (const { server } of this.nodes) server.checkListener();
  }

  outage(errors: readonly Error[]): BackendUnavailableError {
    const need = `Redlock needs ${this.majority} of its ${this.nodes.length} nodes.`;
    return new BackendUnavailableError([need, ...errors.map(({ message }) => message)].join(' '), {
      cause: errors.at(-1)?.cause,
    });
  }

  /** Calls `news` after each answer or failure, at least once, and never before this returns. */
  poll<R>(question: Question, news: (tally: Tally<R>) => void): void {
    const tally: Tally<R> = { answers: [], errors: [], pending: 0 };
    for (const node of this.nodes) {
      if (node.problem) {
        tally.errors.push(node.problem);
        continue;
      }
      tally.pending++;
      node.send<R>(
        question,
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
    if (tally.errors.length > this.spare) nextTick(() => news(tally));
  }

  /**
   * Rejects as soon as no majority can answer. Once one has, `judge` is asked after each answer. If it wants more, the
   * other nodes get `grace` ms, so that a frozen one holds nothing up for longer.
   */
  decide<R, T>(question: Question, judge: Judge<R, T>, grace = 0): Promise<T> {
    return new Promise((resolve, reject) => {
      let decided = false;
      let endGrace: (() => void) | undefined;
      const consider = ({ answers }: Tally<R>, last: boolean): void => {
        const outcome = judge(answers, last, this.nodes.length - answers.length);
        if (outcome === undefined) return;
        decided = true;
        endGrace?.();
        resolve(outcome);
      };
      this.poll<R>(question, (tally) => {
        if (decided) return;
        if (tally.errors.length > this.spare) {
          decided = true;
          reject(this.outage(tally.errors));
        } else if (tally.answers.length >= this.majority) {
          consider(tally, tally.pending === 0);
          if (!decided) endGrace ??= afterSilence(grace, () => decided || consider(tally, true));
        }
      });
    });
  }

  /** Starts a task on each node. Resolves once a majority of them is done, and rejects once that can't happen. */
  onMajority(task: (node: Node, done: () => void, failed: (error: Error) => void) => void): Promise<void> {
    return new Promise((resolve, reject) => {
      const errors: Error[] = [];
      let count = 0;
      const done = (): void => void (++count === this.majority && resolve());
      const failed = (error: Error): void =>
        void (errors.push(error) === this.spare + 1 && reject(this.outage(errors)));
      for (const node of this.nodes) task(node, done, failed);
    });
  }

  /** Resolves to whether a majority answered 1. */
  agrees(question: Question, grace: number): Promise<boolean> {
    const judge: Judge<number, boolean> = (answers, last) => {
      const ayes = answers.filter((answer) => answer === 1).length;
      if (ayes >= this.majority) return true;
      return last || answers.length - ayes > this.spare ? false : undefined;
    };
    return this.decide(question, judge, grace);
  }
}

/** How long slow nodes get when the others disagree. It grows, in case their votes are the only way to a majority. */
export const graceAfter = (splits: number): number => backOff(splits + 1, 50, 1000);

/** The random pause after a split vote, within a range that grows until the rivals miss each other. */
export const pauseAfter = (splits: number): number => backOff(splits, 8, 200);
