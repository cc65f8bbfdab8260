// What happened in a run. Every time is a reading of `moment()`, so times from different processes compare.
import { appendFileSync, openSync, readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';

/** A promise that the manual doesn't make under some fault. `confirmed` is exclusion with `minReplicas`. */
export type Waiver = 'exclusion' | 'confirmed' | 'tokens' | 'ids';

/**
 * What may happen to a fault's target without the package being to blame: its calls are refused; its locks are lost; it is
 * slow to take and give back a key, and so delays itself and others; or what it has on a server stays there until it expires.
 */
export const EXCUSES = ['refusals', 'losses', 'delays', 'remains'] as const;
export type Excuse = (typeof EXCUSES)[number];

/** A call was made. Its keys may stay taken for `keep` ms after it. The lanes `revoke` and `forget` take no lock. */
export interface Question {
  type: 'ask';
  call: number;
  lane: string;
  keys: string[];
  shared?: boolean;
  ttl?: number;
  keep?: number;
  maxHold?: number;
  /** For `once`: how long its result is stored. */
  keepResult?: number;
  /** It is an event, or nobody awaits it, so it must wait for as long as it takes. */
  patient?: boolean;
  /** The call whose handler started it without awaiting it. */
  startedBy?: number;
  /** For a run of the scheduled job: its tick, in Unix milliseconds. */
  due?: number;
}

/** A handler began, or a lease. It was asked for at `asked`, and its keys stay taken for `keep` ms whatever becomes of it. */
export interface Entry {
  type: 'enter';
  call: number;
  asked: number;
  kind: 'exclusive' | 'shared' | 'limited';
  limit: number;
  tokens: Record<string, number>;
  keep?: number;
  confirmed?: boolean;
}

/** A row of the wallet's ledger. `receipt` names the attempt that wrote it. */
export interface Transfer {
  readonly id: number;
  readonly payer: number;
  readonly payee: number;
  readonly amount: number;
  readonly receipt: string;
}

export interface Books {
  accounts: { id: number; balance: number }[];
  transfers: Transfer[];
}

export type Happening =
  // Written by an application:
  | Question
  | Entry
  /** A lease is being changed, or has been. It stands until then, in place of what was known before. */
  | { type: 'kept'; call: number; until: number }
  /** What a holder was told at some moment after `at`. One that only listens to its signal has no `held`. */
  | { type: 'read'; call: number; held?: boolean; aborted: boolean }
  /** A run of the job has lost its lock, which it keeps beyond its own end. */
  | { type: 'lost'; call: number }
  /** `outcome` is `ok`, or why not. `left` is from before the handler returned. A `result` of `once` names the call that ran. */
  | { type: 'settle'; call: number; lane: string; outcome: string; left?: number; result?: string }
  /** Ids in the order of their issue, as runs of consecutive numbers. */
  | { type: 'ids'; slot: number; runs: [first: string, count: number][] }
  /** The server acknowledged a write to a worker slot. */
  | { type: 'reserve'; slot: number; asked: number }
  /** A transfer's transaction has committed, and its caller got this receipt. */
  | { type: 'paid'; id: number; receipt: string }
  | { type: 'log'; message: string }
  /**
   * The machine kept it from running for much of the time since `from`, and just now for `atOnce` ms without a break.
   * The runner's stalls, and servers', affect all.
   */
  | { type: 'stall'; from: number; atOnce: number }
  // Written by the runner. `recovery` is how long a worker may take to get over an outage.
  | { type: 'begin'; lease: number; recovery: number; grace?: number; workers: string[]; lanes: string[] }
  | {
      type: 'fault';
      fault: number;
      name: string;
      target: string;
      waives: Waiver[];
      withinGrace?: boolean;
      excuses: readonly Excuse[];
      lanes?: string[];
    }
  | { type: 'heal'; fault: number }
  /** A round's faults have all healed. `judged` follows once work has resumed, or has had its time. */
  | { type: 'calm' | 'judged' }
  /** The job has had its time to complete the ticks up to this one. */
  | { type: 'owed'; due: number }
  | ({ type: 'books' } & Books)
  | { type: 'crash' | 'leftover'; message: string };

/** `by` is `runner`, or a worker's name and the count of its application's starts, such as `w2.5`. */
export type Event = Happening & { at: number; by: string };

export type Beginning = Extract<Happening, { type: 'begin' }>;

export const workerOf = (application: string) => application.split('.')[0]!;

/** Each event is with the kernel before the call returns, so a process that is killed takes none with it. */
export function recorder(file: string, by: string) {
  const descriptor = openSync(file, 'a');
  return (at: number, happening: Happening) =>
    appendFileSync(descriptor, `${JSON.stringify({ at, by, ...happening })}\n`);
}

export type Recorder = ReturnType<typeof recorder>;

/** All events by time. A last line that is still being written, or was cut off by a kill, is left out. */
export function readHistory(folder: string): Event[] {
  return readdirSync(folder)
    .flatMap((name) => readFileSync(join(folder, name), 'utf8').split('\n').slice(0, -1))
    .map((line) => JSON.parse(line) as Event)
    .sort((a, b) => a.at - b.at);
}
