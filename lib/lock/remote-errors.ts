import { HttpException, Logger } from '@nestjs/common';
import { DistributedError, type DistributedErrorCode } from '../errors.js';

/** What a remote caller is told: never a key, a host or an address. The other codes are the application's own mistakes. */
const ANSWERS: { [Code in DistributedErrorCode]?: [status: number, message: string] } = {
  LOCK_TIMEOUT: [409, 'The resource is busy. Try again later.'],
  LOCK_LOST: [503, 'The operation was interrupted, and may or may not have taken effect.'],
  BACKEND_UNAVAILABLE: [503, 'The service is unavailable. Try again later.'],
  SHUTTING_DOWN: [503, 'The service is shutting down. Try again.'],
  WORKER_ID_UNAVAILABLE: [503, 'The service cannot issue ids right now. Try again later.'],
  CLOCK_MOVED_BACKWARDS: [503, 'The service cannot issue ids right now. Try again later.'],
};

/** Whether the error is one that a caller is told about, and not a mistake of the application's. */
export function isTransient({ code }: DistributedError): boolean {
  return code in ANSWERS;
}

/** Turns one of our errors into the transport's, with ours as its `cause`. Any other error is returned as it is. */
export async function remoteError(error: unknown, transport: string): Promise<unknown> {
  if (!(error instanceof DistributedError)) return error;
  const { code } = error;
  const [statusCode, message = 'Internal server error'] = ANSWERS[code] ?? [];
  if (transport === 'graphql') {
    // GraphQL shows the caller any error's message, so even a mistake of the application's is replaced.
    if (!statusCode) new Logger('Distributed').error(error.message, error.stack);
    return Object.assign(new HttpException(message, statusCode ?? 500, { cause: error }), { extensions: { code } });
  }
  if (statusCode && transport === 'http')
    return new HttpException({ statusCode, code, message }, statusCode, { cause: error });
  if (statusCode && transport === 'rpc') {
    const { RpcException } = await import('@nestjs/microservices');
    return Object.assign(new RpcException({ statusCode, code, message }), { cause: error });
  }
  return error;
}
