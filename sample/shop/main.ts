// One instance of the shop: the gateway on PORT, and the orders microservice on ORDERS_PORT.
import { NestFactory } from '@nestjs/core';
import { Transport, type MicroserviceOptions } from '@nestjs/microservices';
import { GatewayModule } from './gateway.module.js';
import { OrdersModule } from './orders.module.js';

const host = '127.0.0.1';
const port = Number(process.env.PORT ?? 3000);
const address = { host, port: Number(process.env.ORDERS_PORT ?? port + 1000) };

const orders = await NestFactory.createMicroservice<MicroserviceOptions>(OrdersModule, {
  transport: Transport.TCP,
  options: { ...address, gracefulShutdown: true },
});
await orders.listen();
const gateway = await NestFactory.create(GatewayModule.to(address));
await gateway.listen(port, host);

// With an application in each process, each would call enableShutdownHooks() instead.
for (const signal of ['SIGINT', 'SIGTERM']) process.once(signal, () => gateway.close().then(() => orders.close()));
console.log(`Try: curl -d sku=hat http://${host}:${port}/orders`);
