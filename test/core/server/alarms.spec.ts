import { afterEach, expect, jest, test } from '@jest/globals';
import fc from 'fast-check';
import { Alarms } from '../../../lib/core/server/alarms.js';

afterEach(() => void jest.useRealTimers());

test('every alarm rings at the last moment that it was set to, and a cleared one never', () => {
  const moves = fc.array(fc.tuple(fc.nat(19), fc.oneof(fc.integer({ min: 1, max: 50 }), fc.constant(Infinity))), {
    size: 'large',
  });
  const property = fc.property(moves, (steps) => {
    jest.useRealTimers().useFakeTimers();
    const alarms = new Alarms();
    const rung: [number, number][] = [];
    const all = Array.from({ length: 20 }, (_, id) => ({
      dueAt: 0,
      heapIndex: -1,
      ring: (now: number) => void rung.push([id, now]),
    }));
    for (const [id, at] of steps) alarms.set(all[id]!, at);
    jest.advanceTimersByTime(50);
    expect(rung.toSorted()).toEqual([...new Map(steps)].filter(([, at]) => at < Infinity).toSorted());
    expect(jest.getTimerCount()).toBe(0);
  });
  fc.assert(property, { seed: 1, numRuns: 200 });
});
