import type { ListedLock, LockHolder, LockState } from '../../core/strategy.js';
import { fromHex, PAST_ALL } from './encoding.js';
import type { StepQueue } from './step-queue.js';

/** What the step `state` gives. */
interface StoredState {
  readonly key: string;
  readonly holders: {
    readonly kind: LockHolder['kind'];
    readonly token: number;
    readonly since: number;
    readonly expiresAt: number;
    readonly host: string | null;
    readonly pid: number;
    readonly turn: boolean;
  }[];
  readonly waiting: number;
}

/** A list is read in pages, so that renewals pass between them. */
const PAGE = 250;

/** `key` is in hex digits. */
export async function inspect(steps: StepQueue, key: string): Promise<LockState> {
  return stateOf(await steps.run<StoredState>('reads', { action: 'state', key }));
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
  for (let key = prefix; ;) {
    const action = { action: 'states', key, high: prefix + PAST_ALL, count: PAGE, awaited };
    const page = await steps.run<StoredState[]>('reads', action);
    yield* page;
    if (page.length < PAGE) return;
    key = `${page.at(-1)!.key}00`;
  }
}

function stateOf({ holders, waiting }: StoredState): LockState {
  return {
    holders: holders.map(({ kind, token, since, expiresAt, host, pid, turn }) => ({
      kind,
      ...(host !== null && { host: fromHex(host), pid }),
      since: new Date(since),
      expiresAt: new Date(expiresAt),
      fencingToken: token,
      ...(turn && { turn }),
    })),
    waiting,
  };
}
