import { currentFrame, nearest } from '../../../core/lock/call-chain.js';
import { CallLock } from '../../../core/lock/lock.js';
import type { Source } from '../../../core/transaction/transaction.js';
import { hasMethods, probe, wrapInstance, type Method } from '../../instances.js';
import { callAsJoined, callAsPart, callAsTransaction, dialectNamed, textAt } from './library.js';

interface Manager extends Record<'transactional' | 'fork' | 'isInTransaction' | 'flush' | 'findOne', Method> {
  readonly config: object;
  execute?(sql: string): Promise<unknown>;
  getPlatform(): object;
}

/** `MikroORM`, or one of its entity managers. */
export function adoptMikroOrm(instance: object): void {
  const candidate = hasMethods(instance, 'getSchemaGenerator') ? probe(() => Reflect.get(instance, 'em')) : instance;
  if (!hasMethods(candidate, 'transactional', 'fork', 'isInTransaction') || !textAt(candidate, 'name')) return;
  const em = candidate as Manager;
  // It follows the async context, in which `@CreateRequestContext` puts a manager that is in no transaction.
  const ambient = em.fork({ useContext: true }) as Manager;
  adoptManager(em, {
    id: em.config,
    dialect: dialectNamed(em.getPlatform().constructor.name),
    query: em.execute && ((fork, sql) => fork.execute!(sql)),
    suspended: (fork) => !fork.isInTransaction() || !ambient.isInTransaction(),
    leave: (work) => (ambient.isInTransaction() ? undefined : work()),
  });
}

/** Each request, and each transaction, works on a fork. */
function adoptManager(em: Manager, source: Source<Manager>): void {
  wrapInstance(em, 'fork', (proceed, args) => {
    const fork = proceed(...args) as Manager;
    adoptManager(fork, source);
    return fork;
  });
  // By primary key it would answer from the identity map, with what was read before the lock. Any `filters` make it ask the
  // database as `find` does, which unlike `refresh` keeps unflushed changes. A replica may lack what the map has.
  wrapInstance(em, 'findOne', (proceed, args) => {
    if (!nearest(currentFrame(), (frame) => frame instanceof CallLock)) return proceed(...args);
    const [entity, where, options] = args as [unknown, unknown, { filters?: unknown } | undefined];
    return proceed(entity, where, { connectionType: 'write', ...options, filters: options?.filters ?? {} });
  });
  wrapInstance(em, 'transactional', (proceed, args) => {
    const [work, options] = args as [(fork: Manager) => unknown, { propagation?: string } | undefined];
    const propagation = options?.propagation ?? 'nested';
    const active = em.isInTransaction();
    const begins = propagation === 'requires_new' || (!active && ['required', 'nested'].includes(propagation));
    const joins = active && ['required', 'nested', 'mandatory'].includes(propagation);
    if (!begins) return (joins ? callAsJoined : callAsPart)(source, proceed, args);
    // MikroORM writes after the callback. Flushing first puts those writes before our check.
    const flushing = async (fork: Manager): Promise<unknown> => {
      const result = await work(fork);
      if (fork.isInTransaction()) await fork.flush();
      return result;
    };
    return callAsTransaction(source, proceed, args.with(0, flushing));
  });
}
