import { AsyncLocalStorage } from 'node:async_hooks';
import { setTimeout as sleep } from 'node:timers/promises';
import { TestEnvironment } from 'jest-environment-node';

/** How long what is closing may take. A second `disconnect` of an ioredis client leaves a timer of 2 s. */
const TIME_TO_CLOSE = 3000;
const POLL = 20;

/**
 * The storages that the present file has used. Each file loads its own copy of every module, and so makes new ones. Node 20
 * gives every promise a property for each storage until that is disabled. After 30 files, a crowd of calls would take six
 * times the heap, and its worker longer to exit than Jest waits.
 */
const storages = new Set();
for (const name of ['run', 'enterWith']) {
  const original = AsyncLocalStorage.prototype[name];
  AsyncLocalStorage.prototype[name] = function (...args) {
    storages.add(this);
    return original.apply(this, args);
  };
}

/** The `resources` that remain after taking one away for each of `others`. They are names such as 'Timeout'. */
function without(resources, others) {
  const rest = [...resources];
  for (const other of others) if (rest.includes(other)) rest.splice(rest.indexOf(other), 1);
  return rest;
}

/** Keeps each test file from leaving anything behind in its worker. Jest only warns at the end of the run, and names no file. */
export default class TidyEnvironment extends TestEnvironment {
  /** The timers, sockets and processes that keep this process alive, and are Jest's own. */
  #ofJest;

  async setup() {
    await super.setup();
    // Node opens these two at their first use, which must not count against a test.
    void [process.stdout, process.stderr];
    const atFirst = process.getActiveResourcesInfo();
    // Without workers the reporter runs here too. Its timer of 100 ms must not cover for one that a test leaves.
    if (atFirst.includes('Timeout')) await sleep(150);
    this.#ofJest = without(atFirst, without(atFirst, process.getActiveResourcesInfo()));
  }

  /** An error from `teardown` would replace the file's results, and so hide a failed test that caused the leak. */
  async handleTestEvent({ name }, { unhandledErrors }) {
    if (name !== 'run_finish') return;
    const leftOpen = () => without(process.getActiveResourcesInfo(), this.#ofJest).join(', ');
    // The time is counted in polls, so that a starved process gets longer.
    for (let waited = 0; waited < TIME_TO_CLOSE; waited += POLL) {
      if (!leftOpen()) return;
      await sleep(POLL);
    }
    const left = leftOpen();
    if (left)
      unhandledErrors.push(new Error(`This file left open: ${left}. To see from where, add --detectOpenHandles.`));
  }

  async teardown() {
    await super.teardown();
    for (const storage of storages) storage.disable();
    storages.clear();
  }
}
