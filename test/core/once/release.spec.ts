import { resolve } from 'node:path';
import { beforeAll, expect, test } from '@jest/globals';
import { Decimal } from 'decimal.js';
import fc from 'fast-check';
import { checkClasses } from '../../../lib/core/once/result-classes.js';
import { Emitted } from '../../../lib/core/once/result-items.js';
import { ResultCodec } from '../../../lib/core/once/stored-result.js';
import { keyAndPartsMaker } from '../../../lib/nest/decorators/key-template.js';
import { buildRelease } from '../../chaos/builds.js';

let released: Pick<ResultCodec, 'encode' | 'decode'>;
beforeAll(async () => {
  const module = await import(resolve(buildRelease(), 'dist/esm/core/once/stored-result.js'));
  released = {
    encode: (value) => module.encodeResult('key', value, 'hash'),
    decode: (stored) => module.decodeResult('key', stored, 'hash'),
  };
});

const codecFor = (...args: string[]) =>
  new ResultCodec('key', 'hash', checkClasses('classes', [Decimal]), keyAndPartsMaker('pay:{0}:{1}')(args).parts);
const ours = codecFor('acme', 'x:k');

test("the release and today's code read each other's plain results", () => {
  const data = fc.anything({ withBigInt: true, withMap: true, withSet: true, stringUnit: 'binary' });
  fc.assert(
    fc.property(data, (any) => {
      const value: unknown[] = [any, new Date(5), /a/g, Buffer.of(1), NaN, -0, 0, undefined];
      value.push(value);
      expect(released.decode(ours.encode(value, 1).stored)).toEqual(value);
      expect(ours.decode(released.encode(value, 1).stored)).toEqual(value);
    }),
    { seed: 26, numRuns: 200 },
  );
});

test.each([{ price: new Decimal(1) }, [Uint8Array.of(1)], new Emitted([1])].map((value) => ({ value })))(
  'for the release, $value counts as done and is not misread',
  ({ value }) => {
    expect(() => released.decode(ours.encode(value, 1).stored)).toThrow("counts as done, but its result can't be read");
  },
);

test("the release's result goes to only one of the ways to fill its key", () => {
  const { stored } = released.encode('paid', 1);
  expect(ours.decode(stored)).toBe('paid');
  expect(() => codecFor('acme:x', 'k').decode(stored)).toThrow('was not given that result');
});
