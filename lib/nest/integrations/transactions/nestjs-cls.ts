import type { Source } from '../../../core/transaction/transaction.js';
import { hasMethods, probe, wrapInstance } from '../../instances.js';
import { callAsJoined, callAsPart, callAsTransaction } from './library.js';

/**
 * The `TransactionHost` of `@nestjs-cls/transactional`. It has an ORM begin the transaction, and that ORM's file runs
 * the SQL. With an ORM that we don't know, locks are still kept, and the commit is still checked.
 */
export function adoptTransactionHost(host: object): void {
  if (!hasMethods(host, 'withTransaction', 'withoutTransaction', 'isTransactionActive')) return;
  if (probe(() => typeof (host as { _options?: unknown })._options) !== 'object') return;
  const source: Source<unknown> = {
    id: host,
    delegates: true,
    suspended: () => !host.isTransactionActive(),
    leave: <T>(work: () => Promise<T>) => host.withoutTransaction(work) as Promise<T>,
  };
  wrapInstance(host, 'withTransaction', (proceed, args) => {
    const propagation = typeof args[0] === 'string' ? args[0] : 'REQUIRED';
    const active = host.isTransactionActive();
    const begins = propagation === 'REQUIRES_NEW' || (!active && ['REQUIRED', 'NESTED'].includes(propagation));
    if (begins) return callAsTransaction(source, proceed, args);
    const joins = active && ['REQUIRED', 'NESTED', 'MANDATORY'].includes(propagation);
    return (joins ? callAsJoined : callAsPart)(source, proceed, args);
  });
}
