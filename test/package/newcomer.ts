import { once } from 'node:events';
import { createRequire } from 'node:module';
import { beforeAll, describe, expect, test } from '@jest/globals';
import { Redis } from 'ioredis';
import { readmeExample } from '../guides/readme.js';
import { onCleanup } from '../support/cleanup.js';
import { freePort } from '../support/ports.js';
import { RedisServer } from '../support/redis-server.js';
import { until } from '../support/time.js';
import { attempt, start, type Env } from './commands.js';
import type { NestApp } from './nest-app.js';

const ts = createRequire(import.meta.url)('typescript');

type Edit = [from: string | RegExp, to: string];

/** The README's example on Redis, with changes that must apply. */
function example(...edits: Edit[]) {
  return edits.reduce((source, [from, to]) => {
    expect(source).toMatch(from);
    return source.replace(from, to);
  }, readmeExample('redis').source);
}

const lockOptions = (options: string): Edit => [/@WithLock\('[^']*'/, `$&, ${options}`];
const NO_MODULE: Edit = [/imports: \[.*/, ''];
const NO_IDS: Edit = [/constructor\(.*/, ''];

/** Follows only the README in a fresh application, and makes the usual mistakes on the way. */
export function newcomerCases(getApp: () => NestApp) {
  describe('a new user', () => {
    let server: RedisServer;
    let admin: Redis;
    const login = (password = 'right-s3cret') => ({ REDIS_URL: server.url.replace('//', `//:${password}@`) });

    beforeAll(async () => {
      server = await RedisServer.start('--requirepass', 'right-s3cret');
      admin = new Redis(login().REDIS_URL);
      onCleanup(() => admin.disconnect());
    });

    /** Skips the type check, as SWC does, so that what the compiler would refuse reaches the package. */
    function transpile(source: string) {
      const compilerOptions = {
        ...JSON.parse(getApp().read('tsconfig.json')).compilerOptions,
        module: 'esnext',
        sourceMap: false,
      };
      getApp().write('dist/main.js', ts.transpileModule(source, { compilerOptions }).outputText);
    }

    async function serve(env: Env = login()) {
      const port = await freePort();
      const program = start(getApp().folder, ['node', 'dist/main.js'], { ...env, PORT: `${port}` });
      const url = `http://127.0.0.1:${port}`;
      await until(async () => !program.running || (await fetch(url)).text());
      expect(program.running || program.output).toBe(true);
      return { program, order: (sku: string) => fetch(`${url}/orders/${sku}`, { method: 'POST' }) };
    }

    function expectOneMessage(output: string, message: RegExp) {
      expect(output.match(/^(.* ERROR .*|\w*Error: .*)$/gm)).toHaveLength(1);
      expect(output).toMatch(message);
      expect(output).not.toContain('s3cret');
    }

    async function expectNoStart(edits: Edit[], env: Env, message: RegExp) {
      transpile(example(...edits));
      const { status, output } = await attempt(getApp().folder, ['node', 'dist/main.js'], { ...env, PORT: '0' });
      expectOneMessage(output, message);
      expect(status).toBe(1);
    }

    test('who installed no driver is told which', () =>
      expectNoStart([], login(), /ioredis package: run "npm install ioredis"/));

    test("gets a locked route on Redis from the README's command and example", async () => {
      await getApp().npm(readmeExample('redis').install);
      getApp().write('src/main.ts', example());
      await getApp().run(['npm', 'run', 'build']);
      const { program, order } = await serve();
      expect(await (await order('a')).json()).toEqual({ sku: 'a', id: expect.stringMatching(/^\d{18,19}$/) });

      await admin.set('lock:stock:a', 'another holder');
      const waiting = order('a');
      await until(() => admin.exists('{lock:stock:a}:queue'));
      expect((await order('b')).status).toBe(201);
      expect((await waiting).status).toBe(409);
      await admin.del('lock:stock:a');
      expect((await order('a')).status).toBe(201);

      const closed = once(program.process, 'close');
      await program.kill('SIGTERM');
      await closed;
      expect(await admin.keys('*lock*')).toEqual([]);
      const { '-1': _layouts, ...slots } = await admin.hgetall('{snowflake}:workers');
      expect(Object.values(slots)).toEqual([expect.not.stringContaining('owner')]);
      expect(program.output.match(/WARN.*|ERROR|s3cret/g)).toEqual([
        expect.stringContaining("Calls are timing out on the lock 'stock:a'"),
      ]);
    });

    test.each<[string, Edit[], RegExp]>([
      ['imported no module', [NO_MODULE], /add DistributedModule\.forRoot\(\) to the imports/],
      [
        'imported no module, and only locks',
        [NO_MODULE, NO_IDS],
        /ERROR .*add DistributedModule\.forRoot\(\) to the imports/,
      ],
      [
        'listed a service in providers',
        [[NO_MODULE[0], 'providers: [SnowflakeService],']],
        /ERROR .*add DistributedModule\.forRoot/,
      ],
      [
        'left out forRoot',
        [[/DistributedModule\.forRoot\(.*\)/, 'DistributedModule']],
        /ERROR .*import DistributedModule\.forRoot\(\)/,
      ],
      [
        "misspelt a lock's option",
        [lockOptions('{ tll: 5000 }')],
        /Unknown option 'tll' in @WithLock on OrdersController\.place.* ttl,/,
      ],
      ["misspelt the module's option", [['strategy:', 'stratgy:']], /Unknown option 'stratgy' .* strategy,/],
      ["misspelt the strategy's option", [['url:', 'uri:']], /Unknown option 'uri' in redis\(\).* url,/],
      ['passed the URL in place of the options', [[/\{ url: (\S+) \}/, '$1']], /Error: redis\(\) .*\{ url/],
      [
        'gave a ttl in seconds',
        [lockOptions('{ ttl: 30 }')],
        /ttl in @WithLock on OrdersController\.place .*write '30s'/,
      ],
      ['named an argument in a placeholder', [['stock:{0}', 'stock:{sku}']], /placeholder '\{sku\}'.* write \{0\}/],
    ])('who %s is told the cause and the fix at start-up', (_, edits, message) =>
      expectNoStart(edits, login(), message),
    );

    test.each<[string, () => Env, RegExp]>([
      ['is unset', () => ({}), /url in redis\(\) is undefined\. Is its environment variable set\?/],
      ['is empty', () => ({ REDIS_URL: '' }), /url in redis\(\) must be a string that isn't empty/],
      [
        'lacks its scheme',
        () => ({ REDIS_URL: login().REDIS_URL.slice('redis://'.length) }),
        /must look like redis:\/\//,
      ],
      [
        'has a wrong password',
        () => login('wrong-s3cret'),
        /Redis at 127\.0\.0\.1:\d+ .*Check the user name and password/,
      ],
      [
        'has no password',
        () => ({ REDIS_URL: server.url }),
        /Redis at 127\.0\.0\.1:\d+ .*Check the user name and password/,
      ],
    ])('whose REDIS_URL %s is told the cause and the fix at start-up', (_, env, message) =>
      expectNoStart([], env(), message),
    );

    test.each<[string, Edit, RegExp]>([
      [
        'counts arguments from one',
        ['stock:{0}', 'stock:{1}'],
        /\{1\} in the lock key 'stock:\{1\}' is undefined\. .*\{0\} is the first/,
      ],
      [
        'makes a service with new',
        [/return \{ sku,/, 'await new OrdersController(this.ids).place(sku); $&'],
        /OrdersController\.place did not run.* instead of making it with new/,
      ],
    ])('who %s is told the cause and the fix at the first call', async (_, edit, message) => {
      transpile(example(edit));
      const { program, order } = await serve();
      expect((await order('a')).status).toBe(500);
      await until(() => / ERROR [^]*\n\}/.test(program.output));
      expectOneMessage(program.output, message);
    });

    test('who misspelt an option hears of it from the compiler first', async () => {
      getApp().write('src/main.ts', example(lockOptions('{ maxhold: 5000 }')));
      expect((await attempt(getApp().folder, ['npm', 'run', 'build'])).output).toContain(
        "Did you mean to write 'maxHold'?",
      );
    });

    test.each(['30 s', '30S', ' 30s ', '30000'])('who sets the ttl to %p gets a lease of 30 seconds', async (TTL) => {
      const ownDefault: Edit = ['forRoot({', "$& lock: { ttl: '5s' },"];
      const reportLease: Edit = [
        /return \{ sku,/,
        "$& lease: await new Redis(process.env.REDIS_URL).pttl('lock:stock:a'),",
      ];
      transpile(
        `import { Redis } from 'ioredis';\n${example(lockOptions('{ ttl: process.env.TTL }'), ownDefault, reportLease)}`,
      );
      const { order } = await serve({ ...login(), TTL });
      const { lease } = (await (await order('a')).json()) as { lease: number };
      expect(lease).toBeGreaterThan(15_000);
      expect(lease).toBeLessThanOrEqual(30_000);
    });
  });
}
