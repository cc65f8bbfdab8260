// Made-up histories: for each rule, one that keeps it and the nearest ones that don't.
import { describe, expect, test } from '@jest/globals';
import {
  EXCUSES,
  type Entry,
  type Event,
  type Excuse,
  type Happening,
  type Question,
  type Waiver,
} from '../history.js';
import { BEAT } from '../lanes.js';
import { timeline } from '../timeline.js';
import { check } from './check.js';

const LEASE = 100;

const event = (at: number, by: string, happening: Happening): Event => ({ at, by, ...happening });
const read = (by: string, at: number, held: boolean | undefined, aborted: boolean) =>
  event(at, by, { type: 'read', call: 1, held, aborted });
const settle = (by: string, at: number, outcome: string) =>
  event(at, by, { type: 'settle', call: 1, lane: 'lane', outcome, left: at });

/** Unless it is given one, its token is its time. */
const enter = (by: string, at: number, entry: Partial<Entry> = {}) =>
  event(at, by, { type: 'enter', call: 1, asked: at - 1, kind: 'exclusive', limit: 1, tokens: { key: at }, ...entry });

const hold = (by: string, from: number, to: number, entry?: Partial<Entry>) => [
  enter(by, from, entry),
  settle(by, to, 'ok'),
];

const fault = (from: number, to: number, ...waives: Waiver[]) => [
  event(from, 'runner', { type: 'fault', fault: from, name: 'restart', target: 'servers', waives, excuses: EXCUSES }),
  event(to, 'runner', { type: 'heal', fault: from }),
];

const ids = (by: string, at: number, first: number, count: number) =>
  event(at, by, { type: 'ids', slot: 0, runs: [[`${2n ** 60n + BigInt(first)}`, count]] });
const reserve = (by: string, at: number) => event(at, by, { type: 'reserve', slot: 0, asked: at - 1 });

type Part = Event | Event[];

const historyOf = (...parts: Part[]) =>
  [
    event(0, 'runner', { type: 'begin', lease: LEASE, recovery: 200, grace: 40, workers: ['a', 'b'], lanes: ['lane'] }),
    ...parts.flat(),
  ].sort((a, b) => a.at - b.at);

/** The rules that are broken. Those that are counted apart are in brackets. */
function verdict(...parts: Part[]) {
  const { violations, waived } = check(historyOf(...parts));
  return [...violations.map(({ rule }) => rule), ...waived.map(({ rule }) => `(${rule})`)];
}

const cases = (table: Record<string, [expected: string[], ...history: Part[]]>) =>
  test.each(Object.entries(table))('%s', (_, [expected, ...history]) => expect(verdict(...history)).toEqual(expected));

describe('exclusion', () => {
  const shared = { kind: 'shared' } as const;
  const two = { kind: 'limited', limit: 2 } as const;
  const lost = (by: string, at: number) => [read(by, at, false, true), settle(by, at, 'LOCK_LOST')];

  cases({
    'holders may follow each other': [[], hold('a', 10, 20), hold('b', 21, 30)],
    'holders of different keys may overlap': [[], hold('a', 10, 20), hold('b', 15, 30, { tokens: { other: 1 } })],
    'two successes may not overlap': [['exclusion'], hold('a', 10, 20), hold('b', 19, 30)],
    'each key of a call counts': [['exclusion'], hold('a', 10, 20), hold('b', 19, 30, { tokens: { x: 1, key: 19 } })],
    'a holder that was told in time may still run': [
      [],
      [enter('a', 10), read('a', 12, true, false), ...lost('a', 25)],
      hold('b', 15, 30),
    ],
    'held may not be true once a rival is in': [
      ['exclusion'],
      [enter('a', 10), read('a', 16, true, false), ...lost('a', 25)],
      hold('b', 15, 30),
    ],
    'nor may the signal be quiet': [['exclusion'], enter('a', 10), read('a', 16, undefined, false), hold('b', 15, 30)],
    'a killed holder believes no longer': [[], enter('a', 10), read('a', 12, true, false), hold('b', 15, 30)],
    'readers may overlap': [[], hold('a', 10, 20, shared), hold('b', 11, 20, shared), hold('c', 12, 20, shared)],
    'a writer may not join a reader': [['exclusion'], hold('a', 10, 20, shared), hold('b', 15, 30)],
    'a limit admits that many': [[], hold('a', 10, 20, two), hold('b', 11, 30, two), hold('c', 21, 30, two)],
    'and no more': [['exclusion'], hold('a', 10, 20, two), hold('b', 11, 30, two), hold('c', 19, 30, two)],
    'holdAtLeast keeps the key after the handler': [['exclusion'], hold('a', 10, 12, { keep: 50 }), hold('b', 40, 45)],
    'but no longer than it says': [[], hold('a', 10, 12, { keep: 50 }), hold('b', 61, 65)],
  });

  describe('when a server forgets its locks', () => {
    const forgets = fault(20, 30, 'exclusion');
    const confirmed = { confirmed: true };

    cases({
      'an overlap is counted apart': [['(exclusion)'], forgets, hold('a', 10, 50), hold('b', 40, 60)],
      'unless it lasts beyond a lease': [
        ['exclusion', '(exclusion)'],
        forgets,
        hold('a', 10, 31 + LEASE),
        hold('b', 40, 200),
      ],
      'or began before the fault': [['exclusion'], forgets, hold('a', 10, 50), hold('b', 15, 60)],
      'or both asked after it': [['exclusion'], forgets, hold('a', 35, 50), hold('b', 40, 60)],
      'or the grant was confirmed by replicas': [
        ['exclusion'],
        forgets,
        hold('a', 10, 50, confirmed),
        hold('b', 40, 60, confirmed),
      ],
      'another fault excuses nothing': [['exclusion'], fault(20, 30, 'ids'), hold('a', 10, 50), hold('b', 40, 60)],
    });
  });
});

describe('losses', () => {
  const lost = [enter('a', 10), read('a', 20, false, true)];

  cases({
    'a loss shows in held, the signal and the outcome': [[], lost, settle('a', 30, 'LOCK_LOST')],
    'it is never a success': [['losses'], lost, settle('a', 30, 'ok')],
    'it aborts the signal': [['losses'], enter('a', 10), read('a', 20, false, false)],
    'it is final': [['losses'], lost, read('a', 25, true, true)],
    'no fault excuses hiding it': [['losses'], fault(5, 40, 'exclusion', 'tokens'), lost, settle('a', 30, 'ok')],
  });
});

describe('tokens', () => {
  const token = (key: number, entry?: Partial<Entry>) => ({ tokens: { key }, ...entry });
  const reader = { kind: 'shared', asked: 5 } as const;
  const falling = [hold('a', 10, 15, token(7)), hold('b', 40, 50, token(6))].flat();

  cases({
    'they may not fall': [['tokens'], falling],
    'nor for a waiter that asked early': [
      ['tokens'],
      hold('a', 10, 15, token(7)),
      hold('b', 40, 50, token(6, { asked: 5 })),
    ],
    'they may not repeat': [['tokens'], hold('a', 10, 20, token(7, reader)), hold('b', 11, 20, token(7, reader))],
    'they are safe integers': [['tokens'], hold('a', 10, 20, token(2 ** 53))],
    'readers that asked together may begin in any order': [
      [],
      hold('a', 10, 20, token(7, reader)),
      hold('b', 11, 20, token(6, reader)),
    ],
    'a server that forgets its locks must still raise them': [['tokens'], fault(20, 30, 'exclusion'), falling],
    'a restart that the manual allows for is counted apart': [['(tokens)'], fault(20, 30, 'tokens'), falling],
    'and from there they must grow again': [['tokens'], fault(2, 3, 'tokens'), falling],
  });
});

describe('ids', () => {
  const owner = [reserve('a', 10), ids('a', 15, 0, 20)];
  const newcomer = [reserve('b', 50), ids('b', 55, 19, 20)];

  cases({
    'ranges may touch': [[], owner, ids('b', 55, 20, 20)],
    'one id in common is a repeat': [['ids'], owner, newcomer],
    "an application's ids may not go back": [['ids'], ids('a', 10, 100, 5), ids('a', 20, 0, 5)],
    'a repeat is counted apart if the mark was lost': [['(ids)'], fault(20, 30, 'ids'), owner, newcomer],
    'but not once its owner has written it back': [['ids'], fault(20, 30, 'ids'), owner, reserve('a', 40), newcomer],
    'nor if the loss came before the owner': [['ids'], fault(2, 3, 'ids'), owner, newcomer],
    'nor if it came after the newcomer': [['ids'], fault(52, 53, 'ids'), owner, newcomer],
  });
});

describe('progress', () => {
  const round = [event(10, 'runner', { type: 'calm' }), event(90, 'runner', { type: 'judged' })];
  const a = [...hold('a', 20, 30), ids('a', 20, 0, 1)];

  cases({
    'every worker resumes both locks and ids': [[], round, a, hold('b.2', 40, 50), ids('b.2', 40, 1, 1)],
    'locks alone are not enough': [['progress'], round, a, hold('b', 40, 50)],
    'a failed call is no work': [
      ['progress'],
      round,
      a,
      [enter('b', 40), settle('b', 50, 'LOCK_LOST'), ids('b', 40, 1, 1)],
    ],
    'nor is a lock from before': [['progress'], round, a, hold('b', 5, 15), ids('b', 40, 1, 1)],
  });

  test('the time to recover is that of the last worker', () => {
    expect(check(historyOf(round, a, hold('b', 40, 50), ids('b', 40, 1, 1))).recoveries).toEqual([40]);
  });
});

const ask = (by: string, at: number, question: Partial<Question> = {}) =>
  event(at, by, { type: 'ask', call: 1, lane: 'lane', keys: ['key'], ...question });
/** A call that never began. */
const refused = (by: string, from: number, to: number, outcome = 'LOCK_TIMEOUT', question?: Partial<Question>) => [
  ask(by, from, question),
  settle(by, to, outcome),
];
const served = (by: string, from: number, to: number, question?: Partial<Question>) => [
  ask(by, from - 1, question),
  ...hold(by, from, to),
];
const trouble = (target: string, from: number, to: number, excuses: readonly Excuse[] = EXCUSES, lanes?: string[]) => [
  event(from, 'runner', { type: 'fault', fault: from, name: 'trouble', target, waives: [], excuses, lanes }),
  event(to, 'runner', { type: 'heal', fault: from }),
];
const stall = (by: string, from: number, to: number) => event(to, by, { type: 'stall', from, atOnce: to - from });

describe('free keys', () => {
  const flagged = ['free keys'];
  const skip = refused('a', 5000, 5005, 'skipped');
  const shared = { shared: true };
  const second = (events: Event[]) => events.map((each) => ({ ...each, call: 2 }));

  cases({
    'a key that nobody wants may not be skipped': [flagged, skip],
    'nor time out': [flagged, refused('a', 5000, 5200)],
    'a holder explains it': [[], skip, served('b', 4000, 6000)],
    'but not one of another key': [flagged, skip, served('b', 4000, 6000, { keys: ['other'] })],
    'nor one that has long gone': [flagged, skip, served('b', 3000, 4000)],
    'a waiter that may be ahead explains it': [[], skip, refused('b', 4990, 5100, 'cancelled')],
    'so does a release in flight': [[], skip, served('b', 4000, 4900)],
    "but not the caller's own": [flagged, skip, second(served('a', 4000, 4900))],
    'holdAtLeast explains it': [[], skip, served('b', 3000, 4000, { keep: 1000 })],
    "so does a dead caller's lease": [[], skip, ask('b', 3000, { ttl: 1000 })],
    'until it has run out': [flagged, skip, ask('b', 2000, { ttl: 1000 })],
    'a release may be stuck in an outage': [[], skip, served('b', 3000, 4000), trouble('b', 3900, 4500)],
    'readers are no obstacle to a reader': [
      flagged,
      refused('a', 5000, 5005, 'skipped', shared),
      served('b', 4000, 6000, shared),
    ],
    "the caller's own pause is no excuse": [flagged, skip, trouble('a', 4000, 6000, ['losses', 'delays'])],
  });

  describe('for a waiter', () => {
    const waiter = refused('a', 1000, 4000);
    const early = served('b', 900, 1100);

    cases({
      'the key may not stand free for seconds': [flagged, waiter, early],
      'a lost wake-up may cost a second': [[], waiter, served('b', 900, 2900)],
      'a healthy waiter ahead explains nothing': [flagged, waiter, early, refused('c', 950, 4100, 'cancelled')],
      'a frozen one does': [[], waiter, early, refused('c', 950, 4100, 'cancelled'), stall('c', 1000, 3000)],
      'so does one that waits for a further key': [
        [],
        waiter,
        refused('c', 950, 4100, 'cancelled', { keys: ['key', 'other'] }),
      ],
      'its own pause takes up its wait': [[], waiter, early, trouble('a', 2000, 3000, ['delays'])],
    });
  });
});

describe('outages', () => {
  const told = refused('a', 1000, 1100, 'BACKEND_UNAVAILABLE');

  cases({
    'a healthy server is not unavailable': [['outages'], told],
    'a fault on the servers explains it': [[], told, trouble('servers', 1050, 2000)],
    'so does one on the caller': [[], told, trouble('a', 500, 1010)],
    'but not one on another worker': [['outages'], told, trouble('b', 500, 2000)],
    'nor an everyday one': [['outages'], told, trouble('a', 500, 2000, ['losses', 'delays'])],
    'reconnecting takes a while': [[], told, trouble('a', 500, 850)],
    'but not for ever': [['outages'], told, trouble('a', 500, 750)],
    'a starved caller is excused': [[], told, stall('a', 900, 1090)],
    'so is everyone if the proxies or servers are starved': [[], told, stall('runner', 900, 1090)],
  });
});

describe('ticks', () => {
  const tick = { lane: 'tick' };
  const skips = (by: string) => refused(by, 1000, 1010, 'skipped', tick);

  cases({
    'one runs and the others skip': [[], skips('a'), served('b', 1001, 1020, tick)],
    'they may not all give way to each other': [['ticks'], skips('a'), skips('b')],
    'unless one was cut off': [[], skips('a'), skips('b'), trouble('b', 900, 1100)],
    'or died with the key': [[], skips('a'), ask('b', 1000, tick)],
  });
});

describe('bystanders', () => {
  const loses = (question?: Partial<Question>) => [
    ask('a', 9, question),
    enter('a', 10),
    settle('a', 900, 'LOCK_LOST'),
  ];

  cases({
    'a healthy holder keeps its lock': [['bystanders'], loses()],
    'also under overload': [['bystanders'], loses(), trouble('a', 5, 1000, ['refusals', 'delays'])],
    'overload may not keep it from changing its lease': [
      ['bystanders'],
      [ask('a', 9), enter('a', 10), settle('a', 900, 'BACKEND_UNAVAILABLE')],
      trouble('a', 5, 1000, ['refusals', 'delays']),
    ],
    'trouble with the results may cost only the calls of once': [
      ['bystanders'],
      loses(),
      trouble('servers', 5, 1000, EXCUSES, ['once']),
    ],
    'and those it may': [[], loses({ lane: 'once' }), trouble('servers', 5, 1000, EXCUSES, ['once'])],
    'a pause may cost it': [[], loses(), trouble('a', 100, 800, ['losses'])],
    'so may maxHold': [[], loses({ maxHold: 60 })],
    'and a revocation': [[], loses(), refused('b', 500, 950, 'ok', { lane: 'revoke' })],
  });
});

describe('the grace', () => {
  const loss = fault(20, 30, 'exclusion', 'ids').map((each) => ({ ...each, withinGrace: true }));
  const overlap = [loss, hold('a', 10, 90), hold('b', 80, 95)].flat();
  const owner = [reserve('a', 10), ids('a', 15, 0, 20)];
  const newcomer = [reserve('b', 80), ids('b', 85, 19, 20)];
  const livesOn = event(500, 'a', { type: 'log', message: '' });
  const loses = (question: Partial<Question>) => [ask('a', 9, question), enter('a', 10), settle('a', 90, 'LOCK_LOST')];

  cases({
    'a loss of data excuses no overlap': [['exclusion'], overlap],
    'unless the holder was cut off': [['(exclusion)'], overlap, trouble('a', 25, 35)],
    'or the server was': [['(exclusion)'], overlap, trouble('servers', 35, 45)],
    'or the holder was starved for half of the grace': [
      ['(exclusion)'],
      overlap,
      stall('a', 30, 42),
      stall('a', 50, 62),
    ],
    'a shorter delay is no excuse, however often it is reported': [
      ['exclusion'],
      overlap,
      stall('a', 30, 42),
      stall('runner', 31, 43),
    ],
    'nor is trouble after the grace': [['exclusion'], overlap, trouble('a', 71, 200)],
    "nor the rival's": [['exclusion'], overlap, trouble('b', 25, 35)],
    'nor an overload': [['exclusion'], overlap, trouble('a', 5, 90, ['refusals', 'delays'])],
    'nobody puts a lease back': [['(exclusion)'], loss, enter('a', 10, { keep: 90 }), hold('b', 80, 95)],
    'it excuses no repeated id': [['ids'], loss, owner, newcomer, livesOn],
    'unless the owner had died': [['(ids)'], loss, owner, newcomer],
    'or was cut off': [['(ids)'], loss, owner, newcomer, livesOn, trouble('a', 25, 35)],
    'a lock whose ttl allows it is kept': [['bystanders'], loss, loses({ ttl: 1000 })],
    'also through a short stall': [['bystanders'], loss, loses({ ttl: 1000 }), stall('a', 30, 40)],
    'one with a short ttl may be lost': [[], loss, loses({ ttl: 300 })],
    'and so may one whose holder missed the grace': [[], loss, loses({ ttl: 1000 }), stall('a', 30, 60)],
  });
});

describe('revocations and leases', () => {
  const revoke = refused('c', 20, 30, 'ok', { lane: 'revoke' });
  const notRevoked = [ask('a', 9), ...hold('a', 10, 40), ...refused('c', 20, 30, 'NOT_REVOKED', { lane: 'revoke' })];
  const lease = enter('a', 10, { keep: 50 });
  const kept = (until: number) => event(15, 'a', { type: 'kept', call: 1, until });

  cases({
    'a revoked holder may not believe afterwards': [['losses'], revoke, hold('a', 10, 40)],
    'a later holder may': [[], revoke, hold('a', 25, 40)],
    'a revocation may not be refused': [['crashes'], notRevoked],
    'a revocation excuses no overlap': [['exclusion'], revoke, hold('a', 10, 28), hold('b', 25, 40)],
    'but frees a lease at once': [[], revoke, lease, hold('b', 25, 40)],
    'an extended lease excludes for longer': [['exclusion'], lease, kept(200), hold('b', 100, 110)],
    'an ended one no longer': [[], lease, kept(15), hold('b', 20, 30)],
  });
});

describe('results', () => {
  const once = { keepResult: 100 };
  const given = (by: string, at: number, outcome: string, result: string) =>
    event(at, by, { type: 'settle', call: 1, lane: 'once', outcome, left: at, result });
  const runs = (by: string, at: number) => [ask(by, at - 1, once), enter(by, at), given(by, at + 5, 'ok', `${by}#1`)];
  const replay = (result: string) => [ask('c', 20, once), given('c', 25, 'replayed', result)];
  const forget = (from: number, to: number) => refused('d', from, to, 'ok', { lane: 'forget' });

  cases({
    'a result is replayed, and in time replaced': [[], runs('a', 10), replay('a#1'), runs('b', 115)],
    'but not within its keep': [['results'], runs('a', 10), runs('b', 100)],
    'also if its runner died, once it has been given': [
      ['results'],
      [ask('a', 9, once), enter('a', 10)],
      replay('a#1'),
      runs('b', 100),
    ],
    'a run that gave no result may be repeated': [[], ask('a', 9, once), enter('a', 10), runs('b', 100)],
    'or once it was forgotten': [[], runs('a', 10), forget(50, 60), runs('b', 100)],
    'a forgotten result is not given out': [['results'], runs('a', 10), forget(12, 18), replay('a#1')],
    'unless the call came before the forget had ended': [[], runs('a', 10), forget(12, 22), replay('a#1')],
    'a result comes from a run': [['results'], replay('x#1')],
    'one that the server lost is counted apart': [
      ['(results)'],
      runs('a', 10),
      fault(20, 30, 'exclusion'),
      runs('b', 100),
    ],
  });
});

describe('calls that nobody awaits', () => {
  const caller = [ask('a', 9), ...hold('a', 10, 20, { kind: 'shared' })];
  const unawaited = (at: number) => [
    ask('a', 12, { call: 2, patient: true, startedBy: 1 }),
    enter('a', at, { call: 2, kind: 'shared' }),
  ];

  cases({
    "one begins after its caller's handler": [[], caller, unawaited(21)],
    'not beside it, even where the lock admits both': [['unawaited calls'], caller, unawaited(15)],
    'and it never gives up': [
      ['unawaited calls'],
      fault(1, 50),
      refused('a', 10, 20, 'LOCK_TIMEOUT', { patient: true }),
    ],
  });
});

describe('jobs', () => {
  const run = (by: string, at: number, tick: number, outcome = 'ok') => [
    ask(by, at - 1, { due: tick * BEAT }),
    enter(by, at),
    settle(by, at + 5, outcome),
  ];
  const livesOn = event(500, 'a', { type: 'log', message: '' });
  const owed = (tick: number) => event(600, 'runner', { type: 'owed', due: tick * BEAT });

  cases({
    'ticks follow each other': [[], run('a', 10, 1), run('b', 20, 2), owed(2)],
    'none is skipped': [['jobs'], run('a', 10, 1), run('b', 20, 3)],
    'nor one whose run threw': [['jobs'], run('a', 10, 1, 'cancelled'), run('b', 20, 2)],
    'nor the last': [['jobs'], run('a', 10, 1), owed(2)],
    'none comes after a later one': [['jobs'], run('a', 10, 2), run('b', 20, 1)],
    'two runs may not overlap': [['exclusion'], run('a', 10, 1), run('b', 12, 2)],
    'a completed tick is not repeated': [['jobs'], run('a', 10, 1), livesOn, run('b', 20, 1)],
    'unless its runner died': [[], run('a', 10, 1), run('b', 20, 1)],
    'or lost its lock': [[], run('a', 10, 1), event(400, 'a', { type: 'lost', call: 1 }), run('b', 20, 1)],
    'one that threw is': [[], run('a', 10, 1, 'cancelled'), livesOn, run('b', 20, 1)],
    'a record that the server lost is counted apart': [
      ['(jobs)'],
      run('a', 10, 1),
      fault(16, 18, 'exclusion'),
      run('b', 20, 3),
    ],
  });
});

describe('money', () => {
  const transfer = { id: 7, payer: 1, payee: 2, amount: 10, receipt: 'first' };
  const books = (balances: number[], ...transfers: (typeof transfer)[]) =>
    event(90, 'runner', {
      type: 'books',
      accounts: balances.map((balance, at) => ({ id: at + 1, balance })),
      transfers,
    });
  const paid = event(10, 'a', { type: 'paid', id: 7, receipt: 'first' });

  cases({
    'the balances follow from the ledger': [[], paid, books([990, 1010], transfer)],
    'no update is lost, whatever a server loses': [['money'], fault(1, 50, 'exclusion'), books([990, 1000], transfer)],
    'no transfer is booked twice': [['money'], books([980, 1020], transfer, transfer)],
    'a receipt is for a transfer that was booked': [['money'], paid, books([1000, 1000])],
    'and is that of its row': [['money'], paid, books([990, 1010], { ...transfer, receipt: 'second' })],
  });
});

describe('endings', () => {
  cases({
    'a documented error is allowed': [[], settle('a', 10, 'BACKEND_UNAVAILABLE')],
    'any other is not': [['crashes'], settle('a', 10, 'TypeError: undefined is not a function')],
    'a process may not die unasked': [['crashes'], event(10, 'runner', { type: 'crash', message: 'SIGSEGV' })],
    'nothing may be left behind': [['leftovers'], event(10, 'runner', { type: 'leftover', message: 'lock:key' })],
  });
});

test('a timeline has the faults before a violation and the calls in it, and no bystander', () => {
  const history = historyOf(
    fault(2000, 2500),
    [enter('a', 1000), read('a', 1500, true, false), read('a', 3250, true, false)],
    hold('b', 3000, 3500),
    hold('c', 100, 200),
  );
  expect(timeline(check(history).violations[0]!, history).split('\n')).toEqual([
    'the rule "exclusion" is broken. a#1 and b#1 had the key "key" at once.',
    '   -2.000  a       #1 enters, exclusive, with {"key":1000}',
    '   -1.000  runner  fault 2000 on servers: restart',
    '   -0.500  runner  fault 2000 is over',
    '    0.000  b       #1 enters, exclusive, with {"key":3000}',
    '    0.250  a       #1 reads held: true, aborted: false',
    '    0.500  b       #1 ends: ok',
  ]);
});
