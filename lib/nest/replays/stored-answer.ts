import type { OutgoingHttpHeaders } from 'node:http';
import { promisify } from 'node:util';
import zlib from 'node:zlib';
import type { Head, Written } from './held-response.js';

/** The result that `@Idempotent` stores. docs/formats/once.md describes it. */
export interface StoredAnswer {
  readonly status: number;
  /** The headers that changed from the handler on. One that was removed is `null`. */
  readonly headers: Record<string, string | string[] | null>;
  readonly body: Buffer;
}

/** These belong to one caller or to one connection. */
const NOT_REPLAYED = /^(set-cookie2?|date|connection|keep-alive|transfer-encoding|trailer|content-length)$/;

const DECODERS = new Map([
  ['gzip', 'gunzip'],
  ['deflate', 'inflate'],
  ['br', 'brotliDecompress'],
  ['zstd', 'zstdDecompress'],
]);

/** The headers from `before` the handler, such as a request id, are left out: a retry gets its own. */
export function toStored({ status, headers, body }: Required<Written>, before: OutgoingHttpHeaders): StoredAnswer {
  const changed = Object.keys({ ...before, ...headers })
    .filter((name) => !NOT_REPLAYED.test(name) && textOf(headers[name])?.toString() !== before[name]?.toString())
    .map((name) => [name, textOf(headers[name])]);
  return { status, headers: Object.fromEntries(changed), body };
}

const textOf = (value: unknown): string | string[] | null =>
  value === undefined ? null : Array.isArray(value) ? value.map(String) : String(value);

/** The answer for a retry that has the headers `before` so far. */
export async function toReplay(
  stored: StoredAnswer,
  before: OutgoingHttpHeaders,
  acceptEncoding = '',
): Promise<Head & { body: Buffer }> {
  const { status } = stored;
  const headers: OutgoingHttpHeaders = { ...before, 'idempotent-replayed': 'true' };
  for (const [name, value] of Object.entries(stored.headers)) headers[name] = value ?? undefined;
  let { body } = stored;
  // Fastify compresses an answer before it reaches Node's response, in an encoding that the first caller accepted.
  const encoding = String(headers['content-encoding']).toLowerCase();
  const decode = Reflect.get(zlib, DECODERS.get(encoding) ?? '') as typeof zlib.gunzip | undefined;
  if (decode && body.length > 0 && !accepts(acceptEncoding, encoding)) {
    body = await promisify(decode)(body);
    delete headers['content-encoding'];
  }
  headers['content-length'] = status === 204 || status === 304 ? undefined : body.length;
  return { status, headers, body };
}

function accepts(acceptEncoding: string, encoding: string): boolean {
  return acceptEncoding.split(',').some((entry) => {
    const [name, weight = 'q=1'] = entry.toLowerCase().replaceAll(' ', '').split(';');
    return name === encoding && Number(weight.slice('q='.length)) > 0;
  });
}
