import type { Source } from '../../../core/transaction/transaction.js';
import { hasMethods, wrapInstance } from '../../instances.js';
import { callAsPart, callAsTransaction, dialectNamed, textAt } from './library.js';

/** A `Sequelize` instance. A transaction whose options name another is a savepoint of that one. */
export function adoptSequelize(sequelize: object): void {
  if (!hasMethods(sequelize, 'transaction', 'query', 'getQueryInterface')) return;
  const dialect = textAt(sequelize, 'options', 'dialect');
  if (!dialect) return;
  const source: Source<unknown> = {
    id: sequelize,
    dialect: dialectNamed(dialect),
    query: (transaction, sql) => sequelize.query(sql, { transaction }) as Promise<unknown>,
  };
  wrapInstance(sequelize, 'transaction', (proceed, args) => {
    const parent = (args[0] as { transaction?: unknown } | null | undefined)?.transaction;
    return (parent ? callAsPart : callAsTransaction)(source, proceed, args);
  });
}
