import type { OutgoingHttpHeaders, ServerResponse } from 'node:http';
import type { Readable } from 'node:stream';
import { isDeepStrictEqual } from 'node:util';
import { currentFrame } from '../../core/lock/call-chain.js';
import { LockKeeper } from '../../core/lock/lock-keeper.js';
import { MAX_RESULT_BYTES } from '../../core/once/result-items.js';
import type { Method } from '../instances.js';

export interface Head {
  readonly status: number;
  readonly headers: OutgoingHttpHeaders;
}

/** What was written to a response. It has no `body` if that is too large to store, or broke off. */
export interface Written extends Head {
  readonly body?: Buffer;
}

/**
 * Keeps back what is written to Node's response, which to its writers looks as if it had been sent. Express, Fastify,
 * exception filters and `@Res()` all end up here. It wraps the methods of this one response.
 */
export class HeldResponse {
  /** Resolves when the answer has ended, or has become too large to keep back. */
  readonly written: Promise<Written>;
  /** The transaction that was open where the answer was begun. */
  transaction: LockKeeper | undefined;
  #resolve!: (written: Written) => void;
  readonly #real: Record<'writeHead' | 'flushHeaders' | 'write' | 'end', Method>;
  #held = true;
  #head: Head | undefined;
  #chunks: Uint8Array[] = [];
  #size = 0;
  #ended: { callback: unknown } | undefined;
  #source: Readable | undefined;

  /** With `discard`, the body is of no interest, and it is dropped as it comes. */
  constructor(
    private readonly response: ServerResponse,
    private readonly discard = false,
  ) {
    this.written = new Promise((resolve) => (this.#resolve = resolve));
    this.#real = {
      writeHead: this.#wrap('writeHead', (...args) => this.#writeHead(args)),
      flushHeaders: this.#wrap('flushHeaders', () => void this.#fixHead()),
      write: this.#wrap('write', (...args) => this.#write(args)),
      end: this.#wrap('end', (...args) => this.#end(args)),
    };
    response.on('pipe', (source: Readable) => (this.#source = source));
    Object.defineProperties(response, {
      headersSent: { configurable: true, get: () => this.#head !== undefined },
      writableEnded: { configurable: true, get: () => this.#ended !== undefined },
    });
  }

  /** Whether the answer, once it has ended, is what was left when a stream that was piped in failed or was dropped. */
  get streamBroke(): boolean {
    return this.#ended !== undefined && this.#source?.readableEnded === false;
  }

  /** Sends what was kept back, and lets all further writes through. */
  release(): void {
    if (!this.#letGo() || !this.#head) return;
    // Node would have refused changes to a head that was sent, so any that were made meanwhile are undone.
    this.#setHead(this.#head);
    const chunks = this.#chunks.splice(0);
    const last = this.#ended && chunks.pop();
    let flowing = true;
    for (const chunk of chunks) flowing = this.#real.write(chunk) !== false;
    if (this.#ended) this.#real.end(last, undefined, this.#ended.callback);
    else if (flowing) this.response.emit('drain');
  }

  /** Sends another answer in place of what was written. */
  replace(head: Head, body: Buffer): void {
    this.#letGo();
    this.#setHead(head);
    this.#real.end(body, undefined, this.#ended?.callback);
  }

  /** The wrapper stays in place after the release, since other middleware may have wrapped it in turn. */
  #wrap(name: 'writeHead' | 'flushHeaders' | 'write' | 'end', whileHeld: Method): Method {
    const real = (this.response[name] as Method).bind(this.response);
    Object.assign(this.response, { [name]: (...args: unknown[]) => (this.#held ? whileHeld : real)(...args) });
    return real;
  }

  #letGo(): boolean {
    if (!this.#held) return false;
    this.#held = false;
    for (const name of ['headersSent', 'writableEnded']) Reflect.deleteProperty(this.response, name);
    return true;
  }

  #writeHead([status, ...rest]: unknown[]): ServerResponse {
    const { response } = this;
    if (this.#head) return response;
    response.statusCode = status as number;
    if (typeof rest[0] === 'string') response.statusMessage = rest[0];
    const headers = rest.find((each) => typeof each === 'object') ?? {};
    if (Array.isArray(headers)) {
      // Names and values alternate, or come in pairs, and a name may repeat.
      const list = (Array.isArray(headers[0]) ? headers.flat() : headers) as string[];
      for (let index = 0; index < list.length; index += 2) response.removeHeader(list[index]!);
      for (let index = 0; index < list.length; index += 2) response.appendHeader(list[index]!, list[index + 1]!);
    } else {
      for (const [name, value] of Object.entries(headers)) response.setHeader(name, value as string);
    }
    this.#fixHead();
    return response;
  }

  #write(args: unknown[]): boolean {
    const callback = args.find((each) => typeof each === 'function') as (() => void) | undefined;
    if (!this.#ended) this.#keep(args, true);
    if (callback) process.nextTick(callback);
    if (this.#size <= MAX_RESULT_BYTES) return true;
    this.#resolve(this.#fixHead());
    return false;
  }

  #end(args: unknown[]): ServerResponse {
    if (this.#ended) return this.response;
    this.#keep(args, false);
    this.#ended = { callback: args.find((each) => typeof each === 'function') };
    const head = this.#fixHead();
    const length = Number(head.headers['content-length'] ?? this.#size);
    const broken = this.streamBroke || (this.#size > 0 && this.#size !== length);
    this.#resolve(broken || this.#size > MAX_RESULT_BYTES ? head : { ...head, body: Buffer.concat(this.#chunks) });
    return this.response;
  }

  /** A writer may use its buffer again once it has been called back, so `copy` is set for all but the last chunk. */
  #keep([chunk, encoding]: unknown[], copy: boolean): void {
    if (chunk && typeof chunk !== 'function' && !this.discard) {
      const bytes =
        !copy && ArrayBuffer.isView(chunk)
          ? (chunk as Uint8Array)
          : Buffer.from(chunk as string, typeof encoding === 'string' ? (encoding as BufferEncoding) : 'utf8');
      this.#chunks.push(bytes);
      this.#size += bytes.length;
    }
    this.#fixHead();
  }

  #fixHead(): Head {
    if (!this.#head) this.transaction = LockKeeper.of(currentFrame());
    return (this.#head ??= { status: this.response.statusCode, headers: headersOf(this.response) });
  }

  #setHead({ status, headers }: Head): void {
    const { response } = this;
    response.statusCode = status;
    for (const name of response.getHeaderNames()) if (headers[name] === undefined) response.removeHeader(name);
    for (const [name, value] of Object.entries(headers))
      if (value !== undefined && !isDeepStrictEqual(response.getHeader(name), value)) response.setHeader(name, value);
  }
}

/** A copy of the headers of Node's response or Fastify's reply, which later changes leave alone. */
export function headersOf(response: Pick<ServerResponse, 'getHeaders'>): OutgoingHttpHeaders {
  const entries = Object.entries(response.getHeaders());
  return Object.fromEntries(entries.map(([name, value]) => [name, Array.isArray(value) ? [...value] : value]));
}
