import { expect, test } from '@jest/globals';
import { CronTime } from 'cron';
import { every, ticksBackwards, type Schedule } from '../../../lib/core/ticks/schedule.js';
import { cronSchedule } from '../../../lib/nest/integrations/schedule.js';

const MINUTE = 60_000;
const HOUR = 60 * MINUTE;

function ticksBetween(schedule: Schedule, from: number, to: number) {
  const ticks: number[] = [];
  for (let tick = schedule.after(from); tick <= to; tick = schedule.after(tick)) ticks.push(tick);
  return ticks;
}

const cron = (expression: string, zone: string) => cronSchedule(new CronTime(expression, zone) as never);

test('ticks read backwards are those read forwards, and the latest is found without visiting the others', () => {
  const schedule = cron('*/20 0-1 9 * * 1-5', 'UTC');
  const [from, to] = [Date.parse('2027-01-01T09:00:20Z'), Date.parse('2027-01-05T09:01:00Z')];
  expect([...ticksBackwards(schedule, from, to)].toReversed()).toEqual(ticksBetween(schedule, from, to));
  let calls = 0;
  const counted = { after: (moment: number) => (calls++, every(1000).after(moment)) };
  expect(ticksBackwards(counted, 0, to + 999).next().value).toBe(to);
  expect(calls).toBeLessThan(100);
});

/** Looks at a clock of that zone every five minutes, which needs no knowledge of its changes. */
function byWatchingTheClock(zone: string, from: number, to: number, matches: RegExp, everyHour: boolean) {
  const format = new Intl.DateTimeFormat('sv', { timeZone: zone, dateStyle: 'short', timeStyle: 'short' });
  const shown = (moment: number) => Date.parse(`${format.format(moment)}Z`);
  const isTick = (wall: number) => matches.test(new Date(wall).toJSON().slice(11, 16));
  const ticks: number[] = [];
  for (let moment = from + 5 * MINUTE, furthest = shown(from); moment <= to; moment += 5 * MINUTE) {
    let due = everyHour && isTick(shown(moment));
    while (furthest < shown(moment)) due = isTick((furthest += 5 * MINUTE)) || due;
    if (due) ticks.push(moment);
  }
  return ticks;
}

test.each([
  ['Europe/Berlin', '2027-03-28T01:00Z'],
  ['Europe/Berlin', '2027-10-31T01:00Z'],
  // Half an hour, and in the south.
  ['Australia/Lord_Howe', '2027-04-03T15:00Z'],
  ['Australia/Lord_Howe', '2027-10-02T15:30Z'],
  // At midnight.
  ['America/Santiago', '2025-04-06T03:00Z'],
  ['America/Santiago', '2025-09-07T04:00Z'],
])(
  'around the change of the clocks in %s at %s, the next tick is the same from wherever it is asked',
  (zone, change) => {
    const [from, to] = [Date.parse(change) - 2 * HOUR, Date.parse(change) + 2 * HOUR];
    for (const [expression, matches] of [
      ['*/20 * * * *', /:[024]0/],
      ['45 * * * *', /:45/],
      ['15,45 1,2,23 * * *', /(01|02|23):[14]5/],
      ['0 0 * * *', /00:00/],
      ['15 2 * * *', /02:15/],
    ] as const) {
      const expected = byWatchingTheClock(zone, from, to + 25 * HOUR, matches, expression.endsWith(' * * * *'));
      const schedule = cron(expression, zone);
      for (let step = from; step < to; step += 15 * MINUTE) {
        for (const moment of [step, step + 15 * MINUTE - 1])
          expect([expression, moment, schedule.after(moment)]).toEqual([
            expression,
            moment,
            expected.find((tick) => tick > moment),
          ]);
      }
    }
  },
);

test('a tick in a repeated hour is the first of the two, also when it is asked for from the winter before', () => {
  const tick = cron('30 2 31 10 *', 'Europe/Berlin').after(Date.parse('2027-01-01'));
  expect(new Date(tick).toJSON()).toBe('2027-10-31T00:30:00.000Z');
});
