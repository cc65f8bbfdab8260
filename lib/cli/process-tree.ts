import { readdirSync, readFileSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';

/** The signals that `run` passes on to its command. Those of the first list also tell it to stop. */
export const STOP_SIGNALS = ['SIGTERM', 'SIGINT', 'SIGHUP', 'SIGQUIT'] as const;
export const OTHER_SIGNALS = ['SIGUSR1', 'SIGUSR2', 'SIGWINCH'] as const;

/** How long `kill` blocks at most. A process that outlasts it is stuck in the kernel, and runs no more code of its own. */
const KILL_TIMEOUT = 1000;

/** Blocks the event loop. */
export const block = (ms: number): unknown => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, ms);

/** A command and every process that it starts. */
export class ProcessTree {
  /** The command's pid, which is also that of its session and its group. It is missing until the command has started. */
  leader: number | undefined;
  /** The members that were found last time. One that has cleared its environment and lost its parent is found only here. */
  #known = new Set<string>();

  constructor(
    /** The name of a variable in the environment of its processes. It finds a daemon that has left the session and lost its parent. */
    private readonly variable: string,
    /** The guard has that variable too, and is no member. */
    private readonly guard: number | undefined,
  ) {}

  /** Returns whether any process was there to get it. Each gets it once, since many take a second signal for "at once". */
  signal(signal: NodeJS.Signals | 0): boolean {
    if (process.platform !== 'linux') return this.#signalGroup(signal);
    const members = this.#members();
    if (members.some(({ group }) => group === this.leader)) this.#signalGroup(signal);
    for (const { pid, group } of members) if (group !== this.leader) send(pid, signal);
    return members.length > 0;
  }

  /** Ends them all before it returns, and so before this process can send a release. */
  kill(): void {
    // Stop the group first: finding them all takes a while, and the end of a parent would hide its children.
    this.#signalGroup('SIGSTOP');
    const deadline = performance.now() + KILL_TIMEOUT;
    while (this.signal('SIGKILL') && performance.now() < deadline) block(2);
  }

  async untilGone(): Promise<void> {
    while (this.signal(0)) await sleep(50);
  }

  #signalGroup(signal: NodeJS.Signals | 0): boolean {
    return this.leader !== undefined && send(-this.leader, signal);
  }

  #members(): Process[] {
    const all = readdirSync('/proc')
      .flatMap((name) => (/^\d+$/.test(name) && processOf(Number(name))) || [])
      .filter(({ pid, running }) => running && pid !== this.guard);
    const members = new Set(
      all.filter(
        ({ pid, session, identity }) =>
          session === this.leader || this.#known.has(identity) || readProc(pid, 'environ').includes(this.variable),
      ),
    );
    // A set's loop also visits what is added during it.
    for (const member of members) for (const each of all) if (each.parent === member.pid) members.add(each);
    this.#known = new Set([...members].map(({ identity }) => identity));
    return [...members];
  }
}

interface Process {
  readonly pid: number;
  readonly parent: number;
  readonly group: number;
  readonly session: number;
  /** Its pid and its start time, since a pid is used again. */
  readonly identity: string;
  /** False for a zombie, which stays for good in a container whose first process doesn't collect it. */
  readonly running: boolean;
  /** How a zombie has ended, as waitpid(2) gives it. */
  readonly waitStatus: number;
}

/** What Linux says of a process in `/proc/<pid>/stat`. On other systems it gives nothing. */
export function processOf(pid: number): Process | undefined {
  const stat = readProc(pid, 'stat');
  if (stat === '') return undefined;
  const fields = stat.slice(stat.lastIndexOf(')') + 2).split(' ');
  // proc(5) counts from 1, and the first two fields are the pid and the name.
  const field = (number: number): number => Number(fields[number - 3]);
  const [running, identity] = [fields[0] !== 'Z' && fields[0] !== 'X', `${pid} ${field(22)}`];
  return {
    pid,
    parent: field(4),
    group: field(5),
    session: field(6),
    identity,
    running,
    waitStatus: running ? 0 : field(52),
  };
}

function readProc(pid: number, file: 'stat' | 'environ'): string {
  try {
    return readFileSync(`/proc/${pid}/${file}`, 'latin1');
  } catch {
    return ''; // It has ended, or is another user's.
  }
}

function send(pid: number, signal: NodeJS.Signals | 0): boolean {
  try {
    return process.kill(pid, signal);
  } catch {
    return false;
  }
}
