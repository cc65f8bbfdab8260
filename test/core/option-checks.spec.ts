import { describe, expect, test } from '@jest/globals';
import { duration, flag, integer, longDuration, optionsOf, show } from '../../lib/core/option-checks.js';

describe('a duration', () => {
  test.each([30_000, '30000', ' 30000\r\n', '30s', '30 s', '30S', ' 30s ', '0.5 min', '30 Seconds'])(
    '%j is 30 s',
    (value) => {
      expect(duration('ttl', value, 500)).toBe(30_000);
    },
  );

  test.each([NaN, -1, '', ' ', 'soon', '1,5s', null, {}, true, Infinity, '25d'])('%p is refused by name', (value) => {
    expect(() => duration('ttl', value, 500)).toThrow(/^ttl must be /);
  });

  test('given in seconds gets the fix', () => {
    expect(() => duration('ttl', '30', 500)).toThrow("for seconds write '30s'");
  });

  test.each(['1M', ' 3 M '])('%j is refused where it could mean months', (value) => {
    expect(() => longDuration('keep', value)).toThrow(/^keep must be in a clear unit, such as '30d' or '30 min'/);
    expect([duration('ttl', '1M', 500), longDuration('keep', '1m'), longDuration('keep', '5MS')]).toEqual([
      60_000, 60_000, 5,
    ]);
  });

  test('may be endless where that is allowed', () => {
    expect([duration('wait', Infinity, 0, true), duration('wait', 'Infinity', 0, true)]).toEqual([Infinity, Infinity]);
  });
});

test('numbers and flags may come from environment variables', () => {
  expect([integer('n', ' 3 ', 0, 31), flag('f', 'False'), flag('f', ' true')]).toEqual([3, false, true]);
  for (const value of ['', '3.5', '0x3', 32, null]) expect(() => integer('n', value, 0, 31)).toThrow('from 0 to 31');
});

test('a message shows no password and stays on one line', () => {
  expect(show('redis://:hunter2@host')).not.toContain('hunter2');
  expect(show({ password: 'hunter2' })).not.toContain('hunter2');
  expect(show(`a\n${'b'.repeat(100)}\nc`)).not.toContain('\n');
  expect(() => optionsOf('redis()', { pasword: 'hunter2' }, ['password'])).toThrow(
    "Unknown option 'pasword' in redis(). The options are: password.",
  );
});

test('a bare value in place of options is refused with an example', () => {
  expect(() => optionsOf('redis()', 'redis://host', ['url', 'client'])).toThrow('Name each option, as in { url: … }.');
});
