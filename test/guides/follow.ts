import { execFile, spawn } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { connect } from 'node:net';
import { promisify } from 'node:util';
import { beforeAll, expect, test } from '@jest/globals';
import { freePort } from '../support/ports.js';
import { PostgresServer } from '../support/postgres-server.js';
import { Program, scratchFolder } from '../support/program.js';
import { RedisServer } from '../support/redis-server.js';
import { until } from '../support/time.js';
import { firstBlock, readmeExample } from './readme.js';

/** Installs packages and compiles files, by their paths under `src/`. It resolves to the program that `main.ts` became. */
export type Build = (files: Record<string, string>, packages: string[]) => Promise<string>;

/** Kills the process once a route has its serialized result, which is after the commit and before the answer. */
const CRASH = `if (process.env.CRASH) app.useGlobalInterceptors({
  intercept: (_, next) => (next.handle().subscribe((result) => {
    process.stdout.write('Unsent: ' + JSON.stringify(result) + '\\n', () => process.kill(process.pid, 'SIGKILL'));
  }), new Promise<never>(() => {})),
});`;

const listens = (port: number) =>
  new Promise((resolve) => {
    const socket = connect(port, '127.0.0.1', () => resolve(socket.destroy())).on('error', () => resolve(false));
  });

/** Runs each command of a guide's shell block, and compares its output with the comment below it, where … is any text. */
async function expectSession(page: string, port: number) {
  const cwd = scratchFolder();
  const steps = [...firstBlock(page, 'sh')!.matchAll(/^(curl .*)\n# (.*)$/gm)];
  expect(steps.length).toBeGreaterThan(0);
  for (const [, command, output] of steps) {
    const script = command!.replaceAll('localhost:3000', `127.0.0.1:${port}`);
    const { stdout } = await promisify(execFile)('sh', ['-c', script], { cwd, env: { PATH: process.env.PATH } });
    expect(stdout.trimEnd()).toMatch(new RegExp(`^${output!.replace(/[^\w…]/g, '\\$&').replaceAll('…', '.*')}$`));
  }
}

/** Follows the README and the guides word for word: today's, or those of another version that are in the folder `root`. */
export function guideCases(build: Build, root = '.') {
  const guide = (name: string) => `${root}/docs/guides/${name}.md`;
  let env: Record<string, string>;
  let database: PostgresServer;
  beforeAll(async () => {
    const [redis, postgres] = await Promise.all([RedisServer.start(), PostgresServer.start()]);
    database = postgres;
    env = { REDIS_URL: redis.url, DATABASE_URL: postgres.url };
  });

  async function start(main: string, more: Record<string, string> = {}) {
    const port = await freePort();
    const program = new Program(
      spawn(process.execPath, [main], { env: { ...env, ...more, PORT: `${port}`, NO_COLOR: '1' } }),
    );
    await until(async () => !program.running || (await listens(port)));
    expect(program.running || program.output).toBe(true);
    return { program, port };
  }

  /** Adds a guide's module to the README's application. One that has a `forRoot` of its own replaces the README's. */
  function buildGuide(name: string, strategy?: string, changeMain = (main: string) => main) {
    const page = guide(name);
    const code = firstBlock(page, 'ts')!;
    const [file, module] = [/^\/\/ src\/(.*)\.ts/.exec(code)![1], /export class (\w+Module)/.exec(code)![1]];
    const { source, install } = readmeExample(strategy, `${root}/README.md`);
    const main = code.includes('DistributedModule.forRoot')
      ? source.replace('DistributedModule.forRoot()', module!)
      : source.replace('imports: [', `$&${module}, `);
    const named = /`npm install ([^`]+)`/.exec(readFileSync(page, 'utf8'))?.[1]!.split(' ') ?? [];
    const files = { 'main.ts': `import { ${module} } from './${file}.js';\n${changeMain(main)}`, [`${file}.ts`]: code };
    return build(files, [...install.slice(1), ...named]);
  }

  test.each([undefined, 'postgres'])(
    "the README's application serves orders, with the strategy %s",
    async (strategy) => {
      const { source, install } = readmeExample(strategy, `${root}/README.md`);
      const { port } = await start(await build({ 'main.ts': source }, install.slice(1)));
      const response = await fetch(`http://127.0.0.1:${port}/orders/hat`, { method: 'POST' });
      expect(await response.json()).toEqual({ sku: 'hat', id: expect.stringMatching(/^\d{18,19}$/) });
    },
  );

  test.each(
    [['balance'], ['webhook'], ['stampede', 'redis'], ['seats', 'redis'], ['ids'], ['production']].map(
      ([name, strategy]) => ({ name: name!, strategy }),
    ),
  )('the commands of the guide $name print what it says', async ({ name, strategy }) => {
    const { port } = await start(await buildGuide(name, strategy));
    await expectSession(guide(name), port);
  });

  test('in the guide cron, each report shows in only one of two logs', async () => {
    const main = await buildGuide('cron', 'redis');
    const instances = await Promise.all([start(main), start(main)]);
    const ticks = () =>
      instances
        .flatMap(({ program }) => program.output.match(/(?<=Sending the report of )\S+Z/g) ?? [])
        .map((time) => Math.floor(Date.parse(time) / 2000));
    const before = ticks().length;
    await until(() => ticks().length >= before + 2);
    expect(new Set(ticks()).size).toBe(ticks().length);
  });

  test('in the guide leader, one of two instances relays, and the other begins when that one stops', async () => {
    const main = await buildGuide('leader', 'redis');
    const programs = (await Promise.all([start(main), start(main)])).map(({ program }) => program);
    const batches = ({ output }: Program) => output.split('Relaying a batch').length - 1;
    const leader = await until(() => programs.find((program) => batches(program) >= 2));
    const other = programs.find((program) => program !== leader)!;
    expect(batches(other)).toBe(0);
    await leader.kill('SIGTERM');
    await until(() => batches(other) > 0);
    expect(leader.output).not.toMatch(/ERROR|WARN/);
  });

  if (root !== '.') return; // The guides below are newer.

  test('in the guide retries, a retry gets the same answer from one row, though the process died after its commit', async () => {
    const main = await buildGuide('retries', 'redis', (source) => source.replace('await app.listen', `${CRASH}\n$&`));
    const dying = await start(main, { CRASH: 'yes' });
    const { port } = await start(main);
    const headers = { user: 'bob', 'idempotency-key': 'k1', 'content-type': 'application/json' };
    const pay = (port: number) =>
      fetch(`http://127.0.0.1:${port}/payments`, { method: 'POST', headers, body: '{"amount":70}' });
    await expect(pay(dying.port)).rejects.toThrow('fetch failed');
    const unsent = await until(() => /^Unsent: (.*)$/m.exec(dying.program.output)?.[1]);

    for (const replayed of [null, 'true']) {
      const answer = await pay(port);
      expect([answer.status, await answer.text(), answer.headers.get('idempotent-replayed')]).toEqual([
        201,
        unsent,
        replayed,
      ]);
    }
    expect(await database.query('SELECT id, amount FROM charges')).toEqual([JSON.parse(unsent)]);
    await expectSession('docs/guides/retries.md', port);
  });
}
