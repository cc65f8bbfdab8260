import type { Names } from '../names.js';
import type { Step } from '../connection/script.js';
import type { Topology } from './topology.js';

type Arguments = (string | number)[];
type Traits = Pick<Step, 'unconfirmed' | 'priority'>;

/** Runs single steps of the lock script, as promises. */
export class StepRunner {
  constructor(
    private readonly topology: Topology,
    private readonly names: Names,
  ) {}

  onLock<Reply>(lock: string, args: Arguments, traits?: Traits): Promise<Reply> {
    return this.#run(lock, this.topology.helpersOf(lock), args, traits);
  }

  onResult<Reply>(lock: string, args: Arguments, traits?: Traits): Promise<Reply> {
    return this.#run(lock, this.withResult(lock), args, traits);
  }

  /** The keys that a step on the result of `lock` declares. */
  withResult(lock: string): string[] {
    return [...(this.topology.helpersOf(lock) ?? []), this.names.helper(lock, 'result')];
  }

  onRecords<Reply>(hash: string, args: Arguments, traits: Traits): Promise<Reply> {
    return this.#run(hash, undefined, args, traits);
  }

  #run<Reply>(key: string, helpers: Step['helpers'], args: Arguments, traits: Traits | undefined): Promise<Reply> {
    const counter = this.topology.counterOf(key);
    return new Promise((resolve, failed) => {
      const answered = (reply: unknown): void => resolve(reply as Reply);
      this.topology.send({ key, counter, helpers, ...traits, encode: () => args, answered, failed });
    });
  }
}
