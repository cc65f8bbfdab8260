import { Body, Controller, HttpException, Inject, Module, Post, type DynamicModule } from '@nestjs/common';
import { ClientsModule, Transport, type ClientProxy } from '@nestjs/microservices';
import { catchError, type Observable } from 'rxjs';
import type { NewOrder, Order } from './store.js';

@Controller('orders')
class GatewayController {
  constructor(@Inject('orders') private readonly orders: ClientProxy) {}

  /** A lock's error arrives as `{ statusCode, code, message }`, which is safe to pass on. */
  @Post()
  place(@Body() order: NewOrder): Observable<Order> {
    return this.orders.send<Order>('orders.place', order ?? {}).pipe(
      catchError((error: { statusCode?: number }) => {
        throw error.statusCode ? new HttpException(error, error.statusCode) : error;
      }),
    );
  }
}

/** Turns HTTP requests into messages. It takes no locks itself. */
@Module({ controllers: [GatewayController] })
export class GatewayModule {
  static to(options: { host: string; port: number }): DynamicModule {
    const clients = ClientsModule.register([{ name: 'orders', transport: Transport.TCP, options }]);
    return { module: GatewayModule, imports: [clients] };
  }
}
