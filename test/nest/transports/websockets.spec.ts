import { once } from 'node:events';
import { expect, test } from '@jest/globals';
import { Module, UseGuards } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { WsAdapter } from '@nestjs/platform-ws';
import { MessageBody, SubscribeMessage, WebSocketGateway } from '@nestjs/websockets';
import { WithLock } from 'nestjs-distributed';
import { DistributedTestingModule } from 'nestjs-distributed/testing';
import { WebSocket } from 'ws';
import { onCleanup } from '../../support/cleanup.js';
import { BUSY, listen, LockingGuard, LOST, partsOf, UNAVAILABLE, Work } from './support.js';

@WebSocketGateway()
class Gateway {
  constructor(private readonly work: Work) {}

  @SubscribeMessage('handler')
  @WithLock('secret:{0}')
  async handler(@MessageBody() id: string) {
    return this.work.run(id);
  }

  @SubscribeMessage('service')
  service(@MessageBody() id: string) {
    return this.work.runLocked(id);
  }

  @SubscribeMessage('guard')
  @UseGuards(LockingGuard)
  guard() {
    return 'a';
  }
}

@Module({ imports: [DistributedTestingModule], providers: [Gateway, Work] })
class AppModule {}

test("a gateway's client gets the code and a plain message, wherever the lock is taken", async () => {
  const app = await NestFactory.create(AppModule, { logger: false });
  app.useWebSocketAdapter(new WsAdapter(app));
  const socket = new WebSocket((await listen(app)).replace('http', 'ws'));
  onCleanup(() => socket.terminate());
  await once(socket, 'open');
  async function send(event: string) {
    socket.send(JSON.stringify({ event, data: 'a' }));
    return JSON.parse(String((await once(socket, 'message'))[0]));
  }
  const exception = (body: object) => ({ event: 'exception', data: { status: 'error', ...body } });

  const { kit, work } = partsOf(app);
  for (const event of ['handler', 'service', 'guard']) {
    const free = kit.makeBusy('secret:a');
    expect(await send(event)).toEqual(exception(BUSY));
    free();
    const restore = kit.makeUnavailable();
    expect(await send(event)).toEqual(exception(UNAVAILABLE));
    restore();
    expect(await send(event)).toBe('a');
  }
  work.step = () => kit.loseLock('secret:a');
  expect(await send('handler')).toEqual(exception(LOST));
});
