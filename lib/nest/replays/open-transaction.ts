import { currentFrame, live, Milestone, type Keeper } from '../../core/lock/call-chain.js';

// An answer that is written in a transaction is stored after the commit. But a transaction around the whole server, as in an
// end-to-end test, outlasts the request and its retries. A retry in there sees the first request's writes, so it also gets
// the answer: that is stored at once, and forgotten again if the transaction rolls back.

/** For each transaction, the first request that arrived in it with each key. */
const arrivals = new WeakMap<Keeper, Map<string, { response: object; retried: Milestone }>>();

/** Notes a request in each transaction that it has arrived in. */
export function noteArrival(key: string, response: object): void {
  for (let frame = currentFrame(); frame; frame = live(frame.outer)) {
    if (!frame.keeper) continue;
    if (!arrivals.has(frame.keeper)) arrivals.set(frame.keeper, new Map());
    const byKey = arrivals.get(frame.keeper)!;
    const first = byKey.get(key);
    if (!first) byKey.set(key, { response, retried: new Milestone() });
    else if (first.response !== response) first.retried.pass();
  }
}

/** Resolves when the transaction has ended, or when a second request with `key` has arrived in it. */
export function endOrRetry(transaction: Keeper, key: string): Promise<void> {
  const first = arrivals.get(transaction)?.get(key);
  return anyPassed(first ? [transaction.ending, first.retried] : [transaction.ending]);
}

/** Resolves when the transaction has ended, to whether it did so without a commit. */
export async function rollsBack(transaction: Keeper): Promise<boolean> {
  await anyPassed([transaction.ending]);
  return transaction.failure !== undefined;
}

function anyPassed(milestones: Milestone[]): Promise<void> {
  return new Promise((resolve) => milestones.forEach((each) => (each.passed ? resolve() : each.listen(resolve))));
}
