import { randomInt } from 'node:crypto';
import { createSocket } from 'node:dgram';
import { once } from 'node:events';
import { createServer } from 'node:net';
import { onCleanup } from './cleanup.js';

/**
 * A free loopback port that stays ours while its server restarts: it lies below the range of outgoing connections, and
 * the UDP port of the same number is held as a claim against other test processes.
 */
export async function freePort(): Promise<number> {
  for (;;) {
    const port = randomInt(10_000, 32_000);
    const claim = createSocket('udp4').unref();
    try {
      await once(claim.bind(port, '127.0.0.1'), 'listening');
      const probe = createServer().listen(port, '127.0.0.1');
      await once(probe, 'listening');
      await once(probe.close(), 'close');
      onCleanup(() => claim.close());
      return port;
    } catch (error) {
      claim.close();
      if ((error as NodeJS.ErrnoException).code !== 'EADDRINUSE') throw error;
    }
  }
}
