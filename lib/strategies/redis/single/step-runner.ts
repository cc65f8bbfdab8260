import type { Step } from '../connection/script.js';
import type { Names } from '../names.js';
import type { Topology } from './topology.js';

type Traits = Pick<Step, 'unconfirmed' | 'priority' | 'helpers'>;

/** Sends steps of the lock script, each with the counter and the helper keys that go with its key. */
export class StepRunner {
  constructor(
    private readonly topology: Topology,
    private readonly names: Names,
  ) {}

  send(key: string, step: Omit<Step, 'key' | 'counter'>): void {
    // Every step gets the same fields, which keeps the code that reads them fast.
    const {
      encode,
      answered,
      failed,
      priority,
      grantsNothing,
      light = false,
      heavy = false,
      unconfirmed = false,
    } = step;
    const counter = this.topology.counterOf(key);
    const helpers = step.helpers ?? this.topology.helpersOf(key);
    this.topology.send({
      key,
      counter,
      helpers,
      light,
      heavy,
      priority,
      unconfirmed,
      grantsNothing,
      encode,
      answered,
      failed,
    });
  }

  run<Reply>(key: string, args: (string | number)[], traits?: Traits): Promise<Reply> {
    return new Promise((resolve, failed) =>
      this.send(key, { ...traits, encode: () => args, answered: resolve as Step['answered'], failed }),
    );
  }

  /** The same for a step that touches the result of `lock`. */
  runOnResult<Reply>(lock: string, args: (string | number)[], traits?: Traits): Promise<Reply> {
    return this.run(lock, args, { ...traits, helpers: this.withResult(lock) });
  }

  /** The keys that such a step declares. */
  withResult(lock: string): string[] {
    return [...(this.topology.helpersOf(lock) ?? []), this.names.helper(lock, 'result')];
  }
}
