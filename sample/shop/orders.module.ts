import { Module } from '@nestjs/common';
import { ScheduleModule } from '@nestjs/schedule';
import { DistributedModule } from 'nestjs-distributed';
import { strategyFromEnvironment } from '../strategy.js';
import { OrdersController } from './orders.controller.js';
import { RestockingJob } from './restocking.job.js';
import { ShippingLeader } from './shipping.leader.js';
import { Store } from './store.js';

@Module({
  imports: [
    DistributedModule.forRoot({ strategy: strategyFromEnvironment(), namespace: 'shop' }),
    ScheduleModule.forRoot(),
  ],
  controllers: [OrdersController],
  providers: [Store, RestockingJob, ShippingLeader],
})
export class OrdersModule {}
