import type { ServerResponse } from 'node:http';
import { setImmediate } from 'node:timers/promises';
import { GoneException, Inject, Injectable, Logger } from '@nestjs/common';
import type { CallHandler, ExecutionContext, NestInterceptor, Type } from '@nestjs/common';
import { Observable, type Subscriber } from 'rxjs';
import { messageOf } from '../../core/caught.js';
import { ResultNotStoredError } from '../../core/errors.js';
import { quote } from '../../core/lock/keys.js';
import type { Lock } from '../../core/lock/lock.js';
import type { Locker } from '../../core/lock/locker.js';
import { planOnce, type OnceRequest } from '../../core/once/once-plan.js';
import type { CheckedOnceOptions } from '../../core/once/once.options.js';
import { LockInterceptor } from '../binding/lock.interceptor.js';
import type { DecoratedMethod } from '../decorators/decorated-methods.js';
import { responseOf } from '../transports/request-frame.js';
import { AnswerNotStored, FirstRun, type Exchange } from './first-run.js';
import { headersOf, HeldResponse, type Written } from './held-response.js';
import { Arrival } from './open-transaction.js';
import { fingerprintOf, idempotencyKeyOf, scopePrefix, type HttpRequest } from './request-identity.js';
import { answersByHand, runLast } from './route-metadata.js';
import { toReplay, type StoredAnswer } from './stored-answer.js';

/** One use of `@Idempotent`. */
export interface IdempotentRoute extends DecoratedMethod {
  readonly once: CheckedOnceOptions;
  readonly scope: ((request: unknown) => unknown) | false;
  readonly optional: boolean;
}

const NO_ANSWER = {
  statusCode: 410,
  code: 'RESULT_NOT_STORED',
  message: 'This request was carried out, but its answer could not be kept. Check its outcome before repeating it.',
};

const NOT_KEPT =
  "It was over 256 kB, broke off, or came too late. A retry gets a 410, and the handler won't run again.";

/** By response. An interceptor that retries the handler comes through again, and must not wait for its own request. */
const firstRuns = new WeakMap<object, FirstRun>();

/** The interceptor of one route. It stands before the pipes, because a pipe may refuse what the first request has made. */
export function idempotentInterceptor(route: IdempotentRoute): Type<NestInterceptor> {
  @Injectable()
  class IdempotentInterceptor implements NestInterceptor {
    constructor(@Inject(LockInterceptor) private readonly locks: LockInterceptor) {
      // All decorators have been applied by now, and Nest has yet to read them. A file upload's must come before this one.
      runLast(IdempotentInterceptor, route);
    }

    intercept(context: ExecutionContext, next: CallHandler<unknown>): Observable<unknown> {
      const args = context.getArgs<[HttpRequest, ServerResponse]>();
      const [request, reply] = args;
      const key = idempotencyKeyOf(request, route.optional);
      if (key === undefined) return next.handle();
      const response = responseOf(args)!;
      const locker = LockInterceptor.lockerIn(this.locks)!;
      return new Observable((subscriber) => {
        const run = firstRuns.get(response);
        if (run) return run.handle(next, subscriber);
        const exchange = { route, request, response, before: headersOf(reply), manual: answersByHand(route) };
        serve(exchange, key, locker, next, subscriber).catch((error: unknown) => subscriber.error(error));
      });
    }
  }
  return IdempotentInterceptor;
}

async function serve(
  exchange: Exchange & { route: IdempotentRoute },
  callersKey: string,
  locker: Locker,
  next: CallHandler<unknown>,
  subscriber: Subscriber<unknown>,
): Promise<void> {
  const { route, request, response } = exchange;
  const key = (route.scope ? scopePrefix(route.where, await route.scope(request)) : 'idempotency:all:') + callersKey;
  const fingerprint = await fingerprintOf(request);
  const arrival = new Arrival(locker.settings(route.once.lock).strategy, key, fingerprint, response);
  const unwanted = (): boolean => subscriber.closed || response.headersSent;
  let run: FirstRun | undefined;
  const handler = (lock: Lock): Promise<unknown> => {
    if (unwanted()) throw new AnswerNotStored('The request was answered while it waited for its key.');
    firstRuns.set(response, (run = new FirstRun(exchange, lock)));
    run.handle(next, subscriber);
    return run.result(arrival);
  };
  let stored: unknown = null;
  let failure: unknown;
  try {
    stored = await onceFor(locker, route, arrival, { key, fingerprint, handler });
  } catch (error) {
    if (!run && !(error instanceof ResultNotStoredError)) throw error;
    failure = error;
  }

  if (run) {
    // The first caller gets its answer even if that was not stored. An error would have it repeat work that is done.
    firstRuns.delete(response);
    if (stored === null && !(failure instanceof AnswerNotStored)) logNotStored(route, key, failure);
    sendOrDrop(response, () => run!.held.release());
  } else if (stored === null) throw new GoneException(NO_ANSWER, { cause: failure });
  else if (unwanted()) subscriber.complete();
  else await replay(exchange, stored as StoredAnswer, subscriber);
}

/** Calls `once`. A retry in the first request's open transaction stops waiting for the key when that shares its answer. */
async function onceFor(locker: Locker, route: IdempotentRoute, arrival: Arrival, call: OnceRequest): Promise<unknown> {
  const names = { label: route.label, method: route.title };
  const { answered } = arrival;
  if (!answered) return planOnce(locker, route.once, names)(call);
  // The first request has only now heard of this one. With `wait: 0` it would otherwise have no time to share its answer.
  await setImmediate();
  const { lock } = route.once;
  const signal = AbortSignal.any(lock.signal ? [answered, lock.signal] : [answered]);
  try {
    return await planOnce(locker, { ...route.once, lock: { ...lock, signal } }, names)(call);
  } catch (error) {
    if (answered.aborted && error === answered.reason) return arrival.sharedAnswer();
    throw error;
  }
}

/**
 * The interceptors around this one must come to their end, and Nest then writes an answer of its own. So they get the
 * stored body as the result, and what they make of it is replaced.
 */
async function replay(exchange: Exchange, stored: StoredAnswer, subscriber: Subscriber<unknown>): Promise<void> {
  const { request, response, before, manual } = exchange;
  const { body, ...head } = await toReplay(stored, before, request.headers['accept-encoding']);
  const held = new HeldResponse(response, true);
  subscriber.next(manual ? undefined : jsonOf(await toReplay(stored, before)));
  subscriber.complete();
  if (!manual) await held.written;
  sendOrDrop(response, () => held.replace(head, body));
}

/** Fastify refuses to send a number or an object as another type, so a text that happens to be JSON is not parsed. */
function jsonOf({ headers, body }: Required<Written>): unknown {
  if (!/json/i.test(String(headers['content-type']))) return undefined;
  try {
    return JSON.parse(body.toString());
  } catch {
    return undefined;
  }
}

/** Node checks a status only now, when no exception filter is left to answer. */
function sendOrDrop(response: ServerResponse, send: () => void): void {
  try {
    send();
  } catch (error) {
    new Logger('Distributed').error(`An answer could not be sent. ${String(error)}`);
    response.destroy();
  }
}

function logNotStored({ where }: IdempotentRoute, key: string, failure: unknown): void {
  const why = failure === undefined || failure instanceof ResultNotStoredError ? NOT_KEPT : messageOf(failure);
  new Logger('Distributed').warn(`${where} did not store its answer for ${quote(key)}. ${why}`);
}
