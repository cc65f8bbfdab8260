import { randomUUID } from 'node:crypto';
import { zookeeper, type ZooKeeperOptions } from 'nestjs-distributed/zookeeper';
import { createDistributed } from 'nestjs-distributed/core';
import type { Backend, LockRequest, StrategyContext, Ticket } from '../../../lib/core/strategy.js';
import { Access } from '../../../lib/strategies/zookeeper/client/access.js';
import { Addresses } from '../../../lib/strategies/zookeeper/client/addresses.js';
import { Connection } from '../../../lib/strategies/zookeeper/client/connection.js';
import { loadDriver } from '../../../lib/strategies/zookeeper/client/driver.js';
import { Session } from '../../../lib/strategies/zookeeper/client/session.js';
import { Tree } from '../../../lib/strategies/zookeeper/client/tree.js';
import { readOptions } from '../../../lib/strategies/zookeeper/options.js';
import { onCleanup } from '../../support/cleanup.js';
import { Proxy } from '../../support/proxy.js';
import { until } from '../../support/time.js';
import type { ZooKeeperServer } from '../../support/zookeeper-server.js';

export const newKey = () => `key-${randomUUID()}`;

/** A backend that is closed at clean-up, with what it logged. */
export async function connect(options: ZooKeeperOptions, context: Partial<StrategyContext> = {}) {
  const logs: string[] = [];
  const log = (line: string) => void logs.push(line);
  const backend = await zookeeper(options).connect({
    namespace: undefined,
    ttl: 30_000,
    signal: AbortSignal.timeout(30_000),
    logger: { log, warn: log },
    ...context,
  });
  onCleanup(() => backend.close());
  return Object.assign(backend, { logs });
}

/** An application without Nest, which is closed at clean-up without waiting for its holders. */
export async function application(options: ZooKeeperOptions, more: object = {}) {
  const logger = { log() {}, warn() {} };
  const app = await createDistributed({
    strategy: zookeeper(options),
    snowflake: false,
    shutdownTimeout: 0,
    logger,
    ...more,
  });
  onCleanup(() => app.close());
  return app;
}

/** For each session that has ephemeral nodes, what their paths add to the transaction that ends it. */
export async function sessionBytes(server: ZooKeeperServer) {
  const [, listed = ''] = (await server.ask('dump')).split(/Sessions with Ephemerals.*\n|Connections dump/);
  const sessions = listed.split(/^0x.*:\n/m).map((paths) => paths.split('\n').filter((path) => path.startsWith('\t/')));
  return sessions.map((paths) => paths.reduce((sum, path) => sum + Buffer.byteLength(path) + 3, 0)).filter(Boolean);
}

export const times = <T>(count: number, make: (index: number) => T) =>
  Array.from({ length: count }, (_, at) => make(at));

/** A backend that reaches the server through a proxy of its own. */
export async function connectByProxy(server: ZooKeeperServer, options: Partial<ZooKeeperOptions> = {}) {
  const proxy = await Proxy.start(server.port);
  const backend = await connect({ connect: `127.0.0.1:${proxy.port}`, ...options });
  onCleanup(() => proxy.drop()); // Closing a session blocks the event loop, on which the proxy would have to answer.
  return { backend, proxy };
}

type Word = 'held' | 'busy' | 'lost' | 'failed' | 'refused';

/** A ticket with all that its observer has heard. */
export class Request {
  readonly heard: Word[] = [];
  readonly ticket: Ticket;
  token = 0;
  since = 0;
  duration = 0;
  /** When it was first granted. */
  grantedAt = Infinity;
  error?: Error;
  reason?: string;

  constructor(backend: Backend, key: string, request: Partial<LockRequest> = {}) {
    this.ticket = backend.request(
      { key, kind: 'exclusive', limit: 1, ttl: 30_000, queue: true, ...request },
      {
        held: (token, since, duration) => {
          Object.assign(this, { token, since, duration, grantedAt: Math.min(this.grantedAt, performance.now()) });
          this.heard.push('held');
        },
        busy: () => void this.heard.push('busy'),
        lost: (reason) => void (this.heard.push('lost'), (this.reason = reason)),
        failed: (error) => void (this.heard.push('failed'), (this.error = error)),
        refused: (error) => void (this.heard.push('refused'), (this.error = error)),
      },
    );
  }

  get deadline() {
    return this.since + this.duration;
  }

  /** Waits until that is the last thing that it heard. */
  async hears(word: Word) {
    await until(() => this.heard.at(-1) === word).catch(() => {
      throw new Error(`Expected ${word}, but heard: ${this.heard.join(' ')} ${this.error ?? ''}`);
    });
    return this;
  }

  async renew() {
    const { since } = this;
    this.ticket.renew();
    await until(() => this.since > since);
  }

  release() {
    return until(() => this.ticket.release().then(() => true));
  }
}

export const hold = (...request: ConstructorParameters<typeof Request>) => new Request(...request).hears('held');
export const wait = (...request: ConstructorParameters<typeof Request>) => new Request(...request).hears('busy');

/** Resolves with the ticket as soon as it is granted. */
export function take(backend: Backend, key: string, request: Partial<LockRequest> = {}) {
  return new Promise<Ticket>((resolve, reject) => {
    const ticket = backend.request(
      { key, kind: 'exclusive', limit: 1, ttl: 30_000, queue: true, ...request },
      { held: () => resolve(ticket), lost: () => reject(new Error('Lost')), busy() {}, failed() {} },
    );
  });
}

/** A client for looking at the server's nodes and changing them. */
export async function operator(options: ZooKeeperOptions) {
  const ignore = () => {};
  const settings = readOptions(options);
  const [addresses, logger] = [new Addresses(settings.servers), { log: ignore, warn: ignore }];
  const session = new Session({ driver: await loadDriver(), settings, addresses, timeout: 60_000, logger });
  onCleanup(() => session.close());
  await until(() => session.connection);
  return new Tree(session, new Access(undefined));
}

/** Sees each request of that kind that any backend of this process makes. */
export function spyOn<M extends 'list' | 'create' | 'delete' | 'get' | 'set' | 'stat' | 'restrict'>(
  method: M,
  spy: (this: Connection, original: Connection[M], ...args: Parameters<Connection[M]>) => void,
) {
  const original: any = Connection.prototype[method];
  Connection.prototype[method] = function (this: Connection, ...args: any) {
    spy.call(this, original.bind(this), ...args);
  };
  onCleanup(() => (Connection.prototype[method] = original));
}

export const failure = (promise: Promise<unknown>) =>
  promise.then(
    () => Promise.reject(new Error('It did not fail')),
    (error) => error,
  );
