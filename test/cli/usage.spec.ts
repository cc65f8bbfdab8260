import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, test } from '@jest/globals';
import { fenceSchema } from 'nestjs-distributed/core';
import { postgresSchema } from 'nestjs-distributed/postgres';
import { freePort } from '../support/ports.js';
import { scratchFolder } from '../support/program.js';
import { cli, Command, config, json } from './command.js';

/** From Discord's documentation. */
const DISCORD_ID = '175928847299117063';

test('--help names every command with an example, and --version the version', async () => {
  const [help, ofRun, version] = await Promise.all([cli(['--help']), cli(['run', '--help']), cli(['--version'])]);
  for (const name of ['locks', 'revoke', 'result', 'forget', 'run', 'jobs', 'workers', 'id', 'check', 'sql']) {
    expect(help.stdout).toContain(`  nestjs-distributed ${name} `);
  }
  expect(ofRun.stdout).toMatch(/--wait[^]*--url[^]*Examples:[^]*75 /);
  expect(version.stdout.trim()).toBe(JSON.parse(readFileSync('package.json', 'utf8')).version);
  expect([help.status, ofRun.status, version.status]).toEqual([0, 0, 0]);
});

test.each([
  ['locks', 'Give --url or --config, or set DISTRIBUTED_URL'],
  ['lokcs', 'Did you mean locks?'],
  ['locks --password=s3cret', "unknown option '--password'"],
  ['redis://:s3cret@127.0.0.1:1', 'unknown command'],
  ['locks --url http://ann:s3cret@127.0.0.1:1', 'must begin with redis://'],
  ['locks --url redis://:s3cret/x@127.0.0.1:1', 'must look like redis://'],
  ['locks --url zookeeper://ann:s3cret%@127.0.0.1:1', 'must look like zookeeper://'],
  [`locks --config redis://:s3cret${'x'.repeat(130)}@127.0.0.1:1`, 'no such file'],
  ['locks --config x.js --url redis://127.0.0.1:1', 'cannot be used with'],
  ['locks --url redis://127.0.0.1:1 --limit 0', '--limit must be'],
  ['run key true --url redis://127.0.0.1:1', 'Put -- between'],
  ['run key --ttl 30 --url redis://127.0.0.1:1 -- true', "write '30s'"],
  ['id 12x', 'decimal digits'],
  ['sql --dialect mysql', 'belongs to "sql fence"'],
])('"%s" gets one line and the status 64, with no password', async (line, words) => {
  const { status, stdout, stderr } = await cli(line.split(' '));
  expect([status, stdout]).toEqual([64, '']);
  expect(stderr).toMatch(/^nestjs-distributed: .*\n$/);
  expect(stderr).toContain(words);
  expect(stderr).not.toContain('s3cret');
});

test('a server that is away gets one line and the status 69, with no password', async () => {
  const port = await freePort();
  const strategies = [
    `redis({ url: 'redis://:s3cret@127.0.0.1:${port}' })`,
    `postgres({ url: 'postgres://ann:s3cret@127.0.0.1:${port}/shop' })`,
    `zookeeper({ connect: '127.0.0.1:${port}', auth: { username: 'ann', password: 's3cret' } })`,
  ];
  for (const strategy of strategies) {
    const { status, stderr } = await cli([
      'locks',
      ...config(`{ strategy: ${strategy}, connect: 'background', connectTimeout: 300 }`),
    ]);
    expect(stderr).toMatch(new RegExp(`^nestjs-distributed: .*127.0.0.1:${port}.*\n$`));
    expect([status, stderr.includes('s3cret')]).toEqual([69, false]);
  }
});

describe('--config', () => {
  test.each([
    ['{ strategy: memory() }', 'exist only inside one process'],
    ['undefined', 'The default export of'],
    ['redis({ url: undefined })', 'Is its environment variable set?'],
  ])('refuses to run a command with %s', async (options, words) => {
    const { status, stdout, stderr } = await cli(['run', 'key', ...config(options), '--', 'echo', 'ran']);
    expect([status, stdout, stderr]).toEqual([64, '', expect.stringContaining(words)]);
  });

  test("reads TypeScript's CommonJS output, and ends although the module keeps a timer", async () => {
    const file = join(scratchFolder(), 'config.cjs');
    const options = "{ snowflake: { epoch: '2015-01-01' } }";
    writeFileSync(file, `exports.__esModule = true; exports.default = ${options}; setInterval(() => {}, 1000);`);
    expect(await json(['id', DISCORD_ID, '--config', file])).toMatchObject([{ date: '2016-04-30T11:18:25.796Z' }]);
  });
});

test('id explains ids with no server', async () => {
  expect(await json(['id', DISCORD_ID, ' 5 ', '--epoch', '1420070400000'])).toEqual([
    {
      id: DISCORD_ID,
      timestamp: 1462015105796,
      date: '2016-04-30T11:18:25.796Z',
      datacenterId: 1,
      workerId: 0,
      sequence: 7,
    },
    { id: '5', timestamp: 1420070400000, date: '2015-01-01T00:00:00.000Z', datacenterId: 0, workerId: 0, sequence: 5 },
  ]);
  const { stdout } = await cli(['id', `${(3 << 7) + 9}`, '--bits', '41/0/5/7']);
  expect(stdout).toMatch(/^worker +\.{41}00011\.{7} 3\nsequence +\.{46}0001001 9$/m);
});

test('id takes ids as they are pasted or piped, and explains the good ones beside a bad one', async () => {
  async function idsOf(args: string[], input: string) {
    const command = new Command(['id', '--json', ...args]);
    command.process.stdin!.end(input);
    const { status, stdout, stderr } = await command.result();
    return [status, stdout && JSON.parse(stdout).map(({ id }: { id: string }) => id), stderr];
  }
  expect(await idsOf([], `["${DISCORD_ID}",\r\n "5",6]\n`)).toEqual([0, [DISCORD_ID, '5', '6'], '']);
  expect(await idsOf(["'1',", '-', '12x', '175,928,847,299,117,063'], '2\n')).toEqual([
    64,
    ['1', '2', DISCORD_ID],
    expect.stringMatching(/^nestjs-distributed: .*12x.*\n$/),
  ]);
  expect(await idsOf([], '\n')).toEqual([64, '', expect.stringContaining('Which ids?')]);
});

test('sql prints the schema and the fence table', async () => {
  expect((await cli(['sql', '--schema', 'locks'])).stdout.trim()).toBe(postgresSchema('locks').trim());
  expect(await json(['sql', 'fence', '--dialect', 'MySQL', '--table', 'f'])).toEqual({
    sql: fenceSchema('mysql', 'f'),
  });
});
