import type { OutgoingHttpHeaders, ServerResponse } from 'node:http';
import type { CallHandler } from '@nestjs/common';
import { isObservable, lastValueFrom, type Subscriber } from 'rxjs';
import { DistributedError } from '../../core/errors.js';
import { currentFrame, nearest, within, type Frame } from '../../core/lock/call-chain.js';
import { LockKeeper } from '../../core/lock/lock-keeper.js';
import type { CallLock, Lock } from '../../core/lock/lock.js';
import { HeldResponse, type Written } from './held-response.js';
import type { Arrival } from './open-transaction.js';
import type { HttpRequest } from './request-identity.js';
import { toStored, type StoredAnswer } from './stored-answer.js';

/** One request on an `@Idempotent` route. */
export interface Exchange {
  /** Tells one use of the decorator from another. */
  readonly route: object;
  readonly request: HttpRequest;
  readonly response: ServerResponse;
  /** The response's headers before the handler. */
  readonly before: OutgoingHttpHeaders;
  /** Whether the handler sends the answer itself, through `@Res()` or `@Next()`. */
  readonly manual: boolean;
}

/** Ends a run without a result, as any error does in `once`, so that a retry runs the handler. */
export class AnswerNotStored extends Error {}

/** How long an answer may still take once its caller has gone and its handler has ended. */
const LATE_ANSWER_TIMEOUT = 5000;

const runs = new WeakMap<Frame, FirstRun>();

/** The request that got its key's lock. It runs the pipes and the handler, and decides what is stored of their answer. */
export class FirstRun {
  readonly held: HeldResponse;
  readonly #frame = currentFrame()!;
  #began = false;
  #succeeded = false;
  /** The handler failed with one of this package's errors, such as a busy lock. A retry may well succeed. */
  #refused = false;
  /** An interceptor, such as a timeout, stopped waiting for the handler. So the answer is not the handler's. */
  #abandoned = false;
  readonly #underWay = new Set<Promise<void>>();

  constructor(
    private readonly exchange: Exchange,
    private readonly lock: Lock,
  ) {
    this.held = new HeldResponse(exchange.response);
    runs.set(this.#frame, this);
  }

  /** The run of `route` that this code is part of. */
  static current(route: object): FirstRun | undefined {
    const frame = nearest(currentFrame(), (each) => runs.get(each)?.exchange.route === route);
    return frame && runs.get(frame);
  }

  /** Runs the pipes and the handler to their end, also if `subscriber` leaves, since they can't be stopped. */
  handle(next: CallHandler<unknown>, subscriber: Subscriber<unknown>): void {
    let end!: () => void;
    const ended = new Promise<void>((resolve) => (end = resolve));
    this.#underWay.add(ended);
    const settle = (error?: unknown): void => {
      // An interceptor's transaction commits before this lock ends, and must hear of a loss now.
      const { loss, keys } = this.lock as CallLock;
      if (loss !== undefined) LockKeeper.of(this.#frame)?.noteLoss(loss, keys);
      this.#refused = isOurs(error);
      this.#abandoned = subscriber.closed;
      this.#underWay.delete(ended);
      end();
    };
    subscriber.add(() => (this.#abandoned ||= this.#underWay.has(ended)));
    within(this.#frame, () => lastValueFrom(next.handle())).then(
      (result) => {
        this.#succeeded ||= this.#began;
        settle();
        subscriber.next(result);
        subscriber.complete();
      },
      (error: unknown) => {
        settle(error);
        subscriber.error(error);
      },
    );
  }

  /** Calls the route's method. Nest would cut an Observable off when the caller hangs up, so it gets the last value. */
  async call(method: () => unknown): Promise<unknown> {
    this.lock.assertHeld();
    this.#began = true;
    const result = await method();
    return isObservable(result) ? lastValueFrom(result) : result;
  }

  /** What `once` is to store. `null` says that the work is done, but there is no answer to give. */
  async result(arrival: Arrival): Promise<StoredAnswer | null> {
    const written = await this.#written();
    const { transaction } = this.held;
    if (transaction && !transaction.ending.passed) {
      // An answer that is written before the commit goes out at once, since the commit may be waiting for that.
      this.held.release();
      await arrival.endOrRetry(transaction);
    }
    refuseIfRolledBack(transaction);
    const answer = await this.#toStore(written);
    if (transaction && !transaction.ending.passed) await arrival.shareUntilEnd(transaction, answer);
    refuseIfRolledBack(transaction);
    return answer;
  }

  async #toStore(written: Written | undefined): Promise<StoredAnswer | null> {
    const { before, manual } = this.exchange;
    const running = this.#underWay.size > 0;
    // Middleware with a time limit answers with a 5xx while the handler goes on.
    const byHandler = written && !this.#abandoned && !(running && !manual && written.status >= 500);
    if (byHandler && this.#began && !this.#refused && written.status < 500) {
      const { body } = written;
      return body ? toStored({ ...written, body }, before) : null;
    }
    // The caller need not wait for the handler, but a retry must.
    if (running) this.held.release();
    await Promise.all(this.#underWay);
    if (!byHandler && this.#succeeded) return null;
    throw new AnswerNotStored('The answer is not one to store, so a retry runs the handler.');
  }

  /** Nothing may be written at all once the caller has gone: Nest and Fastify then drop a stream. */
  #written(): Promise<Written | undefined> {
    const { request, response } = this.exchange;
    return new Promise((resolve) => {
      let timer: NodeJS.Timeout | undefined;
      let answered = false;
      const gone = async (): Promise<void> => {
        // Otherwise @fastify/compress would turn the answer into a stream.
        request.headers['accept-encoding'] = 'identity';
        await Promise.all(this.#underWay);
        if (!answered) timer = setTimeout(() => resolve(undefined), LATE_ANSWER_TIMEOUT);
      };
      if (request.socket?.destroyed) void gone();
      else response.once('close', gone);
      void this.held.written.then((written) => {
        answered = true;
        clearTimeout(timer);
        response.off('close', gone);
        // Fastify reports the stream that it has dropped as a 500, which is no failure of the handler's.
        resolve(request.socket?.destroyed && this.held.streamBroke ? undefined : written);
      });
    });
  }
}

function refuseIfRolledBack(transaction: LockKeeper | undefined): void {
  if (transaction?.failure) throw new AnswerNotStored('The answer was sent in a transaction that did not commit.');
}

/** An interceptor or the handler may have wrapped the error, with ours as its cause. */
function isOurs(error: unknown, depth = 5): boolean {
  return error instanceof DistributedError || (depth > 0 && !!error && isOurs((error as Error).cause, depth - 1));
}
