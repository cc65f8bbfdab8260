import type { ServerResponse } from 'node:http';
import { finished } from 'node:stream';
import type { CallHandler, ExecutionContext, NestInterceptor } from '@nestjs/common';
import { catchError, finalize, type Observable } from 'rxjs';
import { within, type Frame } from './call-chain.js';
import { remoteError } from './remote-errors.js';

/** The start of an HTTP request's call chain. It looks at the connection only if a call really has to wait. */
class RequestFrame implements Frame {
  readonly outer = undefined;
  over = false;
  #controller: AbortController | undefined;

  /** `response` is Express's, or Fastify's reply. */
  constructor(private readonly response: ServerResponse & { raw?: ServerResponse }) {}

  hangUp(): AbortSignal {
    if (!this.#controller) {
      const controller = (this.#controller = new AbortController());
      finished(this.response.raw ?? this.response, (error) => error && controller.abort());
    }
    return this.#controller.signal;
  }
}

/** Our part in Nest's request pipeline. It takes no lock and keeps no state, so running it twice does no harm. */
export const requestPipeline = {
  intercept(context: ExecutionContext, next: CallHandler<unknown>): Observable<unknown> {
    const transport = context.getType();
    const translate = catchError(async (error: unknown) => {
      throw await remoteError(error, transport);
    });
    if (transport !== 'http') return next.handle().pipe(translate);
    const frame = new RequestFrame(context.switchToHttp().getResponse());
    return within(frame, () => next.handle()).pipe(
      translate,
      finalize(() => (frame.over = true)),
    );
  },
} satisfies NestInterceptor;
