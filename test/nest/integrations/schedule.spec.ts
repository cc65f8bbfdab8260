import { AsyncLocalStorage } from 'node:async_hooks';
import { beforeEach, describe, expect, jest, test } from '@jest/globals';
import { Injectable, Scope, type Provider, type Type } from '@nestjs/common';
import { Cron, Interval, ScheduleModule, SchedulerRegistry, Timeout, type CronOptions } from '@nestjs/schedule';
import { Test } from '@nestjs/testing';
import { CronTime } from 'cron';
import {
  InvalidOptionsError,
  LockLostError,
  LockService,
  memory,
  OncePerTick,
  WhileLeader,
  WithLock,
  type DistributedOptions,
  type Lock,
  type OncePerTickOptions,
  type Strategy,
  type Tick,
} from 'nestjs-distributed';
import { bindLocks, DistributedTestingModule, DistributedTestKit } from 'nestjs-distributed/testing';
import { startApp } from '../../support/app.js';
import { onCleanup } from '../../support/cleanup.js';

let strategy: Strategy;
let ticks: string[];

beforeEach(() => {
  jest.useFakeTimers({ now: Date.parse('2027-01-01T00:00:30Z'), doNotFake: ['nextTick', 'setImmediate'] });
  onCleanup(() => jest.useRealTimers());
  [strategy, ticks] = [memory(), []];
});

/** Such as `'00:05:30'`, on the day of the fake clock. */
const goTo = (time: string) =>
  jest.advanceTimersByTimeAsync(Date.parse(`${new Date().toISOString().slice(0, 11)}${time}Z`) - Date.now());
const note = ({ due }: Tick) => void ticks.push(due.toISOString().slice(11, 16));

async function start(providers: Provider[], options: DistributedOptions = {}, schedule = {}) {
  const imports = [ScheduleModule.forRoot(schedule)];
  const started = await startApp({ strategy, snowflake: false, ...options }, { imports, providers });
  await jest.advanceTimersByTimeAsync(0);
  return { ...started, registry: started.app.get(SchedulerRegistry) };
}

function cronJob(time: string | Date, cron: Partial<CronOptions> = {}, options?: OncePerTickOptions) {
  @Injectable()
  class Billing {
    @Cron(time, { name: 'billing', ...cron } as CronOptions)
    @OncePerTick('billing', options)
    async bill(tick: Tick) {
      note(tick);
    }
  }
  return Billing;
}

test('@Cron and @Interval, in either order, run each tick once on instances that started at different times', async () => {
  const runs: Record<string, string[]> = { a: [], b: [], c: [], d: [] };
  const run = ({ due }: Tick, { keys, held }: Lock) => void runs[keys[0]!]!.push(`${due.toJSON().slice(14)} ${held}`);
  @Injectable()
  class Jobs {
    readonly key: string = 'd';

    @Cron('* * * * *')
    @OncePerTick('a')
    async a(tick: Tick, lock: Lock) {
      run(tick, lock);
    }

    @OncePerTick('b')
    @Cron('* * * * *')
    async b(tick: Tick, lock: Lock) {
      run(tick, lock);
    }

    @Interval(60_000)
    @OncePerTick('c')
    async c(tick: Tick, lock: Lock) {
      run(tick, lock);
    }

    @OncePerTick(function (this: Jobs) {
      return this.key;
    })
    @Interval('named', 60_000)
    async d(tick: Tick, lock: Lock) {
      run(tick, lock);
    }
  }
  let logs: string[] = [];
  for (const time of ['00:00:37', '00:00:51', '00:01:13']) {
    ({ logs } = await start([Jobs]));
    await goTo(time);
  }
  logs.length = 0;
  await goTo('00:03:00.010');
  const each = ['01', '02', '03'].map((minute) => `${minute}:00.000Z true`);
  expect([runs, logs]).toEqual([{ a: each, b: each, c: each, d: each }, []]);
});

describe.each([
  // The clocks go from 02:00 to 03:00 at 07:00 UTC, and from 02:00 to 01:00 at 06:00 UTC.
  ['2027-03-14', '0 * * * *', ['05:00', '06:00', '07:00', '08:00']],
  ['2027-03-14', '30 2 * * *', ['07:00']],
  ['2027-11-07', '0 * * * *', ['05:00', '06:00', '07:00', '08:00']],
  ['2027-11-07', '30 1 * * *', ['05:30']],
  ['2027-11-07', '30 2 * * *', ['07:30']],
])('in New York on %s, the ticks of %s are %j', (day, expression, expected) => {
  const Billing = cronJob(expression, { timeZone: 'America/New_York' }, { catchUp: 'all' });

  test.each(['as they come', 'when they were missed'])('%s', async (when) => {
    jest.setSystemTime(Date.parse(`${day}T04:10Z`));
    const { app } = await start([Billing]);
    if (when !== 'as they come') await app.close();
    await goTo('08:10:00');
    await start([Billing]);
    await goTo('08:11:00');
    expect(ticks).toEqual(expected);
  });
});

test('a utcOffset and a single date are followed', async () => {
  const { app } = await start([cronJob('10 2 * * *', { utcOffset: 120 })]);
  await goTo('00:11:00');
  await app.close();
  const Once = cronJob(new Date('2027-01-01T00:20Z'));
  await start([Once]);
  await start([Once]);
  await goTo('05:00:00');
  expect(ticks).toEqual(['00:10', '00:20']);
});

test('a provider that has an alias runs each tick once', async () => {
  @Injectable()
  class Billing {
    @Cron('* * * * *')
    @OncePerTick('billing')
    async bill(tick: Tick) {
      note(tick);
    }
  }
  await start([Billing, { provide: 'alias', useExisting: Billing }]);
  await goTo('00:02:01');
  expect(ticks).toEqual(['00:01', '00:02']);
});

test("a job for a single date that throws runs once also with 'all', since it has no next tick", async () => {
  @Injectable()
  class Launch {
    @Cron(new Date('2027-01-01T00:01Z'))
    @OncePerTick('launch', { catchUp: 'all' })
    async announce(tick: Tick) {
      note(tick);
      if (ticks.length < 5) throw new Error('down');
    }
  }
  const { logs } = await start([Launch]);
  logs.length = 0;
  await goTo('00:10:00');
  expect([ticks, logs]).toEqual([['00:01'], [expect.stringMatching(/failed for the tick of \S+ Error: down/)]]);
});

test('a key function sees what a start-up hook has set, so two regions on one server both run each tick', async () => {
  const runs: string[] = [];
  const reportsOf = (region: string) => {
    @Injectable()
    class Reports {
      region: string | undefined;

      onModuleInit() {
        this.region = region;
      }

      @Cron('* * * * *')
      @OncePerTick(function (this: Reports) {
        return `report:${this.region}`;
      })
      async send(_: Tick, { keys }: Lock) {
        runs.push(...keys);
      }
    }
    return Reports;
  };
  await start([reportsOf('eu')]);
  await start([reportsOf('us')]);
  await goTo('00:01:01');
  expect(runs.toSorted()).toEqual(['report:eu', 'report:us']);
  await expect(start([reportsOf('eu'), reportsOf('eu')])).rejects.toThrow('has the same key as');
});

describe('through SchedulerRegistry', () => {
  test('a disabled job runs from its start() to its stop(), and makes up for a stop', async () => {
    const job = (await start([cronJob('* * * * *', { disabled: true })])).registry.getCronJob('billing');
    await goTo('00:02:30');
    job.start();
    await goTo('00:03:30');
    await job.stop();
    await goTo('00:06:30');
    expect(ticks).toEqual(['00:03']);
    job.start();
    await goTo('00:06:31');
    expect(ticks).toEqual(['00:03', '00:06']);
  });

  test('setTime applies from then on', async () => {
    const { registry } = await start([cronJob('0 * * * *', {}, { catchUp: 'all' })]);
    await goTo('00:10:30');
    registry.getCronJob('billing').setTime(new CronTime('*/2 * * * *'));
    await goTo('00:15:00');
    expect(ticks).toEqual(['00:12', '00:14']);
  });

  test('a job that has run before, is given a date and is then stopped, does not run at that date', async () => {
    const job = (await start([cronJob('* * * * *')])).registry.getCronJob('billing');
    await goTo('00:01:10');
    job.setTime(new CronTime(new Date('2027-01-01T00:05Z')));
    await job.stop();
    await goTo('00:06:00');
    job.setTime(new CronTime(new Date('2027-01-01T00:07Z')));
    job.start();
    await goTo('00:08:00');
    expect(ticks).toEqual(['00:01', '00:07']);
  });

  test('initialDelay holds back the catching up too', async () => {
    await (await start([cronJob('* * * * *')])).app.close();
    await goTo('00:02:10');
    await start([cronJob('* * * * *', { initialDelay: 20_000 })]);
    await goTo('00:02:29');
    expect(ticks).toEqual([]);
    await goTo('00:02:31');
    expect(ticks).toEqual(['00:02']);
  });

  test('fireOnTick() repeats no tick, and the log says how to run the job', async () => {
    const { registry, logs } = await start([cronJob('* * * * *')]);
    await goTo('00:01:01');
    logs.length = 0;
    await registry.getCronJob('billing').fireOnTick();
    await goTo('00:02:01');
    expect([ticks, logs]).toEqual([['00:01', '00:02'], [expect.stringMatching(/fired by hand.* call its method/)]]);
  });

  @Injectable()
  class Polling {
    @Interval('polling', 60_000)
    @OncePerTick('polling')
    async poll(tick: Tick) {
      note(tick);
    }
  }

  test('a job that is deleted runs no more', async () => {
    const { registry } = await start([cronJob('* * * * *'), Polling]);
    await goTo('00:01:10');
    registry.deleteCronJob('billing');
    registry.deleteInterval('polling');
    await goTo('00:05:00');
    expect(ticks).toEqual(['00:01', '00:01']);
  });

  test('jobs that ScheduleModule leaves out, or without it, never run', async () => {
    await start([cronJob('* * * * *'), Polling], {}, { cronJobs: false, intervals: false });
    await startApp({ strategy, snowflake: false }, { providers: [cronJob('* * * * *'), Polling] });
    await goTo('00:05:00');
    expect(ticks).toEqual([]);
  });
});

test('a decorator above or below runs under the lock, and a run has no context of the code that started its job', async () => {
  const request = new AsyncLocalStorage<string>();
  const seen: unknown[] = [];
  const Around = (): MethodDecorator => (_target, _name, descriptor: PropertyDescriptor) => {
    const original = descriptor.value;
    descriptor.value = async function (this: Billing, ...args: unknown[]) {
      await original.apply(this, args);
      seen.push([this.locks.current()?.held, request.getStore()]);
    };
  };
  @Injectable()
  class Billing {
    constructor(readonly locks: LockService) {}

    @Cron('* * * * *', { name: 'billing', disabled: true })
    @Around()
    @OncePerTick('billing')
    @Around()
    async bill() {}
  }
  const { registry } = await start([Billing]);
  request.run('an administrator', () => registry.getCronJob('billing').start());
  await goTo('00:01:01');
  expect(seen).toEqual([
    [true, undefined],
    [true, undefined],
  ]);
});

test('called by hand, the method waits for the lock, gives its result, and counts for no tick', async () => {
  @Injectable()
  class Billing {
    @Cron('* * * * *')
    @OncePerTick('billing')
    async bill(tick?: Tick, lock?: Lock) {
      note(tick!);
      return lock!.keys;
    }
  }
  const { app, locks } = await start([Billing]);
  const billing = app.get(Billing);
  const lock = await locks.acquire('billing');
  const call = billing.bill({ due: new Date('2027-01-01T00:01Z') });
  await goTo('00:00:35');
  expect(ticks).toEqual([]);
  await lock.release();
  expect(await call).toEqual(['billing']);
  await billing.bill();
  await goTo('00:01:01');
  expect(ticks).toEqual(['00:01', '00:00', '00:01']);
  await expect(billing.bill({ due: '2027' } as never)).rejects.toThrow('must be a tick, such as { due: new Date() }');
});

describe('the start is refused', () => {
  /** A class whose method has these decorators, the first on top. */
  function classWith(...decorators: Function[]): Type {
    @Injectable()
    class Reports {
      async send() {}
    }
    const descriptor = Object.getOwnPropertyDescriptor(Reports.prototype, 'send')!;
    for (const decorator of decorators.toReversed()) decorator(Reports.prototype, 'send', descriptor);
    Object.defineProperty(Reports.prototype, 'send', descriptor);
    return Reports;
  }
  const hourly = () => Cron('0 * * * *');

  test.each([
    ['@Cron', classWith(hourly(), WithLock('report'))],
    ['@Cron', classWith(WithLock('report', { onBusy: 'skip' }), hourly())],
    ['@Cron', classWith(hourly(), WithLock('report', { holdAtLeast: 0 }))],
    ['@Interval', classWith(Interval(1000), WithLock('report', { ttl: '1 min' }))],
  ])("for %s with a plain @WithLock, whatever the module's wait", async (scheduler, Reports) => {
    await expect(start([Reports], { lock: { wait: '1 min' } })).rejects.toThrow(
      new RegExp(`^@WithLock on Reports.send doesn't make its ${scheduler} job run once.* Use @OncePerTick`),
    );
  });

  test('but not for a lock with holdAtLeast, with a wait, or beside @OncePerTick', async () => {
    const { logs } = await start([
      classWith(hourly(), WithLock('a', { onBusy: 'skip', holdAtLeast: '1 min' })),
      classWith(hourly(), WithLock('b', { wait: '1 min' })),
      classWith(hourly(), OncePerTick('c'), WithLock('d')),
    ]);
    logs.length = 0;
    await goTo('01:00:01');
    expect(logs).toEqual([]);
  });

  const job = () => classWith(hourly(), OncePerTick('report'));
  test.each<[string, Provider[], DistributedOptions?]>([
    ['has no schedule', [classWith(OncePerTick('report'))]],
    ['has both @Cron and @Interval', [classWith(hourly(), Interval(1000), OncePerTick('report'))]],
    ['has both @Cron and @Timeout', [classWith(Timeout(0), hourly(), OncePerTick('report'))]],
    ['has the same key as @OncePerTick on Reports.send', [job(), job()]],
    ['has the same key as @OncePerTick on Reports.send', [job(), classWith(WhileLeader('report'))]],
    ['is transient or request-scoped', [{ provide: 'job', useClass: job(), scope: Scope.REQUEST }]],
    ['must be a whole number from 1', [classWith(Interval(Number.NaN), OncePerTick('report'))]],
    ["No strategy is named 'other'", [classWith(hourly(), OncePerTick('report', { strategy: 'other' }))]],
    ["doesn't offer ticks", [job()], { strategy: { ...memory(), offers: [] } }],
  ])('if a job %s', async (...[message, providers, options]) => {
    await expect(start(providers, options)).rejects.toThrow(message);
  });

  test.each([
    ["'latest', 'all' or false, but is true", OncePerTick('a', { catchUp: true as never })],
    ["Unknown option 'wait'", OncePerTick('a', { wait: 5 } as never)],
    ['one name with no placeholder', OncePerTick('a:{0.due}')],
    ['one name with no placeholder', OncePerTick(['a', 'b'] as never)],
  ])('as the class loads, with: %s', (message, decorator) => {
    expect(() => classWith(decorator)).toThrow(message);
  });
});

test('catchUp may be given as an environment variable has it', async () => {
  await (await start([cronJob('* * * * *')])).app.close();
  await goTo('00:02:30');
  await (await start([cronJob('* * * * *', {}, { catchUp: 'False' as never })])).app.close();
  await goTo('00:04:30');
  await start([cronJob('* * * * *', {}, { catchUp: ' ALL ' as never })]);
  await goTo('00:04:31');
  expect(ticks).toEqual(['00:03', '00:04']);
});

describe('the testing kit', () => {
  @Injectable()
  class Billing {
    during = () => {};

    @Cron('0 * * * *')
    @OncePerTick('billing')
    async bill({ due }: Tick, lock: Lock) {
      this.during();
      return `${due.toJSON()} ${lock.keys}`;
    }

    async other() {}
  }
  const due = new Date('2020-02-02T02:00Z');

  test('runs a tick under its lock, as often as it is asked to', async () => {
    const module = await Test.createTestingModule({
      imports: [DistributedTestingModule],
      providers: [Billing],
    }).compile();
    onCleanup(() => module.close());
    const [billing, kit] = [module.get(Billing), module.get(DistributedTestKit)];
    for (const _ of [1, 2]) expect(await kit.runTick(billing, 'bill', due)).toBe('2020-02-02T02:00:00.000Z billing');
    billing.during = () => kit.loseLock('billing');
    await expect(kit.runTick(billing, 'bill', due)).rejects.toThrow(LockLostError);
  });

  test('runs one on an object made with new, and refuses a method that is no job', async () => {
    const kit = new DistributedTestKit();
    const billing = bindLocks(new Billing(), kit);
    expect(await kit.runTick(billing, 'bill')).toBe('2027-01-01T00:00:30.000Z billing');
    await expect(kit.runTick(billing, 'other')).rejects.toThrow(InvalidOptionsError);
  });
});
