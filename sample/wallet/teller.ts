// One instance of the wallet. It makes random transfers until the main process says stop, and then reports how they went.
import { randomInt } from 'node:crypto';
import { subscribe } from 'node:diagnostics_channel';
import { ClsPluginTransactional } from '@nestjs-cls/transactional';
import { TransactionalAdapterTypeOrm } from '@nestjs-cls/transactional-adapter-typeorm';
import { Module } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { TypeOrmModule } from '@nestjs/typeorm';
import { ClsModule } from 'nestjs-cls';
import { DistributedModule, LOCK_CHANNELS, LockLostError } from 'nestjs-distributed';
import { DataSource } from 'typeorm';
import { strategyFromEnvironment } from '../strategy.js';
import { ACCOUNT_COUNT, DATABASE } from './database.js';
import { WalletService } from './wallet.service.js';

export interface Report {
  made: number;
  /** Transfers whose lock ran out while this process was frozen. */
  interrupted: number;
  /** Transfers that failed although their lock was still held. */
  refused: number;
}

@Module({
  imports: [
    TypeOrmModule.forRoot(DATABASE),
    ClsModule.forRoot({
      plugins: [
        new ClsPluginTransactional({ adapter: new TransactionalAdapterTypeOrm({ dataSourceToken: DataSource }) }),
      ],
    }),
    DistributedModule.forRoot({
      strategy: strategyFromEnvironment(),
      namespace: 'wallet',
      lock: { ttl: 500, wait: '30s' },
      snowflake: false,
    }),
  ],
  providers: [WalletService],
})
class WalletModule {}

const app = await NestFactory.createApplicationContext(WalletModule, { logger: ['error'] });
const wallet = app.get(WalletService);
let order: 'fenced' | 'unfenced' | 'stop' = 'stop';
let lost = false;
subscribe(LOCK_CHANNELS.acquired, () => process.send!('locked'));
subscribe(LOCK_CHANNELS.lost, () => (lost = true));

async function work(): Promise<Report> {
  const report = { made: 0, interrupted: 0, refused: 0 };
  while (order !== 'stop') {
    const from = randomInt(ACCOUNT_COUNT);
    const transfer = { from, to: (from + randomInt(1, ACCOUNT_COUNT)) % ACCOUNT_COUNT, amount: randomInt(1, 100) };
    lost = false;
    try {
      await (order === 'fenced' ? wallet.transfer(transfer) : wallet.transferUnfenced(transfer));
      report.made++;
    } catch (error) {
      if (!(error instanceof LockLostError)) throw error;
      report[lost ? 'interrupted' : 'refused']++;
    }
  }
  return report;
}

process.on('message', async (message: typeof order) => {
  order = message;
  if (order !== 'stop') process.send!(await work());
});
process.on('disconnect', () => void app.close());
process.send!({});
