import type { Source } from '../../../core/transaction/transaction.js';
import { hasMethods, wrapInstance } from '../../instances.js';
import { callAsPart, callAsTransaction, dialectNamed, textAt } from './library.js';

interface Client {
  $queryRawUnsafe(sql: string): PromiseLike<unknown>;
}

/** A `PrismaClient`, a service that extends one, or what `$extends` makes of one. */
export function adoptPrisma(instance: object): void {
  const provider = textAt(instance, '_activeProvider');
  // Every extended client inherits from the first one, also if `$extends` was called on another.
  const client = provider && (Reflect.get(instance, '_originalClient') ?? instance);
  if (!provider || !hasMethods(client, '$transaction')) return;
  const source: Source<Client> = {
    id: client,
    dialect: dialectNamed(provider),
    query: (tx, sql) => tx.$queryRawUnsafe(sql).then(undefined, throwAsModelsDo),
  };
  // A transaction's own client has no `$connect`, and its `$transaction` makes a savepoint.
  wrapInstance(client, '$transaction', (proceed, args, self) =>
    (hasMethods(self, '$connect') ? callAsTransaction : callAsPart)(source, proceed, args),
  );
}

/** Retry loops look for P2034, the code of a conflict in a model's query. In raw SQL every error has P2010. */
function throwAsModelsDo(error: object): never {
  const conflict = textAt(error, 'meta', 'driverAdapterError', 'cause', 'kind') === 'TransactionWriteConflict';
  throw conflict ? Object.assign(error, { code: 'P2034' }) : error;
}
