// An application that is written as Nest teams write theirs, on any library that has transactions.
import { AsyncLocalStorage } from 'node:async_hooks';
import { Inject, Module, type ModuleMetadata } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { DistributedModule, LockService, Once, WithLock, type DistributedOptions } from 'nestjs-distributed';
import { redis } from 'nestjs-distributed/redis';
import { gate, sleep } from '../support/time.js';

/** `'none'` steps out of the open transaction. */
export type Propagation = 'join' | 'savepoint' | 'new' | 'none';
type Work<T = any> = () => Promise<T>;

export interface Library {
  metadata: ModuleMetadata;
  Transactional(propagation: Propagation): MethodDecorator;
  /** Runs SQL as the application's repositories would, in the current transaction, and gives the rows. */
  query(sql: string): Promise<any[]>;
  /** Reads a counter and writes it back one higher, for a library that has its own way. */
  increment?(name: string): Promise<void>;
  /** Reads a counter, for a library that remembers what it has read. */
  load?(name: string): Promise<unknown>;
  /** Runs `work` in a context that the library keeps apart from the open transaction. */
  inNewContext?(work: Work): Promise<unknown>;
  /** Begins a transaction on the data source itself, which the decorators know nothing of. */
  beginDirectly?(work: Work): Promise<unknown>;
  close?(): Promise<unknown>;
}

/** The decorator that a team would write for a library that hands its transaction to a callback. */
export function byCallback<Tx>(begin: (work: (tx: Tx) => Promise<unknown>, parent?: Tx) => PromiseLike<unknown>) {
  const current = new AsyncLocalStorage<Tx | undefined>();
  const Transactional =
    (propagation: Propagation): MethodDecorator =>
    (_target, _name, descriptor: PropertyDescriptor) => {
      const method = descriptor.value;
      descriptor.value = async function (...args: unknown[]) {
        const [open, work] = [current.getStore(), () => method.apply(this, args)];
        if (open && propagation === 'join') return work();
        return begin((tx) => current.run(tx, work), propagation === 'savepoint' ? open : undefined);
      };
      for (const key of Reflect.getOwnMetadataKeys(method))
        Reflect.defineMetadata(key, Reflect.getOwnMetadata(key, method), descriptor.value);
    };
  return { Transactional, tx: () => current.getStore() };
}

export async function openBank(library: Library, options: DistributedOptions) {
  const { Transactional, query } = library;
  const increment =
    library.increment ??
    (async (name: string) => {
      const [{ total }] = await query(`SELECT total FROM counters WHERE name = '${name}'`);
      await query(`UPDATE counters SET total = ${total + 1} WHERE name = '${name}'`);
    });
  const pay = async (id: string) => (await query(`INSERT INTO payments VALUES ('${id}')`), { id, at: new Date() });

  class Bank {
    constructor(@Inject(LockService) readonly locks: LockService) {}

    @Transactional('join')
    async transaction(work: Work) {
      return work();
    }

    @Transactional('savepoint')
    async savepoint(work: Work) {
      return work();
    }

    @Transactional('new')
    async requiresNew(work: Work) {
      return work();
    }

    @Transactional('none')
    async notSupported(work: Work) {
      return work();
    }

    @WithLock('{0}')
    async add(name: string) {
      await increment(name);
    }

    @Transactional('join')
    @WithLock('{0}')
    async addInTransaction(name: string) {
      await increment(name);
    }

    @WithLock('{0}')
    @Transactional('join')
    async addUnderLock(name: string) {
      await increment(name);
    }

    @Transactional('join')
    @Once('payment:{0}', { keep: '400d', transaction: true })
    async book(id: string) {
      return pay(id);
    }

    @Once('wrong-order:{0}', { keep: '1h', transaction: true })
    @Transactional('join')
    async bookInWrongOrder(id: string) {
      return pay(id);
    }

    @Transactional('join')
    @Once('no-option:{0}', { keep: '1h' })
    async bookWithoutOption(id: string) {
      return pay(id);
    }
  }

  const { imports = [], providers = [] } = library.metadata;
  @Module({
    imports: [DistributedModule.forRoot({ snowflake: false, shutdownTimeout: 0, ...options }), ...imports],
    providers: [Bank, ...providers],
  })
  class BankModule {}
  const app = await NestFactory.createApplicationContext(BankModule, { logger: false, abortOnError: false });
  const bank = app.get(Bank);
  const isFree = (key: string) => bank.locks.inspect(key).then(({ holders }) => holders.length === 0);
  return { app, bank, library, locks: bank.locks, query, pay, isFree, close: () => app.close().then(library.close) };
}

export type OpenBank = Awaited<ReturnType<typeof openBank>>;

export const rollBack = new Error('Rolled back on purpose.');
export const outcomeOf = (call: Promise<unknown>) =>
  call.then(
    () => 'committed',
    (error) => error.code ?? error.message,
  );

/** What the tests ask a process to do with a bank. */
const SCRIPTS: Record<string, (open: OpenBank, name: string) => Promise<unknown>> = {
  async increments({ bank }, name) {
    const lingering = (work: Work) => bank.transaction(() => work().then(() => sleep(3)));
    const ways = [
      () => lingering(() => bank.add(name)),
      () => lingering(() => bank.savepoint(() => bank.add(name))),
      () => bank.addInTransaction(name),
      () => bank.addUnderLock(name),
    ];
    await Promise.all(ways.map(async (way) => (await way(), await way(), await way())));
  },

  book: ({ bank }, id) => bank.book(id),
  bookAndRollBack: ({ bank }, id) =>
    outcomeOf(bank.transaction(() => bank.book(id).then(() => Promise.reject(rollBack)))),
  /** `Promise.all` rolls back while one booking has yet to write. It gives the batch's outcome, and then books again. */
  async bookInFailingBatch({ bank, locks, pay, query }, id, ...[, failing]: any[]) {
    const [begun, failed] = [gate(), gate()];
    const once = (key: string, handler: Work) => locks.once(key, handler, { keep: '1h', transaction: true });
    const book = () =>
      once(id, async () => {
        begun.open();
        await failed.opened;
        await query('SELECT 1');
        return pay(id);
      });
    const fail = async () => {
      await begun.opened;
      await (failing === 'SQL' ? query('SELECT * FROM missing') : Promise.reject(rollBack)).finally(failed.open);
    };
    let sibling!: Promise<unknown>;
    const batch = () => Promise.all([(sibling = book()), failing === 'other work' ? fail() : once(`${id} too`, fail)]);
    const message = await bank.transaction(batch).catch((error) => error.message);
    await outcomeOf(sibling);
    await bank.transaction(book);
    return message;
  },
  bookInWrongOrder: ({ bank }, id) => bank.bookInWrongOrder(id),
  bookWithoutOption: ({ bank }, id) => bank.bookWithoutOption(id),

  loseLockInside: ({ bank, locks }, name) =>
    outcomeOf(bank.transaction(() => bank.add(name).then(() => locks.detach(() => locks.revoke(name))))),

  loseLockAround: ({ bank, locks, pay }, id) =>
    outcomeOf(
      locks.withLock(id, () => bank.transaction(() => pay(id).then(() => locks.detach(() => locks.revoke(id))))),
    ),

  /** Gives the number of the fence's rows inside the transaction, and after its rollback. */
  async fence({ bank, locks, query }, name) {
    const rows = async (token: number) =>
      (await query(`SELECT 1 AS one FROM distributed_fence WHERE token = ${token}`)).length;
    return locks.withLock(name, async ({ fencingToken }) => {
      let inside;
      const outcome = await outcomeOf(
        bank.transaction(async () => {
          await locks.fence();
          inside = await rows(fencingToken);
          throw rollBack;
        }),
      );
      return { outcome, inside, after: await rows(fencingToken) };
    });
  },

  fenceOnPool: ({ locks, query }, name, ...[dialect]: any[]) =>
    locks.withLock(name, () => locks.fence(query, { dialect })),
  fenceWithoutTable: ({ bank, locks }, name) =>
    locks.withLock(name, () => bank.transaction(() => locks.fence({ table: 'missing' }))),
  fenceOvertaken: ({ bank, locks }, name) =>
    locks.withLock(name, async () => {
      await bank.transaction(() => locks.fence({ generation: 1 }));
      return outcomeOf(bank.transaction(() => locks.fence().catch(() => {})));
    }),

  /** Tells which locks are free while the outer transaction is open, and after it. */
  async nest({ bank, locks, isFree }, name) {
    const take = (key: string) => () => locks.withLock(`${name} ${key}`, () => {});
    const free = async () => ({ savepoint: await isFree(`${name} savepoint`), new: await isFree(`${name} new`) });
    const during = await bank.transaction(async () => {
      await outcomeOf(bank.savepoint(() => take('savepoint')().then(() => Promise.reject(rollBack))));
      await bank.requiresNew(take('new'));
      return free();
    });
    return { during, after: await free() };
  },

  /** Detached work, like a listener's, joins the transaction and then takes a lock. Then it does so the other way round. */
  async addAfterJoining({ bank, locks }, name) {
    const outcomes: string[] = [];
    for (const work of [() => bank.transaction(() => bank.add(name)), () => bank.addUnderLock(name)]) {
      await bank.transaction(() =>
        locks.detach(work).then(
          () => outcomes.push('committed'),
          (error) => outcomes.push(error.message),
        ),
      );
    }
    return outcomes;
  },

  /** Another transaction adds 1 between this one's read and its two locked calls. */
  async addAfterLoading({ bank, library }, name) {
    const loaded = gate();
    const other = loaded.opened.then(() => bank.addUnderLock(name));
    await bank.transaction(async () => {
      await library.load!(name).finally(loaded.open);
      await other;
      await bank.add(name);
      await bank.add(name);
    });
  },

  /** A copy commits after this transaction has taken its snapshot. */
  bookAfterSnapshot({ bank, query }, id) {
    const taken = gate();
    const copy = taken.opened.then(() => bank.book(id));
    return outcomeOf(
      bank.transaction(async () => {
        await query('SET TRANSACTION ISOLATION LEVEL REPEATABLE READ');
        await query('SELECT 1').finally(taken.open);
        await copy;
        await bank.book(id);
      }),
    );
  },

  /** Work that is detached, like a listener's, sets a tenant and then makes a locked call. The transaction rolls back. */
  async payAsAnotherTenant({ bank, library, locks, pay }, id) {
    const tenant = new AsyncLocalStorage<string>();
    let seen: string | undefined;
    const call = () => tenant.run('payee', () => locks.withLock(id, () => ((seen = tenant.getStore()), pay(id))));
    const work = () => locks.detach(() => library.inNewContext?.(call) ?? call()).then(() => Promise.reject(rollBack));
    return [await tenant.run('payer', () => outcomeOf(bank.transaction(work))), seen];
  },

  bookInNewContext: ({ bank, library, locks, pay }, id) =>
    bank.transaction(() =>
      library.inNewContext!(() => locks.once(id, () => pay(id), { keep: '1h', transaction: true })),
    ),
  bookInNewContextsTransaction: ({ bank, library }, id) =>
    bank.transaction(() => library.inNewContext!(() => bank.book(id))),
  bookSuspended: ({ bank, locks, pay }, id) =>
    bank.transaction(() => bank.notSupported(() => locks.once(id, () => pay(id), { keep: '1h', transaction: true }))),
};

type Urls = Record<string, string>;

/** Opens a bank on each library, and gives the method by which a test runs a script there. */
export async function openBanks(urls: Urls, libraries: Record<string, (urls: Urls) => Promise<Library>>) {
  const banks: Record<string, OpenBank> = {};
  for (const [name, create] of Object.entries(libraries))
    banks[name] = await openBank(await create(urls), { strategy: redis({ url: urls.redis }), lock: { wait: '30s' } });
  return { run: (library: string, script: string, ...args: [string]) => SCRIPTS[script]!(banks[library]!, ...args) };
}
