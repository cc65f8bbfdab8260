// The wallet that the workers of one set-up run: an ORM, decorators, and no transaction written by hand.
import { Transactional, TransactionHost, ClsPluginTransactional } from '@nestjs-cls/transactional';
import { TransactionalAdapterTypeOrm } from '@nestjs-cls/transactional-adapter-typeorm';
import { Injectable, type ModuleMetadata } from '@nestjs/common';
import { TypeOrmModule } from '@nestjs/typeorm';
import { ClsModule } from 'nestjs-cls';
import { LockService, Once, WithLock } from 'nestjs-distributed';
import { DataSource } from 'typeorm';
import { sleep } from '../support/time.js';
import { ACCOUNTS } from './checker/money.js';
import type { Transfer } from './history.js';
import { Random } from './random.js';
import type { Pay } from './workload.js';

@Injectable()
class Accounts {
  constructor(
    private readonly host: TransactionHost<TransactionalAdapterTypeOrm>,
    private readonly locks: LockService,
  ) {}

  /** It reads and then writes, so it loses an update unless it has both accounts to itself until the commit. */
  @WithLock(({ payer, payee }: Transfer) => [`account:${payer}`, `account:${payee}`])
  async move({ payer, payee, amount }: Transfer) {
    await this.locks.fence();
    const { tx } = this.host;
    for (const [account, change] of [
      [payer, -amount],
      [payee, amount],
    ] as const) {
      const [{ balance }] = await tx.query('SELECT balance FROM accounts WHERE id = $1', [account]);
      await sleep(10);
      await tx.query('UPDATE accounts SET balance = $2 WHERE id = $1', [account, balance + change]);
    }
  }
}

@Injectable()
class Transfers {
  constructor(
    private readonly host: TransactionHost<TransactionalAdapterTypeOrm>,
    private readonly accounts: Accounts,
  ) {}

  @Once('transfer:{0.id}', { keep: '1 day', transaction: true })
  async book(transfer: Transfer) {
    await this.accounts.move(transfer);
    const { id, payer, payee, amount, receipt } = transfer;
    await this.host.tx.query('INSERT INTO transfers VALUES ($1, $2, $3, $4, $5)', [id, payer, payee, amount, receipt]);
    return receipt;
  }
}

@Injectable()
export class Teller {
  constructor(private readonly transfers: Transfers) {}

  /** The transfer's number decides its accounts and amount, so that all workers mean the same by it. */
  @Transactional()
  async pay(...[id, receipt, rollsBack]: Parameters<Pay>) {
    const random = new Random(`${id}`);
    const [payer, payee] = random.shuffle(ACCOUNTS);
    const given = await this.transfers.book({
      id,
      payer: payer!,
      payee: payee!,
      amount: random.integer(1, 99),
      receipt,
    });
    if (rollsBack) throw new Error('The teller rolls back.');
    return given;
  }
}

export function wallet(url: string) {
  const adapter = new TransactionalAdapterTypeOrm({ dataSourceToken: DataSource });
  return {
    imports: [
      TypeOrmModule.forRoot({ type: 'postgres', url, retryAttempts: 100, retryDelay: 200 }),
      ClsModule.forRoot({ global: true, plugins: [new ClsPluginTransactional({ imports: [TypeOrmModule], adapter })] }),
    ],
    providers: [Accounts, Transfers, Teller],
  } satisfies ModuleMetadata;
}
