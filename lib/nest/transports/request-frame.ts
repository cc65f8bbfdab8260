import type { ServerResponse } from 'node:http';
import { finished } from 'node:stream';
import { currentFrame, live, nearest, type Frame } from '../../core/lock/call-chain.js';
import { CallLock } from '../../core/lock/lock.js';

/** A request has a frame for each guard, and one for each time that it passes our interceptor. They share this. */
export interface RequestState {
  /** Only an HTTP request has one. */
  readonly response: ServerResponse | undefined;
  /** Whether the request has been granted a lock, so that locked work has begun. */
  hadLock: boolean;
  hasRouteFrame: boolean;
}

const requests = new WeakMap<object, RequestState>();

/** A stretch of one request, message or resolver call, in the call chain. It notes whether locked work has begun. */
export class RequestFrame implements Frame {
  over = false;
  readonly request: RequestState;
  protected caller = currentFrame();

  constructor(args: unknown[]) {
    this.request = RequestFrame.stateOf(args);
    if (this.caller instanceof CallLock) this.granted(); // Middleware holds a lock around the request.
  }

  static stateOf(args: unknown[]): RequestState {
    const response = responseOf(args);
    const identity = response ?? args;
    if (!requests.has(identity)) requests.set(identity, { response, hadLock: false, hasRouteFrame: false });
    return requests.get(identity)!;
  }

  get outer(): Frame | undefined {
    return (this.caller = live(this.caller));
  }

  granted(): void {
    this.request.hadLock = true;
    this.outer?.granted?.();
  }
}

/** An HTTP route, whose caller may hang up. It watches the connection only if a call really has to wait. */
export class RouteFrame extends RequestFrame {
  #controller: AbortController | undefined;

  /** `ownLock` is the label of the decorator on the route's method, if it has one. */
  constructor(
    args: unknown[],
    private readonly ownLock: string | undefined,
  ) {
    super(args);
    // A server that was started under a lock carries that context into every request, and none may re-enter the lock.
    if (!this.request.hasRouteFrame && !isOnlyInTransaction(this.caller)) this.caller = undefined;
    this.request.hasRouteFrame = true;
  }

  hangUp(): AbortSignal {
    if (!this.#controller) {
      const controller = (this.#controller = new AbortController());
      const response = this.request.response!;
      // Over HTTP/2 a cancelled response finishes without an error.
      finished(response, (error) => (error || !response.writableEnded) && controller.abort());
    }
    return this.#controller.signal;
  }

  /** A hang-up must not leave work half done. Only before the route's own decorator do we know that nothing has run. */
  mayCancel({ cancelOnHangUp, label }: { cancelOnHangUp?: boolean; label?: string }): boolean {
    return !this.request.hadLock && (cancelOnHangUp ?? this.#isOwn(label));
  }

  /** After a hang-up or a timeout. The route's code may still read the result of any call but that of its own decorator. */
  hasLeft({ label }: { label?: string }): boolean {
    return this.over && this.#isOwn(label);
  }

  #isOwn(label: string | undefined): boolean {
    return label !== undefined && label === this.ownLock;
  }
}

/** As after middleware that has begun one. */
function isOnlyInTransaction(frame: Frame | undefined): boolean {
  return nearest(frame, ({ keeper }) => keeper) !== undefined && !nearest(frame, (each) => each instanceof CallLock);
}

/** Node's response, which Fastify wraps. Other libraries' handlers count as 'http' unless they say otherwise, and have none. */
export function responseOf(args: unknown[]): ServerResponse | undefined {
  const reply = args[1] as (ServerResponse & { raw?: ServerResponse }) | null | undefined;
  const response = reply?.raw ?? reply;
  return typeof response?.writeHead === 'function' ? response : undefined;
}
