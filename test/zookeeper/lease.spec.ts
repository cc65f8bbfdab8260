import { expect, it } from '@jest/globals';
import fc from 'fast-check';
import { Lease } from '../../lib/strategies/zookeeper/lease.js';

const TIMEOUT = 1200;

it('lasts the whole timeout from a write on a single server', () => {
  const lease = new Lease(TIMEOUT, true, 0);
  lease.writeAnswered(5000);
  expect([lease.since, lease.duration]).toEqual([5000, TIMEOUT]);
});

it('keeps up with the writes in an ensemble, while heartbeats are regular', () => {
  const lease = new Lease(TIMEOUT, false, 0);
  for (let now = lease.beat; now < 10_000; now += lease.beat) {
    lease.heartbeatAnswered(now, now + 1);
    if (now % 700 !== 0 && now % 4300 !== 0) continue;
    lease.writeAnswered(now + 50);
    expect([lease.since, lease.duration]).toEqual([now + 50, 800]);
  }
});

it("never outlasts what the leader has counted, however late a follower's reports come", () => {
  const steps = fc.array(fc.record({ pause: fc.nat(700), journey: fc.nat(200), write: fc.boolean() }), {
    size: 'medium',
  });
  const property = fc.property(steps, fc.integer({ min: 1, max: TIMEOUT / 4 }), (steps, reportEvery) => {
    const lease = new Lease(TIMEOUT, false, 0);
    const seenByFollower = [0];
    let now = 0;
    for (const { pause, journey, write } of steps) {
      const sent = (now += pause);
      seenByFollower.push((now += journey));
      if (!write) lease.heartbeatAnswered(sent, now);
      else {
        lease.writeAnswered(sent);
        // The follower fails straight after this answer.
        const lastReport = now - (now % reportEvery);
        const counted = seenByFollower.findLast((time) => time <= lastReport) ?? 0;
        expect(lease.since + lease.duration).toBeLessThanOrEqual(counted + TIMEOUT);
      }
    }
  });
  fc.assert(property, { seed: 1, numRuns: 300 });
});
