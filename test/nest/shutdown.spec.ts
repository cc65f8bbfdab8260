import { expect, test } from '@jest/globals';
import { EventEmitter2, EventEmitterModule } from '@nestjs/event-emitter';
import { memory } from 'nestjs-distributed';
import pg from 'pg';
import { startApp } from '../support/app.js';
import { Child } from '../support/child.js';
import { onCleanup } from '../support/cleanup.js';
import { PostgresServer } from '../support/postgres-server.js';
import { gate, sleep } from '../support/time.js';

test('on SIGTERM a locked cron job finishes before TypeORM disconnects', async () => {
  const { url } = await PostgresServer.start();
  const database = new pg.Client(url);
  await database.connect();
  onCleanup(() => database.end());
  await database.query('CREATE TABLE steps (name text)');
  const child = await Child.start('nightly-job', { url });
  await child.event('begun');
  child.process.kill('SIGTERM');
  await child.exited;
  expect(child.output).not.toContain('ERROR');
  expect((await database.query('SELECT name FROM steps')).rows).toEqual([{ name: 'begun' }, { name: 'done' }]);
});

/** An application with another module, whose shutdown hooks are noted. */
async function start(shutdownTimeout: number, onDestroy = () => {}) {
  const steps: string[] = [];
  const useValue = {
    onModuleDestroy: () => (steps.push('destroyed'), onDestroy()),
    onApplicationShutdown: () => steps.push('disconnected'),
  };
  const metadata = { imports: [EventEmitterModule.forRoot()], providers: [{ provide: 'other', useValue }] };
  const started = await startApp({ strategy: memory(), shutdownTimeout }, metadata);
  const work = (name: string) => started.locks.withLock('key', async () => steps.push(await sleep(30, name)));
  return { ...started, steps, work };
}

test('holders and queued events end before any module is destroyed, and a later holder before any disconnects', async () => {
  const { app, steps, work } = await start(50_000, () => void work('late').catch(() => {}));
  const emitter = app.get(EventEmitter2).on('placed', () => work('event'));
  void work('holder');
  emitter.emit('placed');
  await app.close();
  expect(steps).toEqual(['holder', 'event', 'destroyed', 'late', 'disconnected']);
});

test('a holder that outlasts shutdownTimeout holds nothing up any longer, and loses its lock', async () => {
  const { app, locks, steps } = await start(50);
  const [entered, mayEnd] = [gate(), gate()];
  const outcome = locks.withLock('key', () => (entered.open(), mayEnd.opened)).catch((error) => error.code);
  await entered.opened;
  await app.close();
  mayEnd.open();
  expect([steps, await outcome]).toEqual([['destroyed', 'disconnected'], 'LOCK_LOST']);
});
