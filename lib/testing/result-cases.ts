import assert from 'node:assert/strict';
import { setTimeout as sleep } from 'node:timers/promises';
import { assertEndsIn, eventually, ifOffered, LONG, LONGEST, type App } from './contract-stage.js';
import type { Results, Ticket } from '../core/strategy.js';

const resultsOf = (app: App): Results => app.backend.results!;

/** Asks for the result or the lock, and gives the first answer. */
async function ask(app: App, key: string): Promise<{ ticket: Ticket; answer: 'held' | 'busy' | { found: string } }> {
  let ticket!: Ticket;
  const answer = await new Promise<'held' | 'busy' | { found: string }>((resolve, failed) => {
    ticket = resultsOf(app).request(
      { key, kind: 'exclusive', limit: 1, ttl: 10_000, queue: false },
      {
        held: () => resolve('held'),
        busy: () => resolve('busy'),
        found: (found) => resolve({ found }),
        lost: () => failed(new Error('The request was lost.')),
        failed,
      },
    );
  });
  return { ticket, answer };
}

/** The result of `key`. A lock that it gets in place of one is released. */
async function read(app: App, key: string): Promise<string | undefined> {
  const { ticket, answer } = await ask(app, key);
  await ticket.release();
  return typeof answer === 'object' ? answer.found : undefined;
}

async function store(app: App, key: string, result: string, ms: number): Promise<void> {
  const { ticket, answer } = await ask(app, key);
  assert.equal(answer, 'held');
  assert.equal(await resultsOf(app).store(ticket, result, ms, true), 'stored');
  await ticket.release();
}

/** The cases for stored results. */
export const RESULT_CASES = ifOffered('once', {
  async 'once: callers in two applications get the result of one run'(_, a, b) {
    let runs = 0;
    const handler = () => sleep(50, { run: ++runs, at: new Date(0) });
    const call = (index: number) => (index % 2 ? a : b).once('key', handler, { keep: LONG });
    for (const result of await Promise.all(Array.from({ length: 20 }, (_, index) => call(index))))
      assert.equal(`${result.run} ${result.at.getTime()}`, '1 0');
    assert.equal(await b.forget('key'), true);
    assert.equal((await call(1)).run, 2);
  },

  async 'once: a request gets the result or the lock, and never both'(_, a, b) {
    const first = await ask(a, 'key');
    assert.equal(first.answer, 'held');
    assert.equal(await b.tryAcquire('key'), null);
    const second = await ask(b, 'key');
    assert.equal(second.answer, 'busy');
    await second.ticket.release();
    assert.equal(await resultsOf(a).store(first.ticket, 'done', LONG, false), 'stored');
    assert.equal(await b.tryAcquire('key'), null, 'it released without being asked to');
    assert.equal(await read(b, 'key'), 'done', 'a result is found while the key is taken');
    await first.ticket.release();
    assert.deepEqual((await ask(b, 'key')).answer, { found: 'done' });
    assert.deepEqual(await a.inspect('key'), { holders: [], waiting: 0 });
  },

  async 'once: one step stores and hands the key on, and is safe to repeat'(_, a, b) {
    const { ticket } = await ask(a, 'key');
    const waiter = b.grant('key');
    await b.untilWaiting('key', 1);
    assert.equal(await resultsOf(a).store(ticket, 'done', LONG, true), 'stored');
    const next = await waiter;
    assert.equal(await resultsOf(b).read(next.ticket), 'done');
    assert.equal(await resultsOf(a).store(ticket, 'done', LONG, true), 'stored', 'the repeat');
    assert.equal(await resultsOf(a).store(ticket, 'other', LONG, true), 'lost');
    await ticket.release();
    assert.deepEqual(await a.tokensOf('key'), [next.token], 'the next holder keeps the key');
    assert.equal(await read(a, 'key'), 'done');
  },

  async 'once: a result outlives its lock and its application, until it is forgotten'(stage, a, b) {
    assert.equal(await resultsOf(b).expiry('key'), undefined);
    await store(a, 'key', 'done', LONG);
    await a.runtime.close();
    await b.withLock('key', () => {});
    assert.equal(await read(b, 'key'), 'done');
    assertEndsIn(await resultsOf(b).expiry('key'), LONG);
    const stranger = await stage.app({ namespace: `${stage.namespace}-other` });
    assert.equal(await read(stranger, 'key'), undefined);
    assert.equal(await resultsOf(stranger).forget('key'), false);
    assert.equal(await resultsOf(b).forget('key'), true);
    assert.equal(await resultsOf(b).forget('key'), false);
    assert.equal(await resultsOf(b).expiry('key'), undefined);
    await store(b, 'key', 'again', LONG);
  },

  async 'once: a run during which its key is forgotten stores nothing, and the next one does'(_, a, b) {
    for (const release of [false, true]) {
      const { ticket } = await (release ? ask(a, 'key') : a.grant('key'));
      assert.equal(await resultsOf(b).forget('key'), false);
      ticket.renew();
      assert.equal(await resultsOf(a).store(ticket, `old ${release}`, LONG, release), 'forgotten');
      assert.equal(await resultsOf(b).expiry('key'), undefined);
      await ticket.release();
    }
    await store(a, 'key', 'new', LONG);
  },

  async 'once: a forget does not affect a holder that reads after it'(_, a, b) {
    const { ticket } = await a.grant('key');
    await resultsOf(b).forget('key');
    assert.equal(await resultsOf(a).read(ticket), undefined);
    assert.equal(await resultsOf(a).store(ticket, 'new', LONG, false), 'stored');
    assert.equal(await resultsOf(b).forget('key'), true);
    assert.equal(await resultsOf(a).store(ticket, 'new', LONG, false), 'forgotten', 'a repeat brought it back');
  },

  async 'once: a result expires by itself, and the next one takes its place'(_, a, b) {
    const start = performance.now();
    await store(a, 'key', 'first', 300);
    await eventually('the result expires', async () => (await resultsOf(b).expiry('key')) === undefined);
    assert.ok(performance.now() - start >= 290, 'it expired early');
    assert.equal(await resultsOf(b).forget('key'), false);
    await store(b, 'key', 'second', LONGEST);
    await sleep(20);
    assert.equal(await read(a, 'key'), 'second');
    assertEndsIn(await resultsOf(a).expiry('key'), LONGEST);
  },

  async 'once: a holder whose grant is gone neither stores nor overwrites a result'(_, a, b) {
    const { ticket } = await a.grant('key', 500);
    const storeStale = (release: boolean) => resultsOf(a).store(ticket, 'stale', LONG, release);
    await sleep(600);
    // Some strategies keep a grant for as long as its connection lives.
    if ((await b.tokensOf('key')).length > 0) await ticket.release();
    assert.equal(await storeStale(false), 'lost');
    const next = await b.grant('key');
    assert.equal(await storeStale(true), 'lost');
    assert.equal(await resultsOf(b).read(next.ticket), undefined);
    assert.equal(await resultsOf(b).store(next.ticket, 'fresh', LONG, true), 'stored');
    assert.equal(await storeStale(false), 'lost');
    assert.equal(await read(b, 'key'), 'fresh');
  },

  async 'once: each key has its own result, which comes back as it was stored'(_, a, b) {
    const keys = ['key', 'KEY', 'key:result', '{key}', "'; --", 'a\0b', '\ud800', '\ud801', '😀'.repeat(512)];
    const resultOf = (key: string): string => JSON.stringify([key, key === 'key' ? 'é'.repeat(750_000) : '']);
    for (const key of keys) await store(a, key, resultOf(key), LONG);
    for (const key of keys) assert.ok((await read(b, key)) === resultOf(key), JSON.stringify(key));
  },
});
