import { Catch, type ArgumentsHost } from '@nestjs/common';
import { BaseExceptionFilter } from '@nestjs/core';
import { from, mergeMap, throwError } from 'rxjs';
import {
  BackendUnavailableError,
  ClockMovedBackwardsError,
  LockLostError,
  LockTimeoutError,
  ShuttingDownError,
  WorkerIdUnavailableError,
} from '../errors.js';
import { remoteError } from './remote-errors.js';

/** Answers for errors from guards and middleware, which run before any interceptor. */
@Catch(
  LockTimeoutError,
  LockLostError,
  BackendUnavailableError,
  ShuttingDownError,
  WorkerIdUnavailableError,
  ClockMovedBackwardsError,
)
export class RemoteErrorsFilter extends BaseExceptionFilter {
  override catch(error: unknown, host: ArgumentsHost): unknown {
    const transport = host.getType<string>();
    const remote = remoteError(error, transport);
    if (transport === 'http') return remote.then((exception) => super.catch(exception, host));
    if (transport === 'rpc') {
      return from(remote).pipe(
        mergeMap((exception) => throwError(() => (exception as { getError(): unknown }).getError())),
      );
    }
    if (transport === 'graphql') return remote.then((exception) => Promise.reject(exception));
    // Another library's handler. Whatever is returned would pass for its result; nothing leaves the error to Nest.
    return undefined;
  }
}
