import { once } from 'node:events';
import { connect, createServer, type Socket } from 'node:net';
import { onCleanup } from './cleanup.js';
import { freePort } from './ports.js';

type Direction = 'requests' | 'replies';
const BOTH: Direction[] = ['requests', 'replies'];

const OPENING_LENGTH = 16_384;
const LISTENS = /\r\n[ps]?subscribe\r\n|listen\s+["\w]/i;

/** One client's connection through a proxy. */
export class Connection {
  /** The first 16 kB that the client sent, to tell it from the others. */
  opening = '';
  dropped = false;
  lastTraffic = performance.now();
  /** When the server was sent something, if it has said nothing since. */
  askedAt: number | undefined;

  constructor(readonly sockets: readonly Socket[]) {}

  /** Whether it began with Redis's `SUBSCRIBE` or PostgreSQL's `LISTEN`. */
  get listens() {
    return LISTENS.test(this.opening);
  }

  /** Loses all its traffic for good, as when a NAT forgets it. Neither side is told, and `heal` doesn't mend it. */
  drop() {
    this.dropped = true;
  }

  /** Hangs up on both sides. */
  close() {
    for (const socket of this.sockets) socket.destroySoon();
  }
}

/** A TCP proxy on loopback that can lose, hold back and delay traffic, and reset connections. */
export class Proxy {
  /** Added to each chunk's journey, in milliseconds. Order is kept. */
  delay = 0;
  /** Hears how long the server itself was silent before each answer, in milliseconds. */
  onAnswer?: (ms: number) => void;
  readonly #mode: Record<Direction, 'pass' | 'hold' | 'drop'> = { requests: 'pass', replies: 'pass' };
  readonly #sockets = new Set<Socket>();
  readonly #held = new Set<() => void>();
  readonly #torn = new Set<Socket>();
  readonly #connections = new Set<Connection>();
  #idleCheck?: NodeJS.Timeout;
  #dropRepliesFrom?: string;

  private constructor(
    readonly port: number,
    /** Where new connections go. */
    public targetPort: number,
  ) {}

  static async start(targetPort: number) {
    const proxy = new Proxy(await freePort(), targetPort);
    const server = createServer({ noDelay: true, allowHalfOpen: true }, (client) => {
      const target = connect({ port: proxy.targetPort, host: '127.0.0.1', noDelay: true, allowHalfOpen: true });
      const connection = new Connection([client, target]);
      proxy.#connections.add(connection);
      client.on('close', () => proxy.#connections.delete(connection));
      client.on('data', (chunk: Buffer) => {
        const room = OPENING_LENGTH - connection.opening.length;
        if (room > 0) connection.opening += chunk.toString('latin1', 0, room);
      });
      target.on('data', () => {
        if (connection.askedAt !== undefined) proxy.onAnswer?.(performance.now() - connection.askedAt);
        connection.askedAt = undefined;
      });
      proxy.#relay(connection, client, target, 'requests');
      proxy.#relay(connection, target, client, 'replies');
    });
    await once(server.listen(proxy.port, '127.0.0.1'), 'listening');
    onCleanup(() => (proxy.endIdle(Infinity), proxy.reset(), once(server.close(), 'close')));
    return proxy;
  }

  get url() {
    return `redis://127.0.0.1:${this.port}`;
  }

  /** The connections that are open and not dropped, oldest first. */
  get connections() {
    return [...this.#connections].filter((connection) => !connection.dropped);
  }

  /** Drops the listening connections for good, and tells how many there were. Other and new connections pass. */
  dropListeners() {
    const listeners = this.connections.filter((connection) => connection.listens);
    for (const listener of listeners) listener.drop();
    return listeners.length;
  }

  /** Ends each connection that carries nothing for `ms`: closed as by a server, or dropped as by a NAT. `Infinity` stops it. */
  endIdle(ms: number, how: 'close' | 'drop' = 'close') {
    clearInterval(this.#idleCheck);
    if (ms === Infinity) return;
    this.#idleCheck = setInterval(() => {
      for (const connection of this.connections)
        if (performance.now() - connection.lastTraffic >= ms) connection[how]();
    }, ms / 10).unref();
  }

  /** Loses all traffic in one direction, or both. Neither side is told, not even when the other hangs up. */
  drop(direction?: Direction) {
    for (const each of direction ? [direction] : BOTH) this.#mode[each] = 'drop';
  }

  /**
   * Loses all replies once a request with that text has been passed on. With `drop`, the reply to a request of the client's own,
   * such as a check, may be lost first, and a client that waits for it never sends the request that the test is about.
   */
  dropRepliesFrom(text: string) {
    this.#dropRepliesFrom = text;
  }

  /** Keeps traffic back until `heal`. */
  hold(direction?: Direction) {
    for (const each of direction ? [direction] : BOTH) this.#mode[each] = 'hold';
  }

  /** Delivers what was held, resets the connections that lost bytes, and lets traffic pass again. */
  heal() {
    this.#mode.requests = this.#mode.replies = 'pass';
    this.#dropRepliesFrom = undefined;
    this.delay = 0;
    for (const socket of this.#torn) socket.destroy();
    this.#torn.clear();
    for (const deliver of this.#held) deliver();
  }

  /** Ends every open connection at once. */
  reset() {
    for (const socket of this.#sockets) socket.destroy();
  }

  #relay(connection: Connection, from: Socket, to: Socket, direction: Direction) {
    const queue: { chunk: Buffer | null; due: number }[] = [];
    const deliver = () => {
      this.#held.delete(deliver);
      if (connection.dropped) return;
      if (this.#mode[direction] === 'hold') return void this.#held.add(deliver);
      while (queue[0] && queue[0].due <= performance.now()) {
        const { chunk } = queue.shift()!;
        if (direction === 'requests') connection.askedAt ??= performance.now();
        if (direction === 'requests' && this.#dropRepliesFrom && chunk?.includes(this.#dropRepliesFrom))
          this.drop('replies');
        if (chunk) to.write(chunk);
        else to.destroySoon();
      }
      if (queue[0]) setTimeout(deliver, queue[0].due - performance.now()).unref();
    };
    const take = (chunk: Buffer | null) => {
      if (connection.dropped) return;
      connection.lastTraffic = performance.now();
      if (this.#mode[direction] === 'drop') return void this.#torn.add(from).add(to);
      if (queue.push({ chunk, due: performance.now() + this.delay }) === 1) deliver();
    };
    this.#sockets.add(from);
    from
      .on('data', take)
      .on('end', () => take(null))
      .on('error', () => {});
    from.on('close', () => (this.#sockets.delete(from), take(null)));
  }
}
