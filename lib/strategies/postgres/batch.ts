/** One step, as the SQL reads it. Its key, value and expected value are hex digits. */
export interface Action {
  readonly action: string;
  readonly key?: string;
  readonly request?: number;
  readonly value?: string;
  readonly [field: string]: string | number | boolean | undefined;
}

/** What stands for the token of a grant that was revoked, and of one that has become a lease. */
export const REVOKED = -1;
export const LEASED = 0;
/** The answer to the first release of a grant that the server no longer has. */
export const GONE = -2;
/** The answer to a look-up that must be sent again, because the reply had no more room for results. */
export const LATER = 'later';

/**
 * The kinds of batch, in the order in which they run. Steps on results never share a batch with plain locks, so that trouble
 * with their table costs only `once`. A result is stored before its key is released, and looked up after that.
 */
export const KINDS = ['stores', 'locks', 'lookUps', 'reads'] as const;
export type Kind = (typeof KINDS)[number];

/** The kind of batch for each step that takes a key's advisory lock, and the list in it. Any other step is a read. */
const PLACES: Record<string, [Kind, list: string]> = {
  'store result': ['stores', 'changes'],
  'forget result': ['stores', 'changes'],
  renew: ['locks', 'renewals'],
  release: ['locks', 'releases'],
  ask: ['locks', 'asks'],
  advance: ['locks', 'changes'],
  keep: ['locks', 'changes'],
  reclaim: ['locks', 'changes'],
  reserve: ['locks', 'changes'],
  revoke: ['locks', 'changes'],
  'make lease': ['locks', 'changes'],
  'change lease': ['locks', 'changes'],
  'replace slot': ['locks', 'changes'],
  'replace tick': ['locks', 'changes'],
  'read result': ['lookUps', 'lookUps'],
  'ask unless result': ['lookUps', 'lookUps'],
};
const READ: [Kind, string] = ['reads', 'reads'];

const placeOf = ({ action }: Action): [Kind, string] => PLACES[action] ?? READ;
export const kindOf = (action: Action): Kind => placeOf(action)[0];
export const needsResults = ({ action }: Action): boolean => action.includes('result');

/** Why the server undid a batch. Before the stage `results` it has not run the later batches either. */
export interface BatchFailure {
  readonly stage: 'process' | 'tables' | 'epoch' | 'results' | 'steps';
  readonly code: string;
  readonly message: string;
}

/** What the server says about a batch that it has run. */
export interface BatchOutcome {
  readonly now: number;
  readonly answers: unknown[] | null;
  /** Those with a process other than 0 are told by a notification. */
  readonly grants: [request: number, token: number, process: number][] | null;
}

export type BatchReply = BatchOutcome | { readonly failure: BatchFailure };

/**
 * The steps of one transaction. The timeouts say how long it waits for a key or a row, and for the table of results. The server
 * refuses it if its own epoch is not `epoch`, unless it asks for just that.
 */
export function encodeBatch(
  actions: readonly Action[],
  lockTimeout: number,
  resultsTimeout: number,
  epoch: string | undefined,
): object {
  const lists: Record<string, Action[]> = {};
  const keys = new Set<string | undefined>();
  for (const action of actions) {
    const { key, request } = action;
    keys.add(key);
    (lists[placeOf(action)[1]] ??= []).push(action);
    if (action.release) (lists.releases ??= []).push({ action: 'release', key, request });
  }
  return {
    ...lists,
    keys: [...keys],
    lockTimeout,
    resultsTimeout: actions.some(needsResults) ? resultsTimeout : undefined,
    epoch: actions[0]?.action === 'epoch' ? undefined : epoch,
  };
}

/**
 * Gives each step its answer: a token for a grant or a renewal, what the SQL returned for the others, and null for a step that
 * had no effect. `granted` also has the waiters of this process that the batch let in.
 */
export function decodeBatch(actions: readonly Action[], { answers, grants }: BatchOutcome) {
  const granted = new Map<number | undefined, number>();
  for (const [request, token, process] of grants ?? []) if (process === 0) granted.set(request, token);
  let next = 0;
  const answerTo = ({ action, request }: Action): unknown => {
    if (action === 'ask' || action === 'renew' || action === 'release') return granted.get(request) ?? null;
    return answers![next++] ?? (action === 'ask unless result' ? granted.get(request) : null) ?? null;
  };
  return { answers: actions.map(answerTo), granted: granted as Map<number, number> };
}
