import { createHash, type Hash } from 'node:crypto';
import { createReadStream } from 'node:fs';
import type { IncomingMessage } from 'node:http';
import { types } from 'node:util';
import { BadRequestException } from '@nestjs/common';
import { InvalidLockKeyError } from '../../core/errors.js';
import { refuseRounded } from '../../core/lock/keys.js';
import { show } from '../../core/option-checks.js';
import { textHash } from '../../core/text-hash.js';

/** A file as multer describes it. Which members it has depends on the storage. */
interface Upload {
  readonly fieldname?: string;
  readonly originalname?: string;
  readonly size?: number;
  readonly buffer?: Buffer;
  readonly destination?: string;
  readonly path?: string;
}

/** What the requests of Express and Fastify have in common. */
export interface HttpRequest extends Pick<IncomingMessage, 'headers' | 'method' | 'url' | 'socket'> {
  readonly raw?: IncomingMessage;
  readonly originalUrl?: string;
  readonly body?: unknown;
  readonly file?: unknown;
  readonly files?: unknown;
}

const MAX_KEY_LENGTH = 255;

const nodeRequestOf = (request: HttpRequest): IncomingMessage => request.raw ?? (request as IncomingMessage);

/** The caller's key. The IETF's draft puts it in quotes, and Stripe's clients send it bare. */
export function idempotencyKeyOf(request: HttpRequest, optional: boolean): string | undefined {
  const refuse = (problem: string): never => {
    const message = `The Idempotency-Key header ${problem}. Send a value that is new for each operation, such as a UUID.`;
    throw new BadRequestException({ statusCode: 400, code: 'IDEMPOTENCY_KEY_INVALID', message });
  };
  const header = request.headers['idempotency-key'];
  if (header === undefined) return optional ? undefined : refuse('is missing');
  const { rawHeaders = [] } = nodeRequestOf(request);
  if (rawHeaders.filter((name, index) => index % 2 === 0 && /^idempotency-key$/i.test(name)).length > 1)
    refuse('was sent more than once');
  let key = String(header).trim();
  if (key.startsWith('"')) {
    const quoted = /^"((?:[^"\\]|\\["\\])*)"$/.exec(key) ?? refuse('begins with a quote, but is not a quoted string');
    key = quoted[1]!.replace(/\\(.)/g, '$1');
  }
  if (key.trim() === '') refuse('is empty');
  if (key.length > MAX_KEY_LENGTH) refuse(`is longer than ${MAX_KEY_LENGTH} characters`);
  return key;
}

/** The start of the lock key for a caller's scope. The scope is hashed, since it may be an API key, and keys are logged. */
export function scopePrefix(where: string, scope: unknown): string {
  refuseRounded(`The scope in ${where}`, scope);
  if (!(Number.isFinite(scope) || typeof scope === 'bigint' || (typeof scope === 'string' && scope.trim() !== ''))) {
    throw new InvalidLockKeyError(
      `The scope in ${where} is ${show(scope)}, so the handler did not run. Return the caller's id as a string or a ` +
        'number, and have a guard turn away callers who have none.',
    );
  }
  return `idempotency:${textHash(String(scope)).slice(0, 32)}:`;
}

/** The hash of a request's method, URL and body. The body is taken as it was parsed, before any pipe has changed it. */
export async function fingerprintOf(request: HttpRequest): Promise<string> {
  const { headers } = request;
  const hash = createHash('sha256');
  // A body that no parser has read is left for the handler, so only its length is known. A multipart's length varies.
  const unread = !nodeRequestOf(request).readableDidRead && !/^multipart\//i.test(headers['content-type'] ?? '');
  const body = unread && Number(headers['content-length']) > 0 ? headers['content-length'] : undefined;
  addValue(hash, [request.method, request.originalUrl ?? request.url, request.body, body]);
  for (const { fieldname, originalname, size, buffer, destination, path } of uploadsOf(request)) {
    addValue(hash, [fieldname, originalname, size, buffer]);
    if (destination && path) for await (const chunk of createReadStream(path)) hash.update(chunk as Buffer);
  }
  return hash.digest('hex');
}

/** Multer leaves one file, a list, or lists by field. On Fastify these two members are functions. */
function uploadsOf({ file, files }: HttpRequest): Upload[] {
  const all: unknown[] = [file, ...Object.values(typeof files === 'object' && files ? files : {}).flat()];
  return all.filter((each) => typeof each === 'object' && each !== null);
}

/** The order of an object's properties doesn't count. It is a loop, because the caller chooses how deep a body is. */
function addValue(hash: Hash, root: unknown): void {
  const seen = new Set<unknown>();
  const rest = [root];
  while (rest.length > 0) {
    const value = rest.pop();
    if (typeof value !== 'object' || value === null) {
      hash.update(
        `${typeof value === 'string' ? JSON.stringify(value) : typeof value === 'function' ? '' : String(value)},`,
      );
    } else if (ArrayBuffer.isView(value)) {
      hash.update(`bytes ${value.byteLength},`).update(value as Uint8Array);
    } else if (types.isDate(value)) {
      hash.update(`date ${value.getTime()},`);
    } else if (seen.has(value) || typeof (value as { pipe?: unknown }).pipe === 'function') {
      // @fastify/multipart puts streams and cycles in the body, beside each file's bytes.
      hash.update('skipped,');
    } else {
      seen.add(value);
      const members = Array.isArray(value)
        ? value
        : Object.entries(value)
            .toSorted(([a], [b]) => (a < b ? -1 : 1))
            .flat();
      hash.update(`${Array.isArray(value) ? 'array' : 'object'} ${members.length},`);
      for (const member of members) rest.push(member);
    }
  }
}
