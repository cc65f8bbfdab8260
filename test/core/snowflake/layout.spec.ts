import { describe, expect, it } from '@jest/globals';
import fc from 'fast-check';
import { InvalidIdError, InvalidOptionsError, snowflakePresets } from 'nestjs-distributed';
import { Layout } from '../../../lib/core/snowflake/layout.js';
import { predictableIds } from '../../../lib/testing/test-ids.js';
import { snowflakeSettings } from '../../../lib/core/snowflake/snowflake.options.js';

const serviceOf = (options?: unknown) => predictableIds(snowflakeSettings(options)).service;
const EPOCH = 1514736000000;

describe('parse', () => {
  it.each([
    [undefined, '129681030499676160', new Date(EPOCH + 30918367028).toISOString(), 5, 3, 0],
    [snowflakePresets.twitter, '1050118621198921728', '2018-10-10T20:19:24.211Z', 10, 27, 0],
    [snowflakePresets.discord, '175928847299117063', '2016-04-30T11:18:25.796Z', 1, 0, 7],
  ])('decodes a published id (%#)', (options, id, time, datacenterId, workerId, sequence) => {
    const fields = { timestamp: Date.parse(time), date: new Date(time), datacenterId, workerId, sequence };
    expect([serviceOf(options).parse(id), serviceOf(options).parse(BigInt(id))]).toEqual([fields, fields]);
  });

  it('takes safe integers, padded strings and both ends of the layout', () => {
    const service = serviceOf();
    expect(service.parse(Number.MAX_SAFE_INTEGER)).toEqual(service.parse('00009007199254740991'));
    expect(service.parse(0).timestamp).toBe(EPOCH);
    expect(service.parse('9223372036854775807')).toMatchObject({ timestamp: EPOCH + 2 ** 41 - 1, sequence: 4095 });
  });

  const strings = [
    '',
    ' 1',
    '1\n',
    '+1',
    '-1',
    '1.0',
    '1e3',
    '0x10',
    '1n',
    '١٢',
    '9223372036854775808',
    '9'.repeat(1e6),
  ];
  const others = [-1, -1n, 2n ** 63n, 1.5, NaN, Infinity, 2 ** 53, null, undefined, true, {}, ['1'], Symbol('1')];
  it.each([...strings, ...others].map((value) => [value]))('refuses what is no id (%#)', (value: any) => {
    expect(() => serviceOf().parse(value)).toThrow(InvalidIdError);
    expect(() => serviceOf().explain(value)).toThrow(/^.{1,250}$/);
  });

  it('says that a large number may have been rounded', () => {
    expect(() => serviceOf().parse(Number('129681030499676161'))).toThrow('may have lost digits');
  });

  it('refuses an id that is wider than the layout, or later than any date', () => {
    expect(() => serviceOf(snowflakePresets.safeInteger).parse(2n ** 53n)).toThrow('from 0 to 9007199254740991');
    const endless = serviceOf({ bits: { timestamp: 63, datacenter: 0, worker: 0, sequence: 0 } });
    expect(() => endless.parse(2n ** 62n)).toThrow(InvalidIdError);
  });

  it('gives back the fields of any id in any layout', () => {
    const field = (max: number) =>
      fc.nat(max).chain((bits) => fc.bigInt(0n, 2n ** BigInt(bits) - 1n).map((value) => ({ bits, value })));
    const fields = fc
      .tuple(field(50), field(20), field(20), field(40))
      .filter((all) => all.reduce((sum, { bits }) => sum + bits, 0) <= 63);
    const property = fc.property(fields, (all) => {
      const [timestamp, datacenter, worker, sequence] = all.map(({ bits }) => bits) as [number, number, number, number];
      const layout = new Layout(EPOCH, { timestamp, datacenter, worker, sequence });
      const id = all.reduce((high, { bits, value }) => (high << BigInt(bits)) + value, 0n);
      const parsed = layout.decompose(layout.read(String(id)));
      expect([parsed.timestamp - EPOCH, parsed.datacenterId, parsed.workerId, parsed.sequence]).toEqual(
        all.map(({ value }) => Number(value)),
      );
      const slot = parsed.datacenterId * 2 ** worker + parsed.workerId;
      expect(layout.compose(parsed.timestamp, slot) + BigInt(parsed.sequence)).toBe(id);
    });
    fc.assert(property, { seed: 4, numRuns: 500 });
  });
});

describe('explain', () => {
  it('draws each field in its columns, with its value', () => {
    expect(serviceOf().explain('129681030499676160').split('\n')).toEqual([
      'id         000000111001100101110000011010111001101000010100011000000000000 129681030499676160',
      'timestamp  00000011100110010111000001101011100110100...................... 30918367028 ms after the epoch: 2018-12-24T12:26:07.028Z',
      'datacenter .........................................00101................. 5',
      'worker     ..............................................00011............ 3',
      'sequence   ...................................................000000000000 0',
    ]);
  });

  it('leaves out a field without bits', () => {
    expect(serviceOf(snowflakePresets.safeInteger).explain(129)).not.toContain('datacenter');
  });
});

describe('minIdAt and maxIdAt', () => {
  const service = serviceOf(snowflakePresets.twitter);
  const time = Date.parse('2018-10-10T20:19:24.211Z');

  it.each([time, new Date(time), '2018-10-10T22:19:24.211+02:00'])('enclose the millisecond %s exactly', (date) => {
    const [min, max] = [service.minIdAt(date), service.maxIdAt(date)];
    expect(service.parse(min)).toMatchObject({ timestamp: time, datacenterId: 0, workerId: 0, sequence: 0 });
    expect(service.parse(max)).toMatchObject({ timestamp: time, datacenterId: 31, workerId: 31, sequence: 4095 });
  });

  it('cover the whole layout for dates beyond its ends', () => {
    expect([service.minIdAt(new Date(0)), service.maxIdAt('9999-12-31')]).toEqual(['0', '9223372036854775807']);
  });

  it('refuse a date that no id can bound, or that is no date', () => {
    expect(() => service.maxIdAt(new Date(0))).toThrow('at or after the epoch, 2010-11-04T01:42:54.657Z');
    expect(() => service.minIdAt('9999-12-31')).toThrow("within the layout's time");
    expect(() => service.minIdAt(new Date(NaN))).toThrow('but is Invalid Date');
    expect(() => service.minIdAt(1539202764)).toThrow('not seconds');
  });
});

describe('the options', () => {
  it.each([[undefined], [{}], [true], [{ workerId: undefined, bits: { worker: undefined } }]])(
    'have defaults for %j',
    (options) => {
      expect(snowflakeSettings(options)).toMatchObject({
        enabled: true,
        layout: { epoch: EPOCH, bits: { timestamp: 41, datacenter: 5, worker: 5, sequence: 12 } },
        pool: { first: 0, count: 1024 },
        lease: 10_000,
        onClockRollback: 'continue',
      });
    },
  );

  it('are read as environment variables give them', () => {
    const options = {
      datacenterId: '2',
      workerId: ' 3 ',
      lease: '5 S',
      onClockRollback: 'Throw',
      bits: { worker: '4' },
    };
    expect(snowflakeSettings(options)).toMatchObject({
      pool: { first: 35, count: 1 },
      lease: 5000,
      onClockRollback: 'throw',
    });
    expect(snowflakeSettings(' False ').enabled).toBe(false);
  });

  it.each([
    1704067200000,
    '1704067200000',
    new Date(1704067200000),
    '2024-01-01',
    ' 2024-01-01t00:00:00z ',
    '2024-01-01 01:00+01:00',
    '2023-12-31T19:00:00.000-0500',
  ])('take the epoch %j', (epoch) => {
    expect(snowflakeSettings({ epoch }).layout.epoch).toBe(1704067200000);
  });

  it('take the Unix epoch', () => {
    expect(snowflakeSettings({ epoch: 0, bits: { timestamp: 43, sequence: 10 } }).layout.epoch).toBe(0);
  });

  it.each([
    [null, 'snowflake must be an object, but is null'],
    [{ worker: 1 }, "Unknown option 'worker' in snowflake"],
    [{ workerId: 32 }, 'snowflake.workerId must be a whole number from 0 to 31, but is 32'],
    [{ workerId: '' }, 'snowflake.workerId must be'],
    [{ workerId: NaN }, 'but is NaN'],
    [{ workerId: null }, 'but is null'],
    [{ datacenterId: -1 }, 'snowflake.datacenterId must be a whole number from 0 to 31'],
    [{ datacenterId: 1, bits: { datacenter: 0 } }, 'from 0 to 0'],
    [{ bits: { worker: 10 } }, 'total 68 (timestamp 41, datacenter 5, worker 10, sequence 12)'],
    [{ bits: { timestamp: 42 } }, 'must total 63 or fewer'],
    [{ bits: { sequence: -1 } }, 'snowflake.bits.sequence must be'],
    [{ bits: { node: 1 } }, "Unknown option 'node' in snowflake.bits"],
    [{ bits: { timestamp: 30 } }, 'ran out on 2018-01-13'],
    [{ bits: { timestamp: 0 } }, 'ran out'],
    [{ epoch: 1514736000 }, 'not seconds (write 1514736000000)'],
    [{ epoch: '1514736000' }, 'not seconds'],
    [{ epoch: 1e8 }, 'not seconds'],
    [{ epoch: 1e11 }, 'not seconds'],
    [{ epoch: Date.now() + 3_600_000 }, 'not the future'],
    [{ epoch: 1514736000000000 }, 'not the future'],
    [{ epoch: Number.MAX_SAFE_INTEGER }, 'not the future'],
    [{ epoch: -1 }, 'in 1970 or later'],
    [{ epoch: '2024-01-01T00:00:00' }, 'a time with its zone'],
    [{ epoch: '2023-02-30' }, 'a real date'],
    [{ epoch: '2023-13-01' }, 'a real date'],
    [{ epoch: '2024' }, 'an ISO date'],
    [{ epoch: '01/02/2024' }, 'an ISO date'],
    [{ epoch: 1.5 }, 'Unix milliseconds'],
    [
      { lease: 10 },
      "snowflake.lease must be at least 1000 ms (a bare number is milliseconds: for seconds write '10s')",
    ],
    [{ onClockRollback: 'wait' }, "'continue' or 'throw'"],
  ])('refuse a bad value and name the cause (%#)', (options, message) => {
    expect(() => snowflakeSettings(options)).toThrow(InvalidOptionsError);
    expect(() => snowflakeSettings(options)).toThrow(message);
  });
});
