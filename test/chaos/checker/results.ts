import type { Call, Calls } from './calls.js';
import type { Violation } from './findings.js';
import { atLeast } from './holds.js';
import type { Waivers } from './waivers.js';

/**
 * Each result of `once` comes from a run for that key, and no other run begins while a result that was given is kept. After
 * a `forget`, nobody gets the result of a run that had begun before it.
 */
export function* checkResults(calls: Calls, waivers: Waivers): Iterable<Violation> {
  const given = new Set<Call>();
  for (const { name, keys, result, asked, ended } of calls.all) {
    if (result === undefined) continue;
    const runner = calls.named(result);
    if (runner?.entered === undefined || runner.keys[0] !== keys[0]) {
      yield { rule: 'results', at: ended, calls: [name], message: `${name} got "${result}", from no run for its key.` };
      continue;
    }
    given.add(runner);
    const forget = calls
      .operationsOn('forget', keys, runner.entered, asked)
      .find((each) => each.outcome === 'ok' && each.asked > runner.entered! && each.ended < asked);
    if (!forget) continue;
    yield {
      rule: 'results',
      at: ended,
      calls: [runner.name, forget.name, name],
      waived: waivers.mayHaveLostData(runner.asked, ended),
      message: `${name} got the result of ${runner.name} after ${forget.name} had forgotten it.`,
    };
  }

  const latest = new Map<string, Call>();
  for (const runner of [...given].sort((a, b) => a.entered! - b.entered!)) {
    const [key, at] = [runner.keys[0]!, runner.entered!];
    const earlier = latest.get(key);
    latest.set(key, runner);
    // A result is stored after its handler has returned. Of one that died just then, only the beginning is known.
    if (!earlier || at >= (earlier.left ?? earlier.entered!) + atLeast(earlier.question.keepResult!)) continue;
    if (calls.operationsOn('forget', [key], earlier.asked, at).length > 0) continue;
    yield {
      rule: 'results',
      at,
      calls: [earlier.name, runner.name],
      waived: waivers.mayHaveLostData(earlier.asked, runner.ended),
      message: `The key "${key}" got the result of ${runner.name} while that of ${earlier.name} was to be kept.`,
    };
  }
}
