/** One step, as the SQL reads it. Its keys, value and expected value are hex digits. */
export interface Action {
  readonly action: string;
  /** The step runs under this key's advisory lock. A read takes no lock, and names its key as `target`. */
  readonly key?: string;
  readonly request?: number;
  readonly value?: string;
  /** Set if the server may have run the step before. */
  again?: true;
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

export function kindOf({ action, key }: Action): Kind {
  if (action === 'store result' || action === 'forget result') return 'stores';
  if (action === 'read result' || action === 'ask unless result') return 'lookUps';
  return key === undefined ? 'reads' : 'locks';
}

export const needsResults = ({ action }: Action): boolean => action.includes('result');

/** The server runs each of these lists at once, and answers with grants. It runs the list `others` one step at a time. */
const LISTS: Record<string, string> = { ask: 'asks', renew: 'renewals', release: 'releases' };

/** Why the server undid a batch. Before the stage `results` it has not run the later batches either. */
export interface BatchFailure {
  readonly stage: 'process' | 'tables' | 'epoch' | 'results' | 'steps';
  readonly code: string;
  readonly message: string;
}

/** What the server says about a batch that it has run. */
export interface BatchOutcome {
  readonly now: number;
  /** One for each step in the list `others`. */
  readonly answers: unknown[] | null;
  /** Those with a process other than 0 are told by a notification. */
  readonly grants: [request: number, token: number, process: number][] | null;
}

export type BatchReply = BatchOutcome | { readonly failure: BatchFailure };

/**
 * The steps of one transaction. The timeouts say how long it waits for a key or a row, and for the table of results. The server
 * refuses it if its own epoch is not `epoch`, unless it asks for just that.
 */
export function encodeBatch(actions: Action[], lockTimeout: number, resultsTimeout: number, epoch?: string): object {
  const lists: Record<string, Action[]> = {};
  const keys = new Set<string>();
  for (const action of actions) {
    const { key, request } = action;
    if (key !== undefined) keys.add(key);
    (lists[LISTS[action.action] ?? 'others'] ??= []).push(action);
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
 * Gives each step its answer: a token for a grant or a renewal, what the SQL returned for the others, and null where there is
 * neither. `granted` also has the waiters of this process that the batch let in.
 */
export function decodeBatch(actions: Action[], { answers, grants }: BatchOutcome) {
  const granted = new Map<number, number>();
  for (const [request, token, process] of grants ?? []) if (process === 0) granted.set(request, token);
  let next = 0;
  const answerTo = ({ action, request }: Action): unknown => {
    if (action in LISTS) return granted.get(request!) ?? null;
    const answer = answers![next++];
    return action === 'ask unless result' ? (answer ?? granted.get(request!) ?? null) : answer;
  };
  return { answers: actions.map(answerTo), granted };
}
