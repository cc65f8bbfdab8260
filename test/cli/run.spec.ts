import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { beforeAll, expect, test } from '@jest/globals';
import { redis } from 'nestjs-distributed/redis';
import { onCleanup } from '../support/cleanup.js';
import { scratchFolder } from '../support/program.js';
import { Proxy } from '../support/proxy.js';
import { RedisServer } from '../support/redis-server.js';
import { until } from '../support/time.js';
import { application, cli, Command, config } from './command.js';

let server: RedisServer;
let locks: Awaited<ReturnType<typeof application>>['locks'];

beforeAll(async () => {
  server = await RedisServer.start();
  ({ locks } = await application({ strategy: redis({ url: server.url }), lock: { wait: '30s' } }));
});

const start = (...args: string[]) => new Command(['run', ...args], { DISTRIBUTED_URL: server.url });
const untilWaiting = (key: string, count: number) => until(async () => (await locks.inspect(key)).waiting === count);

function isRunning(pid: number) {
  try {
    return !/\) [ZX] /.test(readFileSync(`/proc/${pid}/stat`, 'utf8'));
  } catch {
    return false;
  }
}

/** Runs a command with three descendants. `next` resolves to those that still run when the key reaches its next holder. */
async function startFamily(key: string, manner: string, ...flags: string[]) {
  const file = join(scratchFolder(), 'log');
  writeFileSync(file, '');
  const members = () => [...new Set(readFileSync(file, 'utf8').match(/^\S+ \d+$/gm))];
  const pidOf = (member: string) => Number(member.split(' ')[1]);
  const running = () => members().filter((member) => isRunning(pidOf(member)));
  onCleanup(() => running().forEach((member) => process.kill(pidOf(member), 'SIGKILL')));
  const wrapper = start(key, ...flags, '--', process.execPath, 'build/test/fixtures/process-family.js', file, manner);
  await until(() => members().length === 4);
  const next = locks.withLock(key, running);
  if (manner !== 'leave') await untilWaiting(key, 1);
  return { wrapper, next };
}

test('passes arguments, input, output and the status through as they are, with no shell', async () => {
  const args = ['$HOME; echo *', '', '--wait', '--json', '--', '-h', 'a b\n"c"'];
  const script =
    'console.log(JSON.stringify(process.argv.slice(1))); console.error(fs.readFileSync(0, "utf8")); process.exit(3)';
  const wrapper = start('plain', '--', process.execPath, '-e', script, '--', ...args);
  wrapper.process.stdin!.end('input');
  expect(await wrapper.result()).toEqual({ status: 3, stdout: `${JSON.stringify(args)}\n`, stderr: 'input\n' });
  expect(await locks.inspect('plain')).toEqual({ holders: [], waiting: 0 });
});

test('ten that start together take turns, so a migration runs once', async () => {
  const folder = scratchFolder();
  const migrate =
    'cd "$0"; mkdir running || exit 9; test -e done || { sleep 0.2; echo migrated; touch done; }; rmdir running';
  const lock = await locks.acquire('migrations');
  const pods = Array.from({ length: 10 }, () =>
    start('migrations', '--wait', '1min', '--', 'sh', '-c', migrate, folder),
  );
  await untilWaiting('migrations', 10);
  await lock.release();
  const results = await Promise.all(pods.map((pod) => pod.result()));
  expect(results.map(({ status }) => status)).toEqual(Array(10).fill(0));
  expect(results.map(({ stdout }) => stdout).join('')).toBe('migrated\n');
  expect(await server.admin.keys('*workers*')).toEqual([]);
});

test('a busy key gives 75, and a signal ends the wait, neither running the command', async () => {
  await locks.acquire('busy');
  const busy = await start('busy', '--wait', '0', '--', 'echo', 'ran').result();
  expect(busy).toEqual({ status: 75, stdout: '', stderr: expect.stringContaining("Someone else holds 'busy'") });
  const waiter = start('busy', '--wait', 'infinity', '--', 'echo', 'ran');
  await untilWaiting('busy', 1);
  waiter.process.kill('SIGINT');
  expect(await waiter.result()).toEqual({ status: 130, stdout: '', stderr: '' });
  expect((await locks.inspect('busy')).waiting).toBe(0);
});

test.each([
  ['no-such-program', 127, 'Check its name and PATH'],
  ['echo ran', 127, 'each argument apart'],
  ['./package.json', 126, 'chmod'],
  ['./package.json/x', 126, 'Check its name'],
])("%s can't be started, which gives %i and frees the key", async (program, status, remedy) => {
  const stderr = expect.stringMatching(`^nestjs-distributed: Could not start .*${remedy}.*\n$`);
  expect(await start('missing', '--', program).result()).toEqual({ status, stdout: '', stderr });
  expect((await locks.inspect('missing')).holders).toEqual([]);
});

test('a script with Windows line endings is not said to be missing', async () => {
  const script = join(scratchFolder(), 'migrate.sh');
  writeFileSync(script, '#!/bin/sh\r\necho ran\r\n', { mode: 0o755 });
  const stderr = expect.stringContaining('Windows line ending');
  expect(await start('script', '--', script).result()).toEqual({ status: 127, stdout: '', stderr });
});

test('passes each signal on once, and keeps the key while the command cleans up', async () => {
  const script = `for (const name of ['SIGUSR2', 'SIGTERM']) process.on(name, () => console.log(name));
    process.stdin.on('data', () => process.exit(5)); console.log('ready')`;
  const wrapper = start('signals', '--', process.execPath, '-e', script);
  await until(() => wrapper.stdout === 'ready\n');
  wrapper.process.kill('SIGTSTP');
  for (const signal of ['SIGUSR2', 'SIGTERM'] as const) {
    wrapper.process.kill(signal);
    await until(() => wrapper.stdout.includes(signal));
  }
  expect(await locks.tryAcquire('signals')).toBeNull();
  wrapper.process.stdin!.end('go');
  expect(await wrapper.result()).toEqual({ status: 5, stdout: 'ready\nSIGUSR2\nSIGTERM\n', stderr: '' });
});

test('told to stop, it ends the command and its children before the key passes on', async () => {
  const { wrapper, next } = await startFamily('stopped', 'plain');
  wrapper.process.kill('SIGTERM');
  expect([await next, await wrapper.exited]).toEqual([[], 143]);
});

test('those that ignore the signal are killed after shutdownTimeout, before the key passes on', async () => {
  const flags = config(`{ strategy: redis({ url: '${server.url}' }), shutdownTimeout: 300, lock: { maxHold: 1 } }`);
  const { wrapper, next } = await startFamily('stubborn', 'stubborn', ...flags);
  wrapper.process.kill('SIGTERM');
  expect([await next, await wrapper.exited]).toEqual([[], 137]);
});

test('a child with a session and an environment of its own is killed too, after its parent has ended', async () => {
  const flags = config(`{ strategy: redis({ url: '${server.url}' }), shutdownTimeout: 300 }`);
  const { wrapper, next } = await startFamily('orphans', 'stubborn-children', ...flags);
  wrapper.process.kill('SIGTERM');
  expect([await next, await wrapper.exited]).toEqual([[], 143]);
});

test('what the command leaves running is ended before the key passes on', async () => {
  const { wrapper, next } = await startFamily('left', 'leave');
  expect([await next, await wrapper.exited]).toEqual([[], 0]);
});

test('revoked, it ends the command and its children before the key passes on', async () => {
  const { wrapper, next } = await startFamily('revoked', 'stubborn');
  expect((await cli(['revoke', 'revoked', '--url', server.url])).status).toBe(0);
  expect(await next).toEqual([]);
  expect(await wrapper.result()).toMatchObject({
    status: 70,
    stderr: expect.stringMatching(/revoked[^]*part of its work/),
  });
});

test('when its renewals get no answer, it ends the command and its children before the key passes on', async () => {
  const proxy = await Proxy.start(server.port);
  const { wrapper, next } = await startFamily('cut-off', 'plain', '--url', proxy.url, '--ttl', '3s');
  proxy.drop('replies');
  expect([await next, await wrapper.exited]).toEqual([[], 70]);
});

test('after kill -9, the command and its children end before the key passes on', async () => {
  const { wrapper, next } = await startFamily('killed', 'stubborn', '--ttl', '2s');
  await wrapper.kill('SIGKILL');
  expect(await next).toEqual([]);
});

test('after kill -9 of its whole process group, what the command has left running ends too', async () => {
  const script = "trap '' TERM; sleep 600 & echo $! $PPID";
  const wrapper = new Command(['run', 'group', '--', 'sh', '-c', script], { DISTRIBUTED_URL: server.url }, true);
  const pids = (await until(() => wrapper.stdout)).split(' ').map(Number);
  onCleanup(() => pids.filter(isRunning).forEach((pid) => process.kill(pid, 'SIGKILL')));
  expect(pids.map(isRunning)).toEqual([true, true]);
  process.kill(-wrapper.process.pid!, 'SIGKILL');
  await until(() => !pids.some(isRunning));
});

test('its guard ignores the signals of a service manager, and if the guard is killed, so is the command', async () => {
  const wrapper = start('guard', '--', 'sh', '-c', 'echo $$ $PPID; read line; echo $line; sleep 600');
  const [command, guard] = (await until(() => wrapper.stdout)).split(' ').map(Number) as [number, number];
  for (const signal of ['SIGTERM', 'SIGUSR1']) process.kill(guard, signal);
  wrapper.process.stdin!.write('unharmed\n');
  await until(() => wrapper.stdout.includes('unharmed'));
  expect([isRunning(guard), wrapper.stderr]).toEqual([true, '']);
  process.kill(guard, 'SIGKILL');
  expect(await wrapper.result()).toMatchObject({ status: 137, stderr: expect.stringContaining('part of its work') });
  expect([isRunning(command), await locks.inspect('guard')]).toEqual([false, { holders: [], waiting: 0 }]);
});

test.each([35, 64, 11])('a command that signal %i kills gives 128 more than that', async (signal) => {
  expect(await start('signal', '--', 'sh', '-c', `ulimit -c 0; kill -${signal} $$`).exited).toBe(128 + signal);
});
