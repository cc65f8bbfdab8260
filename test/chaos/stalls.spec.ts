import { expect, test } from '@jest/globals';
import { moment } from '../support/time.js';
import { StallWatch } from './stalls.js';

test("the runner's own computing is a stall, as when it checks one history while other set-ups run", () => {
  const stalls: number[] = [];
  const watch = new StallWatch('runner', ({ from }, now) => stalls.push(now - from));
  for (const end = moment() + 300; moment() < end;);
  watch.stop();
  expect(stalls).toHaveLength(1);
  expect(stalls[0]).toBeGreaterThanOrEqual(300);
});
