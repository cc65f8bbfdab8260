// The program that `run` starts its command through. It is a process of its own for two reasons:
// - If `run` is killed, even with `kill -9`, the guard is still there to end the command before the lock expires.
// - Node reports a command that a real-time signal has killed as "exit code 0". Linux shows the truth until the process is
//   collected, which Node does on its event loop. The guard can block its loop to read it; `run` has a lock to renew.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { ignore } from '../core/caught.js';
import { statusAfter } from './exit-status.js';
import { block, OTHER_SIGNALS, processOf, ProcessTree, STOP_SIGNALS } from './process-tree.js';

/** What the guard tells `run`, in this order. An `error` takes the place of the last two. */
export interface GuardMessage {
  readonly ready?: true;
  readonly pid?: number;
  /** As a shell reports it. */
  readonly status?: number;
  /** The code of the error for which the command could not be started. */
  readonly error?: string;
}

const POLL_INTERVAL = 20;
const SIGNAL_BITS = 0x7f;

const parent = process.ppid;
const tree = new ProcessTree(process.argv[2]!, process.pid);
const tell = (message: GuardMessage): unknown => process.send!(message, ignore);

async function runCommand([program, ...args]: string[]): Promise<number> {
  // A session of its own, so that its processes can be told from those of whoever started `run`.
  const child = spawn(program!, args, { stdio: 'inherit', detached: true });
  let killedBy = 0;
  if (child.pid !== undefined) {
    tell({ pid: (tree.leader = child.pid) });
    while (process.ppid === parent && processOf(child.pid)?.running) block(POLL_INTERVAL);
    killedBy = (processOf(child.pid)?.waitStatus ?? 0) & SIGNAL_BITS;
  }
  const [code, signal] = await once(child, 'exit');
  return signal || killedBy ? statusAfter(signal ?? killedBy) : code;
}

// Under this name it outlives a `pkill node` that ends `run`.
process.title = 'lock-guard';
// A service manager signals every process of its unit, and it is for `run` to pass a signal on.
for (const signal of [...STOP_SIGNALS, ...OTHER_SIGNALS]) process.on(signal, ignore);
process.on('message', (command: string[]) => {
  runCommand(command).then(
    (status) => tell({ status }),
    (error: NodeJS.ErrnoException) => tell({ error: error.code ?? error.message }),
  );
});
process.on('disconnect', () => {
  tree.kill();
  process.exit();
});
tell({ ready: true });
