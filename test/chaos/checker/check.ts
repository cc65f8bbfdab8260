import type { Event } from '../history.js';
import { Calls } from './calls.js';
import { checkExclusion } from './exclusion.js';
import type { Violation } from './findings.js';
import { holdsOf } from './holds.js';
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
import { Waivers } from './waivers.js';

/** The ways in which a call may end. */
const OUTCOMES = new Set(
  'ok replayed skipped cancelled LOCK_TIMEOUT LOCK_LOST BACKEND_UNAVAILABLE SHUTTING_DOWN WORKER_ID_UNAVAILABLE'.split(
    ' ',
  ),
);

/** Judges a history that is in order of time. One that is still growing shows no violation that the whole wouldn't. */
export function check(history: Event[]) {
  const beginning = history.find((event) => event.type === 'begin')!;
  const { workers, lanes } = beginning;
  const calls = new Calls(history, beginning);
  const holds = holdsOf(history);
  applyRevocations(holds, calls);
  const waivers = new Waivers(history, beginning);
  const progress = checkProgress(history, workers, lanes);
  const findings = [
    ...checkExclusion(holds, waivers),
    ...checkLosses(holds),
    ...checkRevocations(holds, calls, waivers),
    ...checkResults(calls, waivers),
    ...checkJobs(history, calls, waivers),
    ...checkMoney(history),
    ...checkUnawaited(calls),
    ...checkRefusals(calls, waivers),
    ...checkTokens(holds, waivers),
    ...checkIds(history, calls, waivers),
    ...progress.violations,
    ...checkEndings(history),
  ].sort((a, b) => a.at - b.at);

  const runs = calls.all.filter(({ question }) => question.due !== undefined);
  const dataLosses = waivers.of('exclusion').filter(({ withinGrace }) => withinGrace);
  let ids = 0;
  for (const event of history) if (event.type === 'ids') for (const [, count] of event.runs) ids += count;
  return {
    violations: findings.filter(({ waived }) => !waived),
    waived: findings.filter(({ waived }) => waived),
    locks: holds.length,
    losses: holds.filter(({ outcome }) => outcome === 'LOCK_LOST').length,
    dataLosses: dataLosses.length,
    /** Those after which no worker had an excuse to miss the grace. */
    judgedLosses: dataLosses.filter((loss) => workers.every((worker) => waivers.arrivesInTime(worker, loss))).length,
    /** How many times a holder kept its lock through a loss of data. */
    kept: dataLosses.flatMap(({ from, to }) =>
      holds.filter((it) => it.outcome === 'ok' && it.at < from && it.believedUntil > to),
    ).length,
    turns: calls.all.filter(({ lane, entered }) => lane === 'turns' && entered !== undefined).length,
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
