import type { ServerResponse } from 'node:http';
import { finished } from 'node:stream';
import { Logger, type CallHandler, type ExecutionContext, type NestInterceptor } from '@nestjs/common';
import { catchError, finalize, type Observable } from 'rxjs';
import { DistributedError, LockLostError } from '../errors.js';
import { within, type Frame } from './call-chain.js';
import { isTransient, remoteError } from './remote-errors.js';

/** The metadata with which `@MessagePattern` and `@EventPattern` mark a method, and its value for the latter. */
export const MESSAGE_HANDLER = 'microservices:handler_type';
const EVENT = 2;

/** The start of an HTTP request's call chain. It looks at the connection only if a call really has to wait. */
class RequestFrame implements Frame {
  readonly outer = undefined;
  over = false;
  #controller: AbortController | undefined;

  constructor(private readonly response: ServerResponse) {}

  hangUp(): AbortSignal {
    if (!this.#controller) {
      const controller = (this.#controller = new AbortController());
      // Over HTTP/2 a cancelled response finishes without an error.
      finished(this.response, (error) => (error || !this.response.writableEnded) && controller.abort());
    }
    return this.#controller.signal;
  }
}

/** Our part in Nest's request pipeline. It takes no lock and keeps no state, so running it twice does no harm. */
export const requestPipeline = {
  intercept(context: ExecutionContext, next: CallHandler<unknown>): Observable<unknown> {
    const transport = context.getType();
    const translate = catchError(async (error: unknown) => {
      if (transport === 'rpc') reportDroppedEvent(error, context);
      throw await remoteError(error, transport);
    });
    const response = transport === 'http' && responseOf(context);
    if (!response) return next.handle().pipe(translate);
    const frame = new RequestFrame(response);
    return within(frame, () => next.handle()).pipe(
      translate,
      finalize(() => (frame.over = true)),
    );
  },
} satisfies NestInterceptor;

/** Node's response, which Fastify wraps. Other libraries' handlers count as 'http' unless they say otherwise, and have none. */
function responseOf(context: ExecutionContext): ServerResponse | undefined {
  const reply = context.switchToHttp().getResponse<(ServerResponse & { raw?: ServerResponse }) | undefined>();
  const response = reply?.raw ?? reply;
  return typeof response?.writeHead === 'function' ? response : undefined;
}

/** An event has no caller to tell, and before version 12 Nest logs no `RpcException`. A loss has been logged already. */
function reportDroppedEvent(error: unknown, context: ExecutionContext): void {
  if (!(error instanceof DistributedError) || error instanceof LockLostError || !isTransient(error)) return;
  const handler = context.getHandler();
  if (Reflect.getMetadata(MESSAGE_HANDLER, handler) !== EVENT) return;
  new Logger('Distributed').error(`${context.getClass().name}.${handler.name} failed on an event. ${error.message}`);
}
