import type { Event } from '../history.js';
import { Calls } from './calls.js';
import { checkExclusion } from './exclusion.js';
import type { Violation } from './findings.js';
import { holdsOf, Waivers } from './holds.js';
import { checkIds } from './ids.js';
import { checkJobs } from './jobs.js';
import { checkLosses } from './losses.js';
import { checkMoney } from './money.js';
import { checkProgress } from './progress.js';
import { checkRefusals } from './refusals.js';
import { checkResults } from './results.js';
import { applyRevocations, checkRevocations } from './revocations.js';
import { checkTokens } from './tokens.js';
import { checkUnawaited } from './unawaited.js';

/** The ways in which a call may end. */
const OUTCOMES = new Set(
  'ok replayed skipped cancelled LOCK_TIMEOUT LOCK_LOST BACKEND_UNAVAILABLE SHUTTING_DOWN WORKER_ID_UNAVAILABLE'.split(
    ' ',
  ),
);

/** Judges a history that is in order of time. One that is still growing shows no violation that the whole wouldn't. */
export function check(history: Event[]) {
  const { lease, recovery, workers, lanes } = history.find((event) => event.type === 'begin')!;
  const calls = new Calls(history, lease, recovery);
  const holds = holdsOf(history);
  applyRevocations(holds, calls);
  const waivers = new Waivers(history, lease);
  const progress = checkProgress(history, workers, lanes);
  const findings = [
    ...checkExclusion(holds, waivers),
    ...checkLosses(holds),
    ...checkRevocations(holds, calls, waivers),
    ...checkResults(calls, waivers),
    ...checkJobs(history, calls, waivers),
    ...checkMoney(history),
    ...checkUnawaited(calls),
    ...checkRefusals(calls),
    ...checkTokens(holds, waivers),
    ...checkIds(history, waivers),
    ...progress.violations,
    ...checkEndings(history),
  ].sort((a, b) => a.at - b.at);

  const runs = calls.all.filter(({ question }) => question.due !== undefined);
  let ids = 0;
  for (const event of history) if (event.type === 'ids') for (const [, count] of event.runs) ids += count;
  return {
    violations: findings.filter(({ waived }) => !waived),
    waived: findings.filter(({ waived }) => waived),
    locks: holds.length,
    losses: holds.filter(({ outcome }) => outcome === 'LOCK_LOST').length,
    ids,
    /** Calls for which no fault would have excused a refusal. */
    judged: calls.all.filter((call) => !calls.isExcused(call, 'refusals')).length,
    replays: calls.all.filter(({ outcome }) => outcome === 'replayed').length,
    leases: calls.all.filter(({ lane, entered }) => lane === 'lease' && entered !== undefined).length,
    unawaited: calls.all.filter(({ question, outcome }) => question.patient && outcome === 'ok').length,
    ticks: new Set(runs.flatMap(({ question, outcome }) => (outcome === 'ok' ? [question.due] : []))).size,
    repeats: runs.length - new Set(runs.map(({ question }) => question.due)).size,
    transfers: history.find((event) => event.type === 'books')?.transfers.length ?? 0,
    recoveries: progress.recoveries,
  };
}

function* checkEndings(history: Event[]): Iterable<Violation> {
  for (const event of history) {
    const { at } = event;
    if (event.type === 'crash') yield { rule: 'crashes', at, message: event.message };
    else if (event.type === 'leftover') yield { rule: 'leftovers', at, message: event.message };
    else if (event.type === 'settle' && !OUTCOMES.has(event.outcome))
      yield { rule: 'crashes', at, message: `A call of ${event.by} failed with ${event.outcome}` };
  }
}
