import type { Calls } from './calls.js';
import type { Violation } from './findings.js';

/** A call that nobody awaits begins after its caller's handler has ended. Neither it nor an event gives up waiting. */
export function* checkUnawaited(calls: Calls): Iterable<Violation> {
  const rule = 'unawaited calls';
  for (const { name, by, question, entered, ended, outcome } of calls.all) {
    if (question.patient && outcome === 'LOCK_TIMEOUT')
      yield { rule, at: ended, calls: [name], message: `${name} gave up waiting, and nobody can make it again.` };
    const caller = question.startedBy && calls.named(`${by}#${question.startedBy}`);
    if (!caller || entered === undefined || entered >= (caller.left ?? -Infinity)) continue;
    const message = `${name}, which nobody awaited, began before the handler of ${caller.name} had ended.`;
    yield { rule, at: entered, calls: [caller.name, name], message };
  }
}
