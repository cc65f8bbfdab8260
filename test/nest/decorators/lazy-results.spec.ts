import { Readable, Stream } from 'node:stream';
import { describe, expect, test } from '@jest/globals';
import { Injectable, StreamableFile } from '@nestjs/common';
import { LockService, memory, WithLock } from 'nestjs-distributed';
import { startApp } from '../../support/app.js';
import { until } from '../../support/time.js';

@Injectable()
class Exports {
  constructor(private readonly locks: LockService) {}

  @WithLock('export')
  async *pages() {
    for (const page of [1, 2]) yield `${page} ${this.locks.current()?.held}`;
  }
}

async function start() {
  const { app, locks } = await startApp({ strategy: memory() }, { providers: [Exports] });
  const taken = async () => (await locks.inspect('export')).holders.length > 0;
  return { locks, exports: app.get(Exports), taken };
}

test('a decorated async generator asks for its lock at the first read, and holds it to the end', async () => {
  const { exports, taken } = await start();
  const pages = exports.pages();
  expect(await taken()).toBe(false);
  const seen = [];
  for await (const page of pages) seen.push([page, await taken()]);
  expect(seen).toEqual([
    ['1 true', true],
    ['2 true', true],
  ]);
  expect(await taken()).toBe(false);
});

test('a generator that cannot wait for a lock is refused when its class loads', () => {
  expect(() => {
    class Sync {
      @(WithLock('export') as any)
      *pages() {}
    }
    return Sync;
  }).toThrow('Make it an async generator');
});

function* counting(step: () => void) {
  for (;;) yield (step(), 'page');
}
async function* countingLater(step: () => void) {
  yield* counting(step);
}
const readable = (step: () => void) => Readable.from(countingLater(step), { highWaterMark: 1 });
/** Like a stream of the `readable-stream` package, which has its own copy of Node's class. */
const lookalike = (step: () => void): Readable =>
  Object.setPrototypeOf(
    readable(step),
    Object.create(Stream.prototype, Object.getOwnPropertyDescriptors(Readable.prototype)),
  );

describe.each<[string, (step: () => void) => unknown]>([
  ['a generator', counting],
  ['an async generator', countingLater],
  ['a Readable', readable],
  ['a StreamableFile', (step) => new StreamableFile(readable(step))],
  ["another package's Readable", lookalike],
  ["a StreamableFile of another package's Readable", (step) => new StreamableFile(lookalike(step))],
  ['a web stream', (step) => new ReadableStream({ pull: (to) => (step(), to.enqueue('page')) }, { highWaterMark: 0 })],
])('a result that is %s', (_, make) => {
  async function open(options = {}) {
    const started = await start();
    const steps: boolean[] = [];
    const result: any = await started.locks.withLock('export', (lock) => make(() => steps.push(lock.held)), options);
    const source = result.getStream?.() ?? result;
    const iterator = (source[Symbol.asyncIterator] ?? source[Symbol.iterator]).call(source);
    return { ...started, steps, iterator, next: async () => iterator.next() };
  }

  test('does all its work under the lock, which ends when its reader leaves', async () => {
    const { iterator, next, steps, taken } = await open();
    for (let count = 0; count < 3; count++) expect([(await next()).value, await taken()]).toEqual(['page', true]);
    await iterator.return();
    await until(async () => !(await taken()));
    expect(new Set(steps)).toEqual(new Set([true]));
  });

  test('fails its reader and does no more work once the lock is lost', async () => {
    const { locks, next, steps } = await open();
    await next();
    await locks.revoke('export');
    await expect(next()).rejects.toMatchObject({ code: 'LOCK_LOST', keys: ['export'] });
    expect(steps).not.toContain(false);
  });

  test('gives the lock up if nobody reads for one ttl, and tells a late reader so', async () => {
    const { next, steps, taken } = await open({ ttl: 500 });
    await until(async () => !(await taken()));
    await expect(next()).rejects.toMatchObject({ code: 'LOCK_LOST' });
    expect(steps).toEqual([]);
  });
});

test('a cursor, whose reading cannot be followed, is refused with a remedy, and its lock is freed', async () => {
  const { locks, taken } = await start();
  class Cursor {
    async *[Symbol.asyncIterator]() {}
  }
  await expect(locks.withLock('export', () => new Cursor())).rejects.toThrow(/has run.*yield\* it from an async/);
  expect(await taken()).toBe(false);
  expect(await locks.withLock('export', () => ({ cursor: new Cursor() }))).toEqual({ cursor: expect.any(Cursor) });
});

test('a key is not made from a number that may have been rounded', async () => {
  @Injectable()
  class Orders {
    @WithLock('order:{0}')
    async pay(_id: unknown) {
      return 'paid';
    }
  }
  const { app } = await startApp({ strategy: memory() }, { providers: [Orders] });
  const orders = app.get(Orders);
  await expect(orders.pay(2 ** 53)).rejects.toThrow(/\{0\} in the lock key 'order:\{0\}'.*rounded.*as a string/);
  for (const id of [2 ** 53 - 1, 2n ** 60n, '1152921504606846976']) expect(await orders.pay(id)).toBe('paid');
});
