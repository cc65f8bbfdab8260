import { expect, test } from '@jest/globals';
import fc from 'fast-check';
import { postgres, postgresSchema } from 'nestjs-distributed/postgres';
import pg from 'pg';
import { fromHex, toHex } from '../../../lib/strategies/postgres/encoding.js';
import { readOptions } from '../../../lib/strategies/postgres/options.js';

const url = 'postgres://app:s3cret@db/shop';
const pem = '-----BEGIN CERTIFICATE-----';

test.each<[object | string, RegExp]>([
  [{ host: 'db', grace: 'soon' }, /grace in postgres/],
  [{}, /needs an address/],
  [url, /must be an object.*\{ url/],
  [{ url: undefined }, /url in postgres\(\) is undefined\. Is its environment variable set\?/],
  [{ host: undefined, port: 5432 }, /host in postgres\(\) is undefined/],
  [{ url: ' ' }, /isn't empty/],
  [{ url: `"${url}"` }, /url in postgres\(\) begins with a quotation mark/],
  [{ uri: url }, /Unknown option 'uri'/],
  [{ url: 'app:s3cret@db/shop' }, /must look like postgres:\/\//],
  [{ url: 'redis://:s3cret@db' }, /must look like postgres:\/\//],
  [{ url: 'postgres:///shop' }, /must look like postgres:\/\//],
  [{ url: 'postgres://app:s3cret@one,two/shop' }, /one host/],
  [{ url: 'postgres://app:12/s3cret@db/shop' }, /percent-encoded/],
  [{ url: 'postgres://app:12?s3cret@db/shop' }, /percent-encoded/],
  [{ url: 'postgres://app:12#s3cret@db/shop' }, /percent-encoded/],
  [{ url: 'postgres://app:s3cret%@db/shop' }, /percent-encoded/],
  [{ url: `${url}?ssl=false` }, /sslmode=disable/],
  [{ url, listen: 's3cret' }, /listen in postgres\(\) must look like/],
  [{ url, host: 'other' }, /both url and host/],
  [{ url, database: 'other' }, /both url and database/],
  [{ url, password: 's3cret2' }, /both url and password/],
  [{ url, port: 5433 }, /both url and port/],
  [{ url: `${url}?sslmode=require`, ssl: false }, /both url and ssl/],
  [{ url: `${url}?sslmode=disable`, ssl: { ca: pem } }, /both url and ssl/],
  [{ url: `${url}?sslmode=no-verify`, ssl: { ca: pem } }, /both url and ssl/],
  [{ url: `${url}?sslmode=verify-full`, ssl: 'no-verify' }, /both url and ssl/],
  [{ url: `${url}?sslrootcert=ca.pem`, ssl: { ca: pem } }, /both url and ssl/],
  [{ host: url }, /no scheme or port/],
  [{ host: 'db:5432' }, /no scheme or port/],
  [{ host: 'db', port: 'five' }, /port in postgres\(\) must be a whole number/],
  [{ host: 'db', password: 1234 }, /put it in quotes/],
  [{ host: 'db', ssl: 'maybe' }, /'true' or 'false' or 'no-verify'/],
  [{ url, ssl: { ca: '/etc/ca.pem' } }, /ca of ssl in postgres\(\) must be the content of a PEM file/],
  [{ url, ssl: { key: 's3cret' } }, /key of ssl in postgres\(\) must be the content of a PEM file/],
  [{ url, migrate: 'no' }, /migrate in postgres\(\) must be 'true' or 'false'/],
  [{ url, schema: 'a"; DROP TABLE b; --' }, /letters, digits/],
  [{ url, schema: 'pg_locks' }, /not begin with 'pg_'/],
])('%j is refused at once, with the cause and no password', (options, message) => {
  const make = () => postgres(options as object);
  expect(make).toThrow(expect.objectContaining({ code: 'OPTIONS_INVALID', message: expect.stringMatching(message) }));
  expect(make).not.toThrow(/s3cret/);
});

test("options are read as a configuration file gives them, and a pool's own are left out", () => {
  const pool = { max: 20, statement_timeout: 100, query_timeout: 100 };
  const given = { host: ' db ', port: '5433', ssl: 'False', user: 'app', database: undefined, ...pool };
  const { commands, schema, migrate } = readOptions({ ...given, schema: ' Locks ', migrate: 'FALSE' });
  expect(commands.config).toEqual({ host: 'db', port: 5433, ssl: false, user: 'app' });
  expect([schema, migrate]).toEqual(['Locks', false]);
});

test.each([
  'postgresql://app@[::1]:5432/shop?sslmode=verify-full',
  'postgres://app:p%2Fss@/shop?host=/run/postgresql',
  'postgres:///shop?host=/run/postgresql',
  'postgres://db/shop?user=app@tenant',
])('%s reaches pg as it is', (href) => {
  expect(readOptions({ url: ` ${href}\n` }).commands.config).toEqual({ connectionString: href });
});

test('a space in the URL leaves the escapes in its password intact', () => {
  const { config } = readOptions({ url: 'postgres://app:a b%2Fc@db/shop?application_name=my shop' }).commands;
  expect(new pg.Client(config)).toMatchObject({
    password: 'a b/c',
    connectionParameters: { application_name: 'my shop' },
  });
});

test.each<[string, object, unknown]>([
  ['?sslmode=require', { rejectUnauthorized: false }, { rejectUnauthorized: false }],
  ['?sslmode=verify-full', { ca: pem }, { ca: pem }],
  ['?ssl=no-verify', { cert: pem }, { cert: pem, rejectUnauthorized: false }],
])('%s and the ssl %j agree, and both reach pg', (query, ssl, expected) => {
  expect(new pg.Client(readOptions({ url: url + query, ssl }).commands.config).ssl).toEqual(expected);
});

test("a client's key still reaches pg after the app's own pool has hidden it", () => {
  const { ssl } = new pg.Client({ ssl: { key: pem } });
  expect(readOptions({ url: `${url}?ssl=true`, ssl }).commands.config.ssl).toEqual({ key: pem });
});

test('options that repeat what the URL says are accepted', () => {
  const parts = { host: 'db', port: '5432', user: 'app', password: 's3cret', database: 'shop', ssl: 'false' };
  const { config } = readOptions({ url: `${url}?sslmode=disable`, ...parts }).commands;
  expect(new pg.Client(config)).toMatchObject({ ...parts, port: 5432, ssl: false });
});

test('postgresSchema refuses a name that could become SQL', () => {
  expect(() => postgresSchema("a'$$")).toThrow(/letters, digits/);
});

test('any text comes back from its hex digits, lone surrogates included', () => {
  const unit = fc.oneof(fc.integer({ min: 0, max: 0xffff }), fc.integer({ min: 0xd7f0, max: 0xe00f }));
  const text = fc.array(unit).map((units) => String.fromCharCode(...units));
  fc.assert(fc.property(text, (each) => /^[\da-f]*$/.test(toHex(each)) && fromHex(toHex(each)) === each));
});
