import { AsyncLocalStorage, AsyncResource } from 'node:async_hooks';
import { readFile } from 'node:fs/promises';
import { createRequire } from 'node:module';
import { basename, relative } from 'node:path';
import { compileFunction } from 'node:vm';
import { build, type Plugin } from 'esbuild';
import { checkPatch, type Patch } from './patch.js';
import { SimulatedProcess, type Timer } from './process.js';

/** The code under test. */
export type Core = typeof import('../../lib/core.js') &
  typeof import('../../lib/core/leader.js') &
  typeof import('../../lib/core/lock/call-chain.js') &
  typeof import('../../lib/core/server/recovery.js') &
  typeof import('../../lib/core/ticks/job.js') &
  typeof import('../../lib/core/ticks/schedule.js');
const ENTRIES = [
  'core',
  'core/leader',
  'core/lock/call-chain',
  'core/server/recovery',
  'core/ticks/job',
  'core/ticks/schedule',
];

/** The modules that keep state of their own, and so are loaded anew for each process. */
const STATEFUL = ['lib/core/server/suspension.ts', 'lib/core/lock/pacing.ts'];

const here = () => SimulatedProcess.current;
const clear = (timer: Timer | undefined) => here().clearTimer(timer);
const nodeRequire = createRequire(import.meta.url);

/** What the core gets in place of Node's time and chance. Each answers for the process that is running. */
const GLOBALS = {
  setTimeout: (callback: (value: unknown) => void, ms?: number, value?: unknown) =>
    here().setTimer(() => callback(value), ms),
  setInterval: (callback: () => void, ms?: number) => here().setTimer(callback, ms, true),
  setImmediate: (callback: () => void) => here().receive(AsyncResource.bind(callback)),
  queueMicrotask: (callback: () => void) => void Promise.resolve().then(callback),
  clearTimeout: clear,
  clearInterval: clear,
  performance: { now: () => here().monotonic() },
  process: { pid: 1, uptime: () => here().monotonic() / 1000 },
  dateNow: () => here().wallTime(),
  mathRandom: () => here().random.between(0, 1),
};

/** Those of every core so far. Each slows all promises down from its first use until it is disabled. */
const storages: AsyncLocalStorage<unknown>[] = [];

const BUILT_INS: Record<string, unknown> = {
  'node:async_hooks': {
    AsyncResource,
    AsyncLocalStorage: class extends AsyncLocalStorage<unknown> {
      constructor() {
        super();
        storages.push(this);
      }
    },
  },
  // Real channels would keep the subscribers of killed processes for good.
  'node:diagnostics_channel': {
    channel: () => ({ hasSubscribers: false, publish() {}, subscribe() {}, unsubscribe() {} }),
  },
  // Linux gives the uptime in hundredths of a second.
  'node:os': {
    ...nodeRequire('node:os'),
    hostname: () => 'host',
    uptime: () => Math.floor(here().uptime() / 10) / 100,
  },
  'node:crypto': {
    createHash: nodeRequire('node:crypto').createHash,
    randomInt: (limit: number) => here().random.integer(0, limit - 1),
    randomBytes: (length: number) => Buffer.from(Array.from({ length }, () => here().random.integer(0, 255))),
  },
};

/** Bundles the real core from its source, and binds it to simulated processes. */
export async function loadCore(patch?: Patch): Promise<Core> {
  if (patch) checkPatch(patch);
  for (const storage of storages) storage.disable();
  const perProcess = new Map<string, unknown>();
  const require = (name: string) => {
    if (name.startsWith('node:timers')) throw new Error(`The core imports ${name}, which is not simulated.`);
    return perProcess.get(name) ?? BUILT_INS[name] ?? nodeRequire(name);
  };
  const compile = async (contents: string, external: string[]) => {
    const body = await bundle(contents, external, patch);
    const run = compileFunction(body, ['module', 'require', ...Object.keys(GLOBALS)], { filename: 'core' });
    return () => {
      const module = { exports: {} };
      run(module, require, ...Object.values(GLOBALS));
      return module.exports;
    };
  };

  for (const path of STATEFUL) {
    const [name, load] = [basename(path, '.ts'), await compile(`export * from './${path}';`, [])];
    const own = ({ modules } = here()) => modules.get(name) ?? modules.set(name, load()).get(name)!;
    const forward = (key: string) => [key, (...args: unknown[]) => (own()[key] as Function)(...args)];
    perProcess.set(name, Object.fromEntries(Object.keys(load()).map(forward)));
  }
  const entry = ENTRIES.map((path) => `export * from './lib/${path}.ts';`).join('');
  return (await compile(entry, [...perProcess.keys()]))() as Core;
}

async function bundle(contents: string, external: string[], patch: Patch | undefined) {
  const plugin: Plugin = {
    name: 'simulation',
    setup({ onResolve, onLoad }) {
      onResolve({ filter: /^\..*\.js$/ }, ({ path }) => {
        const name = basename(path, '.js');
        return external.includes(name) ? { path: name, external: true } : undefined;
      });
      onLoad({ filter: /\.ts$/ }, async ({ path }) => {
        if (relative('lib/core', path) !== patch?.file) return undefined;
        return { contents: (await readFile(path, 'utf8')).replace(patch.find, () => patch.replace), loader: 'ts' };
      });
    },
  };
  const { outputFiles } = await build({
    stdin: { contents, resolveDir: '.' },
    bundle: true,
    write: false,
    format: 'cjs',
    platform: 'node',
    target: 'node20',
    packages: 'external',
    define: { 'Date.now': 'dateNow', 'Math.random': 'mathRandom' },
    plugins: [plugin],
  });
  return `'use strict';${outputFiles[0]!.text}`;
}
