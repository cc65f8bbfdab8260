import { execFileSync, spawn } from 'node:child_process';
import { join } from 'node:path';
import { freePort } from '../test/support/ports.js';
import { Program, scratchFolder } from '../test/support/program.js';
import { until } from '../test/support/time.js';

export interface Link {
  /** Added to each round trip, half each way, in milliseconds. */
  delay?: number;
  /** What the link carries towards the server. Requests beyond it queue up, as before a server that is too slow. */
  bytesPerSecond?: number;
}

const proxies: Program[] = [];

/** The port that leads to the server at `port` through a proxy in a process of its own, or `port` itself if none is needed. */
export async function through(port: number, { delay = 0, bytesPerSecond = 0 }: Link) {
  if (delay === 0 && bytesPerSecond === 0) return port;
  const program = join(scratchFolder(), 'link');
  execFileSync('gcc', ['-O2', '-o', program, 'bench/link.c']);
  const entrance = await freePort();
  const proxy = new Program(spawn(program, [entrance, port, delay * 1000, bytesPerSecond].map(String)));
  await until(() => proxy.output.includes('ready'));
  proxies.push(proxy);
  return entrance;
}

/** For a warm-up: far from its server, a library would make too few calls for its code to be compiled. */
export async function withoutDelay(work: () => Promise<unknown>) {
  for (const proxy of proxies) proxy.process.kill('SIGUSR1');
  await work();
  for (const proxy of proxies) proxy.process.kill('SIGUSR2');
}
