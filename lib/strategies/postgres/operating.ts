import type { ListedLock, LockHolder, LockState } from '../../core/strategy.js';
import { fromHex, PAST_ALL } from './encoding.js';
import type { StepQueue } from './step-queue.js';

/** What the step `state` gives. The key and the hosts are in hex digits, and the times in Unix milliseconds. */
interface StoredState {
  readonly key: string;
  readonly holders: (Omit<LockHolder, 'since' | 'expiresAt'> & { since: number; expiresAt: number })[];
  readonly waiting: number;
}

/** A list is read in pages, so that renewals pass between them. */
const PAGE = 250;

/** `key` is in hex digits. */
export async function inspect(steps: StepQueue, key: string): Promise<LockState> {
  return stateOf(await steps.run<StoredState>('reads', { action: 'state', target: key }));
}

/** The keys with the most waiters, and then keys that are only held. `namespace` and `prefix` are in hex digits. */
export async function list(steps: StepQueue, namespace: string, prefix: string, limit: number): Promise<ListedLock[]> {
  const found = new Map<string, StoredState>();
  for await (const state of states(steps, namespace + prefix, true)) if (state.waiting > 0) found.set(state.key, state);
  if (found.size < limit) {
    for await (const state of states(steps, namespace + prefix, false))
      if (state.holders.length > 0 && found.set(state.key, state).size === limit) break;
  }
  return Array.from(found.values())
    .toSorted((a, b) => b.waiting - a.waiting)
    .slice(0, limit)
    .map((state) => ({ key: fromHex(state.key.slice(namespace.length)), ...stateOf(state) }));
}

async function* states(steps: StepQueue, prefix: string, awaited: boolean): AsyncGenerator<StoredState> {
  for (let low = prefix; ;) {
    const action = { action: 'states', low, high: prefix + PAST_ALL, count: PAGE, awaited };
    const page = await steps.run<StoredState[]>('reads', action);
    yield* page;
    if (page.length < PAGE) return;
    low = `${page.at(-1)!.key}00`;
  }
}

function stateOf({ holders, waiting }: StoredState): LockState {
  return {
    holders: holders.map((holder) => ({
      ...holder,
      ...(holder.host !== undefined && { host: fromHex(holder.host) }),
      since: new Date(holder.since),
      expiresAt: new Date(holder.expiresAt),
    })),
    waiting,
  };
}
