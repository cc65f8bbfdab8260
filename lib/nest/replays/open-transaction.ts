import { currentFrame, live, Milestone, type Keeper } from '../../core/lock/call-chain.js';
import { ResultCodec } from '../../core/once/stored-result.js';
import type { ConnectedStrategy } from '../../core/server/connected-strategy.js';
import type { StoredAnswer } from './stored-answer.js';

// An answer that is written in a transaction is stored after the commit. But a transaction around the whole server, as in an
// end-to-end test, outlasts the request and its retries. A retry in there sees the first request's writes, so it gets the
// answer too, from this process's memory. Every other caller waits for the key, which is held until the transaction ends.

/** What the requests with one key share in one transaction. */
interface Copies {
  /** The response of the first of them. */
  readonly first: object;
  readonly retried: Milestone;
  /** Aborts once there is an answer. The reason is that answer, as `once` would store it. */
  readonly answered: AbortController;
}

const copiesIn = new WeakMap<Keeper, Map<ConnectedStrategy, Map<string, Copies>>>();

/** One request, in each transaction that was open where it arrived. Most requests arrive in none. */
export class Arrival {
  /** Only a retry has one. It aborts when `sharedAnswer` is ready, and so ends the retry's wait for the key. */
  readonly answered: AbortSignal | undefined;
  readonly #copies = new Map<Keeper, Copies>();
  readonly #codec: ResultCodec;

  constructor(strategy: ConnectedStrategy, key: string, fingerprint: string, response: object) {
    this.#codec = new ResultCodec(key, fingerprint);
    const signals: AbortSignal[] = [];
    for (let frame = currentFrame(); frame; frame = live(frame.outer)) {
      if (!frame.keeper) continue;
      const byKey = copiesByKey(frame.keeper, strategy);
      const copies = byKey.get(key) ?? { first: response, retried: new Milestone(), answered: new AbortController() };
      byKey.set(key, copies);
      this.#copies.set(frame.keeper, copies);
      if (copies.first === response) continue;
      copies.retried.pass();
      signals.push(copies.answered.signal);
    }
    this.answered = signals.length > 0 ? AbortSignal.any(signals) : undefined;
  }

  /** Resolves when the transaction has ended, or when a second request with this key has arrived in it. */
  endOrRetry(transaction: Keeper): Promise<void> {
    const copies = this.#copies.get(transaction);
    return anyPassed(copies ? [transaction.ending, copies.retried] : [transaction.ending]);
  }

  /** Gives `answer` to the retries in the transaction, and resolves when that has ended. */
  shareUntilEnd(transaction: Keeper, answer: StoredAnswer | null): Promise<void> {
    this.#copies.get(transaction)?.answered.abort(this.#codec.encode(answer, 0).stored);
    return anyPassed([transaction.ending]);
  }

  /** It throws as `once` does, such as for a key that was first used with another body. */
  sharedAnswer(): unknown {
    return this.#codec.decode(this.answered!.reason);
  }
}

function copiesByKey(transaction: Keeper, strategy: ConnectedStrategy): Map<string, Copies> {
  if (!copiesIn.has(transaction)) copiesIn.set(transaction, new Map());
  const byStrategy = copiesIn.get(transaction)!;
  if (!byStrategy.has(strategy)) byStrategy.set(strategy, new Map());
  return byStrategy.get(strategy)!;
}

function anyPassed(milestones: Milestone[]): Promise<void> {
  return new Promise((resolve) => milestones.forEach((each) => (each.passed ? resolve() : each.listen(resolve))));
}
