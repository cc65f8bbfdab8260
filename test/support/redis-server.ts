import { spawn } from 'node:child_process';
import { Redis } from 'ioredis';
import { onCleanup } from './cleanup.js';
import { freePort } from './ports.js';
import { Program, scratchFolder } from './program.js';
import { until } from './time.js';

/** A real Redis on a free loopback port. The REDIS_SERVER variable names another binary to run, such as Valkey's. */
export class RedisServer {
  program!: Program;
  readonly folder = scratchFolder();
  /** Added to the environment of the process. */
  env: Record<string, string> = {};
  #admin?: Redis;

  constructor(
    readonly port: number,
    readonly flags: string[],
  ) {}

  /** Starts a server that saves nothing, unless `flags` say otherwise. */
  static async start(...flags: string[]) {
    const server = new RedisServer(await freePort(), flags);
    await server.boot();
    return server;
  }

  get url() {
    return `redis://127.0.0.1:${this.port}`;
  }

  /** A client for looking at the server and changing it. It follows restarts. */
  get admin() {
    return (this.#admin ??= new Redis(this.url, { retryStrategy: () => 20, maxRetriesPerRequest: null }).on(
      'error',
      () => {},
    ));
  }

  /** Starts the process; also after `kill`. */
  async boot() {
    const flags = ['--port', `${this.port}`, '--bind', '127.0.0.1', '--save', '', '--dir', this.folder, ...this.flags];
    const first = !this.program;
    const child = spawn(process.env.REDIS_SERVER ?? 'redis-server', flags, { env: { ...process.env, ...this.env } });
    const program = (this.program = new Program(child, false));
    if (first) onCleanup(() => (this.#admin?.disconnect(), this.kill()));
    await until(() => /ready to accept connections/i.test(program.output) || !program.running);
    if (!program.running) throw new Error(`Redis did not start:\n${program.output}`);
  }

  kill() {
    return this.program.kill();
  }

  async restart() {
    await this.kill();
    await this.boot();
  }
}
