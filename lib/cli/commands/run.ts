import { type ChildProcess, fork } from 'node:child_process';
import { randomUUID } from 'node:crypto';
import { on } from 'node:events';
import { existsSync, realpathSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { ignore } from '../../core/caught.js';
import { distributedSettings } from '../../core/distributed.options.js';
import { InvalidOptionsError } from '../../core/errors.js';
import { quote } from '../../core/lock/keys.js';
import type { Lock } from '../../core/lock/lock.js';
import { DEFAULT_WAIT, MIN_TTL } from '../../core/lock/lock.options.js';
import { duration } from '../../core/option-checks.js';
import { EXIT, statusAfter, statusOf } from '../exit-status.js';
import type { GuardMessage } from '../guard.js';
import { note } from '../output.js';
import { OTHER_SIGNALS, ProcessTree, STOP_SIGNALS } from '../process-tree.js';
import { connected, targetOf, type CommonFlags } from '../target.js';

/** As a shell reports them. */
const [NOT_EXECUTABLE, NOT_FOUND] = [126, 127];

type Flags = CommonFlags & { wait?: string; ttl?: string };

export async function run(flags: Flags, key: string, words: readonly string[]): Promise<number> {
  if (process.platform === 'win32') {
    throw new InvalidOptionsError("run needs Linux or macOS: on Windows it can't end a command's children. Use WSL.");
  }
  const wait = duration('--wait', flags.wait ?? DEFAULT_WAIT, 0, true);
  const target = await targetOf(flags, { migrate: true, holdsLock: true });
  // The module's ttl, not the call's: on ZooKeeper that sets the session timeout.
  if (flags.ttl !== undefined) target.lock = { ttl: duration('--ttl', flags.ttl, MIN_TTL) };
  const { shutdownTimeout } = distributedSettings(target);

  // Also while it connects: a container's first process ignores every signal that it has no handler for.
  let onStop: (signal: NodeJS.Signals) => void = (signal) => process.exit(statusAfter(signal));
  for (const signal of STOP_SIGNALS) process.on(signal, () => onStop(signal));

  // The guard starts before the connection is made, so that neither it nor the command inherits a socket.
  const command = new GuardedCommand(words, shutdownTimeout);
  await command.ready();

  return connected(target, async ({ locks }) => {
    const waiting = new AbortController();
    onStop = (signal) => waiting.abort(signal);
    const handler = (lock: Lock): Promise<number> => {
      onStop = (signal) => command.stop(signal);
      return command.run(lock);
    };
    try {
      return await locks.withLock(key, handler, { wait, signal: waiting.signal });
    } catch (error) {
      if (error === waiting.signal.reason) return statusAfter(error as NodeJS.Signals);
      const status = statusOf(error);
      if (status === EXIT.lost)
        note('The command has ended, and may have done part of its work: check before repeating it.');
      else if (status === EXIT.busy)
        note(
          `Someone else holds ${quote(key)}, so the command was not run. It waited ${wait} ms: for longer, give --wait with a unit, such as 10min.`,
        );
      else throw error;
      return status;
    }
  });
}

function remedyFor(program: string, error: string): string {
  if (error === 'EACCES') return 'It must be a file that this user may execute: see chmod +x.';
  if (existsSync(program) && program.includes('/'))
    return 'Check that the interpreter in its #! line exists, and that the line has no Windows line ending.';
  if (/[\s=]/.test(program)) return 'Give the program and each argument apart: no shell reads them.';
  return 'Check its name and PATH. Start a program of node_modules/.bin by its path, and a shell built-in with sh -c.';
}

/** The command under its lock, and the guard process that starts it. No process of the command outlives the lock. */
class GuardedCommand {
  readonly #guard: ChildProcess;
  readonly #messages: AsyncIterator<GuardMessage[]>;
  readonly #tree: ProcessTree;
  /** Resolves once a signal can reach the command. */
  #started: Promise<GuardMessage> | undefined;
  #killTimer: NodeJS.Timeout | undefined;

  constructor(
    private readonly words: readonly string[],
    private readonly timeToStop: number,
  ) {
    const variable = `DISTRIBUTED_RUN_${randomUUID().replaceAll('-', '')}`;
    // It has a session of its own, so that it outlives a kill of our whole process group.
    const guard = (this.#guard = fork(join(dirname(realpathSync(process.argv[1]!)), 'guard.js'), [variable], {
      detached: true,
      execArgv: [],
      env: { ...process.env, [variable]: '1' },
    }));
    this.#messages = on(guard, 'message', { close: ['close'] });
    this.#tree = new ProcessTree(variable, guard.pid);
  }

  async ready(): Promise<void> {
    if (!(await this.#hear()).ready) throw new Error('The guard process could not start, so the command was not run.');
  }

  /** Resolves to the command's status once all its processes have ended. */
  async run(lock: Lock): Promise<number> {
    const tree = this.#tree;
    lock.assertHeld();
    // A lost key passes on at once, so there is no time to ask the command to stop.
    lock.signal.addEventListener('abort', () => this.#kill());
    for (const signal of OTHER_SIGNALS) process.on(signal, () => this.#pass(signal));
    // Ctrl+Z would stop the renewals and not the command.
    process.on('SIGTSTP', ignore);
    this.#guard.send(this.words, ignore);
    try {
      const { pid, error } = await (this.#started = this.#hear());
      if (error !== undefined) {
        note(`Could not start ${quote(this.words[0])} (${error}). ${remedyFor(this.words[0]!, error)}`);
        return error === 'ENOENT' ? NOT_FOUND : NOT_EXECUTABLE;
      }
      tree.leader = pid;
      const { status } = await this.#hear();
      if (status === undefined) {
        tree.kill();
        if (lock.held)
          note('The guard process has died, so the command was killed. It may have done part of its work.');
      } else if (!this.#killTimer && tree.signal(0)) this.stop('SIGTERM');
      await tree.untilGone();
      return status ?? statusAfter('SIGKILL');
    } finally {
      clearTimeout(this.#killTimer);
      // The command's pid is free for reuse now, so nothing may signal it any more.
      this.#guard.kill('SIGKILL');
      tree.leader = undefined;
    }
  }

  stop(signal: NodeJS.Signals): void {
    this.#pass(signal);
    this.#killTimer ??= setTimeout(() => {
      note(`The command has not stopped ${this.timeToStop} ms after ${signal}. Killing it.`);
      this.#kill();
    }, this.timeToStop);
  }

  #pass(signal: NodeJS.Signals): void {
    void this.#started!.then(() => this.#tree.signal(signal));
  }

  #kill(): void {
    // The guard may be about to start the command.
    if (this.#tree.leader === undefined) this.#guard.kill('SIGKILL');
    this.#tree.kill();
  }

  /** The guard's next message, or an empty one if it has died. */
  async #hear(): Promise<GuardMessage> {
    return (await this.#messages.next()).value?.[0] ?? {};
  }
}
