import type { Source } from '../../../core/transaction/transaction.js';
import { hasMethods, wrapInstance } from '../../instances.js';
import { callAsPart, callAsTransaction, dialectNamed, textAt } from './library.js';

interface Client {
  $queryRawUnsafe(sql: string): PromiseLike<unknown>;
}

/** A `PrismaClient`, a service that extends one, or what `$extends` makes of one. */
export function adoptPrisma(client: object): void {
  const provider = textAt(client, '_activeProvider');
  if (!provider || !hasMethods(client, '$transaction')) return;
  const source: Source<Client> = {
    id: client,
    dialect: dialectNamed(provider),
    // An extended client may inherit the method of one that we have wrapped too.
    delegates: true,
    query: (tx, sql) => tx.$queryRawUnsafe(sql),
  };
  // A transaction's own client has no `$connect`, and its `$transaction` makes a savepoint.
  wrapInstance(client, '$transaction', (proceed, args, self) =>
    (hasMethods(self, '$connect') ? callAsTransaction : callAsPart)(source, proceed, args),
  );
}
