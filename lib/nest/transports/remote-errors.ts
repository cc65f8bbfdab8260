import type { ServerResponse } from 'node:http';
import { HttpException, Logger } from '@nestjs/common';
import { DistributedError, type DistributedErrorCode } from '../../core/errors.js';
import { wrapInstance, type Method } from '../instances.js';
import type { RequestState } from './request-frame.js';

/**
 * What a remote caller is told: never a key, a host or an address. `advice` is given only while no locked work has begun.
 * The other codes are the application's to deal with.
 */
const ANSWERS: { [Code in DistributedErrorCode]?: [status: number, message: string, advice?: string] } = {
  LOCK_TIMEOUT: [409, 'The resource is busy.', 'Try again later.'],
  LOCK_LOST: [503, 'The operation was interrupted, and may or may not have taken effect.'],
  BACKEND_UNAVAILABLE: [503, 'The service is unavailable.', 'Try again later.'],
  SHUTTING_DOWN: [503, 'The service is shutting down.', 'Try again.'],
  WORKER_ID_UNAVAILABLE: [503, 'The service cannot issue ids right now.', 'Try again later.'],
  CLOCK_MOVED_BACKWARDS: [503, 'The service cannot issue ids right now.', 'Try again later.'],
  KEY_REUSED: [422, 'This key was already used for a different request.'],
};
const PARTLY_DONE = 'The operation may be partly done: check its outcome before repeating it.';

/** Whether this is one of our errors that a caller is told about. */
export function hasAnswer(error: unknown): error is DistributedError {
  return error instanceof DistributedError && error.code in ANSWERS;
}

/** Turns one of our errors into the transport's, with ours as its `cause`. Any other error is returned as it is. */
export async function remoteError(error: unknown, transport: string, request: RequestState): Promise<unknown> {
  if (!hasAnswer(error) || (transport !== 'rpc' && transport !== 'ws'))
    return httpOrGraphqlError(error, transport, request);
  const body = answerBody(error, request);
  try {
    const exception =
      transport === 'rpc'
        ? new (await import('@nestjs/microservices')).RpcException(body)
        : new (await import('@nestjs/websockets')).WsException({ status: 'error', ...body });
    return Object.assign(exception, { cause: error });
  } catch {
    return error; // Both packages are optional. The `try` also tells a bundler that.
  }
}

/** The same for the two transports that need no import. */
export function httpOrGraphqlError(error: unknown, transport: string, request: RequestState): unknown {
  if (transport === 'graphql' && error instanceof DistributedError) return graphqlError(error, request);
  if (transport !== 'http' || !hasAnswer(error)) return error;
  const body = answerBody(error, request);
  return new HttpException(body, body.statusCode, { cause: error });
}

/** GraphQL shows the caller any error's message, so even a mistake of the application's is replaced. */
function graphqlError(error: DistributedError, request: RequestState): HttpException {
  const answered: boolean = hasAnswer(error);
  if (!answered) new Logger('Distributed').error(error.message, error.stack);
  const { statusCode, message } = answered
    ? answerBody(error, request)
    : { statusCode: 500, message: 'Internal server error' };
  return Object.assign(new HttpException(message, statusCode, { cause: error }), { extensions: { code: error.code } });
}

/** What the caller is told of an error that has an answer. It also logs a 503, and sees to `Retry-After`. */
export function answerBody(error: DistributedError & { nested?: boolean }, request: RequestState) {
  const { code } = error;
  const [statusCode, what, advice] = ANSWERS[code]!;
  if (statusCode === 503) logRefusal(error);
  const begun = code !== 'LOCK_LOST' && (request.hadLock || error.nested === true);
  if (advice && !begun && request.response) adviseRetry(request.response, request);
  return { statusCode, code, message: [what, begun ? PARTLY_DONE : advice].filter(Boolean).join(' ') };
}

/** The header is added as the response begins, since an interceptor or a filter may yet turn the error into a success. */
function adviseRetry(response: ServerResponse, request: RequestState): void {
  wrapInstance(response as { writeHead: Method }, 'writeHead', (proceed, args) => {
    if ((args[0] as number) >= 400 && !request.hadLock && !response.headersSent && !response.hasHeader('Retry-After'))
      response.setHeader('Retry-After', '1');
    return proceed(...args);
  });
}

const QUIET_FOR = 10_000;

/** The codes that were logged lately. Like Nest's logger, this is one for the whole process. */
const quiet = new Map<DistributedErrorCode, { more: number; latest: string; timer: NodeJS.Timeout }>();

/** Logs why a caller got a 503. Further ones with that code are counted, and logged as one line every ten seconds. */
function logRefusal({ code, message }: DistributedError): void {
  const period = quiet.get(code);
  if (period) return void Object.assign(period, { more: period.more + 1, latest: message });
  log(`A request failed with ${code}. ${message}`);
  beginQuiet(code);
}

/** Logs the counts now, for an application that closes. */
export function flushRefusals(): void {
  for (const code of quiet.keys()) endQuiet(code);
}

function beginQuiet(code: DistributedErrorCode): void {
  const timer = setTimeout(() => endQuiet(code) && beginQuiet(code), QUIET_FOR).unref();
  quiet.set(code, { more: 0, latest: '', timer });
}

/** Whether there was anything to log. */
function endQuiet(code: DistributedErrorCode): boolean {
  const { more, latest, timer } = quiet.get(code)!;
  clearTimeout(timer);
  quiet.delete(code);
  if (more > 0) log(`${more} more request(s) failed with ${code}. The latest: ${latest}`);
  return more > 0;
}

function log(message: string): void {
  new Logger('Distributed').error(message);
}
