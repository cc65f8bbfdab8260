import { setTimeout as sleep } from 'node:timers/promises';
import { Transactional, TransactionHost } from '@nestjs-cls/transactional';
import type { TransactionalAdapterTypeOrm } from '@nestjs-cls/transactional-adapter-typeorm';
import { Injectable } from '@nestjs/common';
import { LockService, WithLock } from 'nestjs-distributed';
import { Account, FENCE_TABLE } from './database.js';

export interface Transfer {
  from: number;
  to: number;
  amount: number;
}

const ACCOUNTS = ['account:{0.from}', 'account:{0.to}'];

@Injectable()
export class WalletService {
  constructor(
    private readonly database: TransactionHost<TransactionalAdapterTypeOrm>,
    private readonly locks: LockService,
  ) {}

  @WithLock(ACCOUNTS)
  @Transactional()
  async transfer(order: Transfer): Promise<void> {
    await this.locks.fence({ table: FENCE_TABLE });
    await this.move(order);
  }

  /** With no transaction, nothing stops a process that freezes after its read from writing old balances when it wakes. */
  @WithLock(ACCOUNTS)
  async transferUnfenced(order: Transfer): Promise<void> {
    await this.move(order);
  }

  private async move({ from, to, amount }: Transfer): Promise<void> {
    const accounts = this.database.tx.getRepository(Account);
    const source = await accounts.findOneByOrFail({ id: from });
    const target = await accounts.findOneByOrFail({ id: to });
    if (source.balance < amount) return;
    await sleep(15); // Stands in for a call to a fraud check.
    source.balance -= amount;
    target.balance += amount;
    // In the order of their ids, so that two writes can't deadlock.
    await accounts.upsert(from < to ? [source, target] : [target, source], ['id']);
  }
}
