import { spawn } from 'node:child_process';
import { createHash } from 'node:crypto';
import { once } from 'node:events';
import { connect, createServer, type Socket } from 'node:net';
import { createInterface } from 'node:readline';
import { onCleanup } from '../../support/cleanup.js';
import { freePort } from '../../support/ports.js';
import { Program } from '../../support/program.js';
import type { RedisServer } from '../../support/redis-server.js';

const REFUSED_IN_SCRIPTS = ['TIME', 'PUBSUB'];

const sha1hex = (text: string) => createHash('sha1').update(text).digest('hex');

/**
 * Imitates the strictest of the compatible servers. Scripts run one at a time in a real Lua 5.4, and may neither call TIME
 * or PUBSUB nor touch a key that they haven't declared. Keys can expire while a script runs. `redis` does all the rest.
 */
export class StrictServer {
  /** What scripts did wrong, or failed with. */
  readonly errors = new Set<string>();
  readonly #sources = new Map<string, string>();
  readonly #lua: Program;
  readonly #lines: AsyncIterator<string>;
  #lastScript: Promise<unknown> = Promise.resolve();

  private constructor(
    readonly port: number,
    private readonly redis: RedisServer,
    lua: string,
  ) {
    this.#lua = new Program(spawn(lua, ['test/scale/redis/strict-scripts.lua']));
    this.#lines = createInterface(this.#lua.process.stdout!)[Symbol.asyncIterator]();
  }

  static async start(redis: RedisServer, lua: string) {
    const strict = new StrictServer(await freePort(), redis, lua);
    const server = createServer({ noDelay: true }, (client) => strict.#serve(client));
    await once(server.listen(strict.port, '127.0.0.1'), 'listening');
    onCleanup(() => (server.close(), strict.#lastScript));
    return strict;
  }

  get url() {
    return `redis://127.0.0.1:${this.port}`;
  }

  /** A script's result is echoed by the real server, which keeps it in order with the other replies. */
  #serve(client: Socket) {
    const upstream = connect({ port: this.redis.port, host: '127.0.0.1', noDelay: true }).on('error', () => {});
    upstream.pipe(client.on('error', () => {}).on('close', () => upstream.destroy()));
    let [input, last] = ['', Promise.resolve()];
    client.setEncoding('latin1').on('data', (chunk: string) => {
      for (input += chunk; ;) {
        const next = firstCommand(input);
        if (!next) return;
        input = input.slice(next.length);
        last = last.then(async () => {
          const command = /^eval/i.test(next.words[0]!) ? ['EVAL', await this.#run(next.words), '0'] : next.words;
          upstream.write(
            `*${command.length}\r\n${command.map((word) => `$${Buffer.byteLength(word)}\r\n${word}\r\n`).join('')}`,
          );
        });
      }
    });
  }

  /** Resolves to a script that does nothing but return the result. */
  #run([name, script, count, ...rest]: string[]) {
    const source = /sha/i.test(name!) ? this.#sources.get(script!)! : script!;
    this.#sources.set(sha1hex(source), source);
    const keys = rest.splice(0, Number(count));
    const result = this.#lastScript.then(async () => {
      for (let answer: unknown = [source, keys, rest]; ;) {
        this.#lua.process.stdin!.write(`${literal(answer)}\n`);
        const [kind, value] = JSON.parse((await this.#lines.next()).value);
        if (kind === 'error') this.errors.add(value);
        if (kind === 'call') answer = await this.#call(value, keys);
        else if (kind === 'sha1hex') answer = sha1hex(value);
        // Numbers become floats, as they do in cjson.
        else if (kind === 'decode')
          answer = JSON.parse(value, (_, item) => (typeof item === 'number' ? { float: item } : item));
        else return `return ${literal(kind === 'error' ? { err: `ERR ${value}` } : value)}`;
      }
    });
    return (this.#lastScript = result);
  }

  async #call([command, ...args]: [string, ...string[]], declared: string[]) {
    if (REFUSED_IN_SCRIPTS.includes(command)) return { err: 'ERR This command is not allowed from script' };
    const keys = command === 'PUBLISH' ? [] : /^(DEL|UNLINK|EXISTS)$/.test(command) ? args : args.slice(0, 1);
    if (keys.some((key) => !declared.includes(key))) return { err: 'ERR script tried accessing undeclared key' };
    // By way of a script, so that the reply has the shape that scripts get.
    const relay = 'return redis.pcall(unpack(ARGV))';
    return this.redis.admin.eval(relay, 0, command, ...args).then(
      (reply) => (command === 'SET' && reply === 'OK' ? { ok: reply } : reply),
      ({ message }) => (this.errors.add(message), { err: message }),
    );
  }
}

function firstCommand(input: string) {
  let at = input.indexOf('\r\n') + 2;
  const words: string[] = [];
  for (let left = Number(input.slice(1, at)); at > 1;) {
    const start = input.indexOf('\r\n', at) + 2;
    const end = start + Number(input.slice(at + 1, start));
    if (start === 1 || end + 2 > input.length) break;
    words.push(Buffer.from(input.slice(start, end), 'latin1').toString());
    at = end + 2;
    if (--left === 0) return { words, length: at };
  }
  return undefined;
}

function literal(value: unknown): string {
  if (typeof value === 'string')
    return `"${value.replace(/[\0\r\n"\\]/g, (byte) => `\\${`${byte.charCodeAt(0)}`.padStart(3, '0')}`)}"`;
  if (typeof value !== 'object' || value === null) return `${value ?? false}`;
  if (Array.isArray(value)) return `{${value.map(literal).join()}}`;
  if ('float' in value) return `${value.float}.0`;
  return `{${Object.entries(value)
    .map(([name, item]) => `[${literal(name)}]=${literal(item)}`)
    .join()}}`;
}
