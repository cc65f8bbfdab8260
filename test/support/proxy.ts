import { once } from 'node:events';
import { connect, createServer, type Socket } from 'node:net';
import { onCleanup } from './cleanup.js';
import { freePort } from './ports.js';

type Direction = 'requests' | 'replies';
const BOTH: Direction[] = ['requests', 'replies'];

/** A TCP proxy on loopback that can lose, hold back and delay traffic, and reset connections. */
export class Proxy {
  /** Added to each chunk's journey, in milliseconds. Order is kept. */
  delay = 0;
  readonly #mode: Record<Direction, 'pass' | 'hold' | 'drop'> = { requests: 'pass', replies: 'pass' };
  readonly #sockets = new Set<Socket>();
  readonly #held = new Set<() => void>();
  readonly #torn = new Set<Socket>();

  private constructor(
    readonly port: number,
    /** Where new connections go. */
    public targetPort: number,
  ) {}

  static async start(targetPort: number) {
    const proxy = new Proxy(await freePort(), targetPort);
    const server = createServer({ noDelay: true, allowHalfOpen: true }, (client) => {
      const target = connect({ port: proxy.targetPort, host: '127.0.0.1', noDelay: true, allowHalfOpen: true });
      proxy.#relay(client, target, 'requests');
      proxy.#relay(target, client, 'replies');
    });
    await once(server.listen(proxy.port, '127.0.0.1'), 'listening');
    onCleanup(() => (proxy.reset(), once(server.close(), 'close')));
    return proxy;
  }

  get url() {
    return `redis://127.0.0.1:${this.port}`;
  }

  /** Loses all traffic in one direction, or both. Neither side is told, not even when the other hangs up. */
  drop(direction?: Direction) {
    for (const each of direction ? [direction] : BOTH) this.#mode[each] = 'drop';
  }

  /** Keeps traffic back until `heal`. */
  hold(direction?: Direction) {
    for (const each of direction ? [direction] : BOTH) this.#mode[each] = 'hold';
  }

  /** Delivers what was held, resets the connections that lost bytes, and lets traffic pass again. */
  heal() {
    this.#mode.requests = this.#mode.replies = 'pass';
    this.delay = 0;
    for (const socket of this.#torn) socket.destroy();
    this.#torn.clear();
    for (const deliver of this.#held) deliver();
  }

  /** Ends every open connection at once. */
  reset() {
    for (const socket of this.#sockets) socket.destroy();
  }

  #relay(from: Socket, to: Socket, direction: Direction) {
    const queue: { chunk: Buffer | null; due: number }[] = [];
    const deliver = () => {
      this.#held.delete(deliver);
      if (this.#mode[direction] === 'hold') return void this.#held.add(deliver);
      while (queue[0] && queue[0].due <= performance.now()) {
        const { chunk } = queue.shift()!;
        if (chunk) to.write(chunk);
        else to.destroySoon();
      }
      if (queue[0]) setTimeout(deliver, queue[0].due - performance.now()).unref();
    };
    const take = (chunk: Buffer | null) => {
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
