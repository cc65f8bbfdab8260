import { spawn } from 'node:child_process';
import { createInterface } from 'node:readline';
import { Program } from './program.js';
import { jars, QUICK_START } from './zookeeper-server.js';

export const CURATOR_CLASS_PATH = jars(
  'curator-recipes',
  'curator-framework',
  'curator-client',
  'zookeeper',
  'zookeeper-jute',
  'guava',
  'slf4j-api',
  'slf4j-nop',
);

/** A Java process that locks with Curator's `InterProcessMutex`. It runs one command at a time. */
export class Curator extends Program {
  readonly #answers = createInterface(this.process.stdout!)[Symbol.asyncIterator]();

  /** Resolves once it is connected. */
  static async start(connect: string, javaFlags = QUICK_START) {
    const source = 'test/support/curator/CuratorPeer.java';
    const curator = new Curator(spawn('java', [...javaFlags, '-cp', CURATOR_CLASS_PATH, source, connect]));
    await curator.#answer();
    return curator;
  }

  /** Whether it got the lock within `wait` ms. */
  acquire(path: string, wait: number): Promise<boolean> {
    return this.#run('acquire', path, wait);
  }

  async release(path: string) {
    await this.#run('release', path);
  }

  /** Adds one to the number in `file` under the lock, `times` times. */
  async count(path: string, file: string, times: number) {
    await this.#run('count', path, file, times);
  }

  async #run(...words: (string | number)[]) {
    this.process.stdin!.write(`${words.join('\t')}\n`);
    return JSON.parse(await this.#answer());
  }

  async #answer(): Promise<string> {
    const { done, value } = await this.#answers.next();
    if (done) throw new Error(`Curator ended:\n${this.output}`);
    return value;
  }
}
