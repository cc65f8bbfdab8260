import { execFileSync } from 'node:child_process';
import { Readable } from 'node:stream';
import { runInNewContext } from 'node:vm';
import { afterEach, expect, jest, test } from '@jest/globals';
import { Binary, Decimal128, Long, ObjectId, UUID } from 'bson';
import { Decimal } from 'decimal.js';
import fc from 'fast-check';
import { of } from 'rxjs';
import ts from 'typescript';
import { checkClasses } from '../../../lib/core/once/result-classes.js';
import { ResultCodec } from '../../../lib/core/once/stored-result.js';

afterEach(() => void jest.useRealTimers());

const codec = (classes: unknown[] = []) => new ResultCodec('key', undefined, checkClasses('classes', classes));

function replay(value: unknown, classes: unknown[] = []): any {
  const { stored, error } = codec(classes).encode(value, 1);
  if (error) throw error;
  // A server may keep it as UTF-8 text that allows no NUL.
  expect(Buffer.from(stored).toString().replaceAll('\0', '')).toBe(stored);
  return codec(classes).decode(stored);
}

test("a hook for printing, as on Prisma's rows with computed fields, is left out", () => {
  expect(replay({ name: 'Ann', [Symbol.for('nodejs.util.inspect.custom')]: () => 'Ann' })).toEqual({ name: 'Ann' });
});

test('any plain data comes back equal', () => {
  const data = fc.anything({ withBigInt: true, withDate: true, withMap: true, withSet: true, stringUnit: 'binary' });
  const valid = data.filter((value) => !Object.is((value as Date)?.getTime?.(), NaN));
  fc.assert(
    fc.property(valid, (value) => expect(replay(value)).toEqual(value)),
    { seed: 15, numRuns: 300 },
  );
});

test.each<[string, unknown]>([
  ['undefined', undefined],
  ['a property that is undefined', { note: undefined, list: [undefined] }],
  ['numbers that JSON lacks', [NaN, Infinity, -Infinity, -0, 0, 2n ** 80n]],
  ['NUL and lone surrogates', { '\0': '\ud800 \udc00' }],
  ['a buffer', { pdf: Buffer.from([0, 255, 1]) }],
  ['other binary values', [Uint8Array.of(1, 2, 3).subarray(1), Float64Array.of(0.1), BigInt64Array.of(-1n)]],
  ['an ArrayBuffer and a view', [Uint8Array.of(1, 2).buffer, new DataView(Uint8Array.of(3, 4).buffer)]],
  ['20,000 integers', Array.from({ length: 20_000 }, (_, index) => index)],
  ['a pattern', /a+/gi],
  ['a string just within the limit', 'x'.repeat(262_000)],
  ['properties named like those of every object', { constructor: 1, toJSON: 2, toString: 3 }],
])('%s comes back as it was', (_, value) => {
  expect(replay(value)).toStrictEqual(value);
});

test('a cycle, and an object that occurs twice, keep their shape', () => {
  const order: any = { lines: [] };
  order.lines.push({ order });
  order.first = order.lines[0];
  const copy = replay(order);
  expect(copy.first).toBe(copy.lines[0]);
  expect(copy.first.order).toBe(copy);
});

test("data from another realm, an object without a prototype, and a fake timer's date count as plain", () => {
  expect(replay(runInNewContext('({ at: new Date(5), tags: new Set([[1]]) })'))).toStrictEqual({
    at: new Date(5),
    tags: new Set([[1]]),
  });
  expect(replay(Object.assign(Object.create(null), { a: 1 }))).toStrictEqual({ a: 1 });
  jest.useFakeTimers({ now: 7 });
  expect(replay(new Date()).getTime()).toBe(7);
});

class Receipt {
  id = 1;
}
class Rows extends Array {}
class Deadline extends Date {}

test.each<[unknown, string]>(
  [
    [new Receipt(), 'result is an instance of Receipt, which is not in the option classes'],
    [{ order: { lines: [new Receipt()] } }, 'result.order.lines.0 is an instance of Receipt'],
    [new Map([[1, new Receipt()]]), 'an instance of Receipt'],
    [{ pay() {} }, 'result.pay is a function'],
    [[Symbol('a')], 'result.0 is a symbol'],
    [{ [Symbol('a')]: 1 }, 'a symbol as a key'],
    [Readable.from([]), 'an instance of Readable'],
    [of(1), 'an instance of Observable'],
    [(function* () {})(), 'an instance of'],
    [{ later: Promise.resolve() }, 'an instance of Promise'],
    [new Error('no'), "Error, which can't be stored or listed, because it uses the state of a built-in class"],
    [{ link: new URL('https://example.com') }, "result.link is an instance of URL, which can't be stored or listed"],
    [Object.assign(new Uint8Array(1), { name: 'a' }), 'a Uint8Array with properties of its own'],
    [Object.assign(Array(1), { total: 1 }), 'holes or named properties'],
    [new Rows(), 'an instance of Rows'],
    [new Deadline(), 'an instance of Deadline'],
    [Object.create({ inherited: 1 }), 'an instance of another object'],
    [Object.assign([1], { total: 1 }), 'holes or named properties'],
    [Array(3), 'holes or named properties'],
    [Object.assign(new Date(), { zone: 'UTC' }), 'a Date with properties of its own'],
    ['é'.repeat(140_000), 'more than 256 kB'],
    [Array(2 ** 31), 'more than 256 kB'],
    [Buffer.alloc(300_000), 'more than 256 kB'],
  ].map(([value, why]) => [why, value] as any),
)('a result is not flattened: %s', (why, value) => {
  const { stored, error } = codec().encode(value, 1);
  expect(error).toMatchObject({ code: 'RESULT_NOT_STORED', message: expect.stringContaining(why as string) });
  expect(error!.result).toBe(value);
  expect(stored.length).toBeLessThan(400);
  expect(() => codec().decode(stored)).toThrow(error!.message);
});

test('the stored text is the documented one', () => {
  const text =
    '{"version":1,"token":1,"value":[[2,[[1,2],[3,4]]],[0,"id"],[8,"7"],[0,"at"],[3,"1970-01-01T00:00:00.000Z"]]}';
  expect(codec().encode({ id: 7n, at: new Date(0) }, 1).stored).toBe(text);
  expect(codec().decode(text)).toEqual({ id: 7n, at: new Date(0) });
});

test('a property named __proto__ stays a property', () => {
  const copy = replay(JSON.parse('{"__proto__":{"admin":true}}'));
  expect(Object.keys(copy)).toEqual(['__proto__']);
  expect(copy.admin).toBeUndefined();
});

test('stored text cannot name a class to construct, or set a prototype through a key that is no string', () => {
  const constructed = jest.fn();
  Object.assign(globalThis, { Constructed: constructed });
  const read = (value: unknown): any => codec().decode(JSON.stringify({ version: 1, value }));
  expect(() => read([['Constructed', 1]])).toThrow("can't be read");
  expect(() => read([[7, { name: 'Constructed', message: 1 }]])).toThrow("can't be read");
  expect(constructed).not.toHaveBeenCalled();
  const admin = [
    [2, [[3, 4]]],
    [0, 'admin'],
    [0, true],
  ];
  expect(() => read([[2, [[1, 2]]], [0, ['__proto__']], ...admin])).toThrow("can't be read");
  expect(() => read([[2, [[1, 2]]], [1, [5]], ...admin, [0, '__proto__']])).toThrow("can't be read");
});

test.each(['', 'null', 'done', '{"version":2,"value":[[0,1]]}', '{"version":1}', '{"version":1,"value":[[1,[9]]]}'])(
  'the unreadable text %p counts as done, and the error names the remedy',
  (stored) => {
    expect(() => codec().decode(stored)).toThrow(/counts as done.*forget\(\)/);
  },
);

test('the limit is 262,144 bytes of JSON, to the byte', () => {
  const padded = (value: unknown, size: number) => [
    value,
    'x'.repeat(size - Buffer.byteLength(JSON.stringify([value, '']))),
  ];
  fc.assert(
    fc.property(fc.json({ stringUnit: 'binary' }), (json) => {
      const value = [JSON.parse(json), new Date(0)];
      expect(codec().encode(padded(value, 262_144), 1).error).toBeUndefined();
      expect(codec().encode(padded(value, 262_145), 1).why).toContain('more than 256 kB as JSON');
    }),
    { seed: 26, numRuns: 60 },
  );
});

test('huge values are refused in a process with little memory, and are never converted', () => {
  const program = `
    import { ResultCodec } from './dist/esm/core/once/stored-result.js';
    const long = 'x'.repeat(2e8);
    const values = [new Uint8Array(2e7), new ArrayBuffer(2e8), long, new Map([[long, 1]]), Array(1e6).fill('x'.repeat(1e5))];
    values.push({ ['-'.repeat(1e7)]: 1 }, 1n << 100_000_000n);
    const { String: convert } = globalThis;
    globalThis.String = (value) => (typeof value === 'bigint' ? process.exit(1) : convert(value));
    for (const value of values) console.log(new ResultCodec('key').encode(value, 1).why);`;
  const output = execFileSync(process.execPath, ['--max-old-space-size=64', '--input-type=module', '-e', program]);
  expect(String(output).match(/more than 256 kB/g)).toHaveLength(7);
});

test('a chain of relations may be of any length', () => {
  let chain: unknown = 'end';
  for (let link = 0; link < 20_000; link++) chain = { next: chain };
  let [copy, links] = [replay(chain), 0];
  for (; copy.next; copy = copy.next) links++;
  expect([copy, links]).toEqual(['end', 20_000]);
});

test('value types come back as working instances', () => {
  const Precise = Decimal.clone({ precision: 40 });
  const [id, uuid] = [new ObjectId(), new UUID()];
  const result = {
    price: new Decimal('0.1'),
    id,
    uuid,
    big: Long.fromString('9007199254740993'),
    exact: new Decimal128('1.10'),
  };
  const copy = replay(result, [Decimal, ObjectId, UUID, Long, Decimal128, Date, Buffer]);
  expect(copy.price.plus('0.2').toString()).toBe('0.3');
  expect([copy.id.equals(id), copy.id.getTimestamp(), copy.uuid.equals(uuid)]).toEqual([true, id.getTimestamp(), true]);
  expect(copy).toStrictEqual(result);
  expect(replay(new Precise(1), [Precise]).div(3).precision()).toBe(40);
  expect(() => replay(new Precise(1), [Decimal])).toThrow(/an instance of (another )?Decimal/);
  expect(() => replay(uuid, [Binary])).toThrow('an instance of UUID, which is not in the option classes');
});

test('reading an instance runs no constructor or setter, and a hidden property stays hidden', () => {
  const ran = jest.fn();
  class User {
    constructor() {
      ran();
      Object.defineProperties(this, { password: { value: 'secret' }, name: { value: 'Ada', enumerable: true } });
    }

    set name(_: string) {
      ran();
    }
  }
  const copy = replay(new User(), [User]);
  expect([copy instanceof User, copy.password, JSON.stringify(copy)]).toEqual([true, 'secret', '{"name":"Ada"}']);
  expect(ran).toHaveBeenCalledTimes(1);
});

test('a reader that does not list a stored class is told to, and is not told to run the work again', () => {
  const { stored } = codec([Receipt]).encode([new Receipt()], 1);
  expect(() => codec().decode(stored)).toThrow(/counts as done.*instance of 'Receipt'.*option classes\.$/);
});

const PRIVATE = 'class Money { #cents = 5; cents() { return this.#cents; } }';
const compiled = (source: string) =>
  runInNewContext(`${ts.transpile(source, { target: ts.ScriptTarget.ES2021 })}; Money`);

test.each<[string, unknown]>([
  ['#private members', [runInNewContext(`(${PRIVATE})`)]],
  ['#private members', [runInNewContext(`(class Euros extends (${PRIVATE}) {})`)]],
  ['#private members', [compiled(PRIVATE)]],
  ['#private members', [URL]],
  [
    'a WeakMap',
    [runInNewContext('const cents = new WeakMap(); (class Money { constructor() { cents.set(this, 5); } })')],
  ],
  ['a built-in class', [Deadline]],
  ['a built-in class', [class Declined extends Error {}]],
  ['two classes named Receipt', [Receipt, runInNewContext('(class Receipt {})')]],
  ['a circular import', [undefined]],
  ['an array of classes', Receipt],
])('a class that could not be restored is refused before any work: %s', (why, classes) => {
  expect(() => checkClasses('classes', classes)).toThrow(why);
});

test('a # in a string, or in a static member, is no private state', () => {
  const Theme = runInNewContext("(class Theme { static #made = 0; color = '#fff'; id = Theme.#made++; })");
  expect({ ...replay(new Theme(), [Theme]) }).toEqual({ color: '#fff', id: 0 });
});

test('an instance with state outside its properties is not flattened', () => {
  const cents = new WeakMap();
  class Money {
    constructor() {
      cents.set(this, 5);
    }

    toJSON() {
      return { cents: cents.get(this) };
    }
  }
  const refusal = (value: unknown) => codec([Money, Receipt]).encode(value, 1).why;
  expect(refusal(new Money())).toContain('state outside its properties');
  expect(refusal(new Proxy(new Receipt(), {}))).toContain('state outside its properties');
  expect(refusal(Object.defineProperty(new Receipt(), 'total', { get: () => 1 }))).toContain('a getter or setter');
  expect(refusal(Object.defineProperty(new Receipt(), Symbol('id'), { value: 1 }))).toContain('a symbol as a key');
  expect(refusal(Object.assign(new Receipt(), { pay: () => 1 }))).toContain('result.pay is a function');
});
