import type { ChildProcess } from 'node:child_process';
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { onCleanup } from './cleanup.js';

/** A process that a test started. It is killed at clean-up, unless an owner that outlives the test sees to that. */
export class Program {
  /** All that it wrote to its standard output and error. */
  output = '';
  /** Its exit code, or the signal that ended it. */
  readonly exited: Promise<number | string>;

  constructor(
    readonly process: ChildProcess,
    killAtCleanup = true,
  ) {
    for (const stream of [process.stdout, process.stderr])
      stream?.setEncoding('utf8').on('data', (text) => (this.output += text));
    this.exited = new Promise((resolve) => {
      process.once('exit', (code, signal) => resolve(code ?? signal!));
      process.on('error', (error) => process.pid === undefined && resolve((this.output += error.message)));
    });
    if (killAtCleanup) onCleanup(() => this.kill());
  }

  get running() {
    return this.process.exitCode === null && this.process.signalCode === null;
  }

  kill(signal: NodeJS.Signals = 'SIGKILL') {
    this.process.kill(signal);
    return this.exited;
  }

  freeze() {
    this.process.kill('SIGSTOP');
  }

  thaw() {
    this.process.kill('SIGCONT');
  }
}

/** An empty folder that is removed at clean-up. */
export function scratchFolder() {
  const folder = mkdtempSync(join(tmpdir(), 'nestjs-distributed-'));
  onCleanup(() => rmSync(folder, { recursive: true, force: true }));
  return folder;
}
