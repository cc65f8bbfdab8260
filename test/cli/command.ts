import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { readFileSync, writeFileSync } from 'node:fs';
import { join, resolve } from 'node:path';
import { pathToFileURL } from 'node:url';
import { createDistributed, type CreateDistributedOptions } from 'nestjs-distributed/core';
import { onCleanup } from '../support/cleanup.js';
import { Program, scratchFolder } from '../support/program.js';

const BIN = JSON.parse(readFileSync('package.json', 'utf8')).bin['nestjs-distributed'];

type Env = Record<string, string>;

/** The command as a child process. */
export class Command extends Program {
  stdout = '';
  stderr = '';
  readonly #closed = once(this.process, 'close');

  constructor(args: string[], env: Env = {}, detached = false) {
    super(spawn(process.execPath, [BIN, ...args], { detached, env: { ...process.env, DISTRIBUTED_URL: '', ...env } }));
    this.process.stdout!.on('data', (text) => (this.stdout += text));
    this.process.stderr!.on('data', (text) => (this.stderr += text));
  }

  async result() {
    await this.#closed;
    return { status: await this.exited, stdout: this.stdout, stderr: this.stderr };
  }
}

export const cli = (args: string[], env?: Env) => new Command(args, env).result();

export async function json(args: string[], env?: Env) {
  const { stdout, stderr } = await cli(['--json', ...args], env);
  if (!stdout) throw new Error(stderr);
  return JSON.parse(stdout);
}

/** Writes a module for --config, in whose `options` the strategies' functions are in scope. */
export function config(options: string) {
  const from = (entry: string) => JSON.stringify(pathToFileURL(resolve(`dist/esm/${entry}.js`)));
  const file = join(scratchFolder(), 'config.mjs');
  const imports = `import { memory } from ${from('core')}; import { redis, redlock } from ${from('redis')};
    import { postgres } from ${from('postgres')}; import { zookeeper } from ${from('zookeeper')};
    import { createRequire } from 'node:module'; const require = createRequire(${from('core')});`;
  writeFileSync(file, `${imports}\nexport default ${options};`);
  return ['--config', file];
}

/** An application in the test's own process. */
export async function application(options: CreateDistributedOptions) {
  const warnings: string[] = [];
  const logger = { log() {}, warn: (message: string) => void warnings.push(message) };
  const app = await createDistributed({ snowflake: false, shutdownTimeout: 0, logger, ...options });
  onCleanup(app.close);
  return { ...app, warnings };
}
