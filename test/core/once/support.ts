import {
  BackendUnavailableError,
  createDistributed,
  memory,
  type Backend,
  type Strategy,
} from 'nestjs-distributed/core';
import { onCleanup } from '../../support/cleanup.js';

type Step = 'read' | 'store' | 'forget' | 'make' | 'change';

export const outage = () => Promise.reject(new BackendUnavailableError('The server is down.'));

/**
 * An application on `server`. `sent` has its requests, and a function in `around` stands in for that step. `around.resultOrLock`
 * gets a function that sends the request, with another observer if it is given one.
 */
export async function instance(server: Strategy = memory(), options: object = {}) {
  const sent: string[] = [];
  const around: { [_ in Step]?: (real: (...args: any[]) => Promise<any>, ...args: any[]) => Promise<any> } & {
    resultOrLock?: (real: (observer?: any) => any, observer: any) => any;
  } = {};
  const tap = (group: any, steps: Step[]) =>
    Object.fromEntries(
      steps.map((step) => [
        step,
        (...args: unknown[]) => {
          sent.push(step);
          const real = (...other: unknown[]) => group[step](...(other.length > 0 ? other : args));
          return around[step]?.(real, ...args) ?? real();
        },
      ]),
    );
  const connect: Strategy['connect'] = async (context) => {
    const backend: Backend = await server.connect(context);
    const { results, leases } = backend;
    const request = (asked: any, observer: any) => {
      sent.push('resultOrLock');
      const real = (other = observer) => results!.request(asked, other);
      return around.resultOrLock ? around.resultOrLock(real, observer) : real();
    };
    const tapped: any = {
      request: (asked: any, observer: any) => (sent.push(asked.kind), backend.request(asked, observer)),
      results: { request, ...tap(results, ['read', 'store', 'forget']) },
      leases: tap(leases, ['make', 'change']),
    };
    return new Proxy(backend, { get: (real: any, name) => tapped[name] ?? real[name]?.bind?.(real) ?? real[name] });
  };
  const logger = { log() {}, warn() {} };
  const strategy = { ...server, connect };
  const { locks, close } = await createDistributed({
    strategy,
    snowflake: false,
    shutdownTimeout: 0,
    logger,
    ...options,
  });
  onCleanup(close);
  return { locks, close, sent, around };
}
