import { BackendUnavailableError } from '../../../core/errors.js';
import { backOff } from '../../../core/server/back-off.js';
import { afterSilence } from '../../shared/real-time.js';
import type { Node, Question } from './node.js';

/** Takes the place of a question where a node needs more than one plain step. It calls `answered` or `failed`, once. */
type Task<R> = (node: Node, answered: (answer: R) => void, failed: (error: Error) => void) => void;

/** Gives the outcome, or `undefined` to hear more answers. It must give an outcome once no answer is `pending`. */
export type Judge<R, T> = (answers: R[], pending: number) => T | undefined;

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
    return this.nodes.filter(({ server }) => server.listener.working).length <= this.spare;
  }

  checkListeners(): void {
    for (const { server } of this.nodes) server.listener.suspect();
  }

  outage(errors: readonly Error[]): BackendUnavailableError {
    const need = `Redlock needs ${this.majority} of its ${this.nodes.length} nodes.`;
    return new BackendUnavailableError([need, ...errors.map(({ message }) => message)].join(' '), {
      cause: errors.at(-1)?.cause,
    });
  }

  /** Sends a step whose answers nobody needs. */
  tell(question: Question): void {
    for (const node of this.nodes) node.send(question);
  }

  /**
   * Calls `heard` once a majority has answered, and again whenever another node answers or fails. If too many nodes fail
   * for that, it calls `failed` instead, once.
   */
  poll<R>(
    question: Question | Task<R>,
    heard: (answers: R[], pending: number) => void,
    failed: (error: BackendUnavailableError) => void,
  ): void {
    const answers: R[] = [];
    const errors: Error[] = [];
    const report = (): void => {
      if (answers.length >= this.majority) heard(answers, this.nodes.length - answers.length - errors.length);
    };
    const onAnswer = (answer: R): void => {
      answers.push(answer);
      report();
    };
    const onError = (error: Error): void => {
      errors.push(error);
      if (errors.length === this.spare + 1) failed(this.problem ?? this.outage(errors));
      else report();
    };
    for (const node of this.nodes) {
      if (typeof question === 'function') question(node, onAnswer, onError);
      else node.send(question, onAnswer, onError);
    }
  }

  /**
   * Polls until `judge` gives an outcome. If a majority's answers are not enough for it, the other nodes get `grace` ms,
   * so that a frozen one holds nothing up for longer.
   */
  decide<R, T>(question: Question | Task<R>, judge: Judge<R, T>, grace = 0): Promise<T> {
    return new Promise((resolve, reject) => {
      let outcome: T | undefined;
      let endGrace: (() => void) | undefined;
      const consider = (answers: R[], pending: number): void => {
        if (outcome !== undefined) return;
        outcome = judge(answers, pending);
        if (outcome === undefined) {
          endGrace ??= afterSilence(grace, () => consider(answers, 0));
        } else {
          endGrace?.();
          resolve(outcome);
        }
      };
      this.poll(question, consider, reject);
    });
  }

  /** Resolves to whether a majority answered 1. */
  agrees(question: Question, grace = 0): Promise<boolean> {
    return this.decide(question, (answers, pending) => reaches(this.majority, countOf(1, answers), pending), grace);
  }
}

export function countOf<T>(wanted: T, answers: readonly T[]): number {
  return answers.reduce((count, answer) => (answer === wanted ? count + 1 : count), 0);
}

/** Whether `count` reaches `goal`, or `undefined` while the answers that are pending could still decide that. */
export function reaches(goal: number, count: number, pending: number): boolean | undefined {
  if (count >= goal) return true;
  return count + pending < goal ? false : undefined;
}

/** How long slow nodes get when the others disagree. It grows, in case their votes are the only way to a majority. */
export const graceAfter = (splits: number): number => backOff(splits + 1, 50, 1000);

/** The random pause after a split vote, within a range that grows until the rivals miss each other. */
export const pauseAfter = (splits: number): number => backOff(splits, 8, 200);
