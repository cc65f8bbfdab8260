import { ignore } from '../../core/caught.js';
import { BackendUnavailableError } from '../../core/errors.js';
import { backOff } from '../../core/server/back-off.js';
import type { Epoch, Recovery } from '../../core/server/recovery.js';
import { clearTimeout, now, setImmediate, setTimeout } from '../shared/real-time.js';
import { decodeBatch, encodeBatch, kindOf, KINDS, LATER, needsResults } from './batch.js';
import type { Action, BatchFailure, BatchOutcome, Kind } from './batch.js';
import type { CommandConnection } from './command-connection.js';
import { ConnectionFailure, SILENCE_TIMEOUT } from './connection.js';
import { FailingKeys, type FailingKey } from './failing-keys.js';

/** The server's epoch, and when the server was started, in Unix milliseconds. */
export type StoredEpoch = Epoch & { readonly started: number };

/**
 * Each round trip takes this many steps from each lane, in this order, so that no lane can starve another. `parked` has the
 * requests that found the table of results locked.
 */
const SHARES = { epoch: 1, reclaims: 1024, holders: 1024, requests: 256, repairs: 256, parked: 256, reads: 64 };
export type Lane = keyof typeof SHARES;
const LANES = Object.keys(SHARES) as Lane[];

/** Something to send. */
export interface Step {
  lane: Lane;
  readonly action: Action;
  /**
   * After a broken connection an `'unsafe'` step fails, and a `'safe'` one gets one more try. A `'persistent'` one stays until
   * it is answered or withdrawn, and its `failed` is only called when the server refuses it.
   */
  readonly repeat: 'unsafe' | 'safe' | 'persistent';
  /** Whether the server may have run it. */
  sent?: boolean;
  /** `sentAt` is a reading of `performance.now()` from before the server ran it. */
  answered(answer: unknown, sentAt: number): void;
  failed?(error: BackendUnavailableError, since?: number): void;
}

/** Each step takes an advisory lock. By default the server has room for 64 for each connection, and a process has two. */
const STEPS_PER_BATCH = 128;
/** How many hex digits of results a round trip carries, apart from the last result. */
const MAX_VALUES = 1_000_000;
const MAX_UNFLUSHED = 4096;
/** How long a batch waits for a key, a row or the table of results. Autovacuum gives way well within this time. */
const LOCK_TIMEOUT = 200;
const PARKED_RETRY_DELAY = 100;
/** How often the queue checks whether a pause is over, when it has only steps that are held back. */
const PAUSE_CHECK = 10;

/** The server ended the session for being idle, so it has not run what was on its way. */
const IDLE_SESSION_TIMEOUT = '57P05';
/** A lock timeout and a deadlock. Another session is in the way, and may soon be gone. */
const BLOCKED = new Set(['55P03', '40P01']);

/** The steps of one transaction. */
interface Batch {
  readonly steps: Step[];
  /** Set if the batch is for that key alone. */
  readonly key?: FailingKey | undefined;
}

/** Decides what is sent next. All the steps that gather during one round trip go together in the next, and share its commit. */
export class StepQueue {
  /** Missing with a `grace` of 0. */
  recovery: Recovery<StoredEpoch> | undefined;
  /** The present outage, once a second attempt has failed too. */
  outage: { readonly failure: ConnectionFailure; readonly since: number } | undefined;
  /** Hears of each grant that a batch has made to this process, also to a waiter that had no step in it. */
  onGranted: (request: number, token: number, sentAt: number) => void = ignore;
  /** Called after each failed attempt while the server is of no use. */
  onOutage: (error: BackendUnavailableError, since?: number) => void = ignore;
  /** A step stays in its lane until it is answered, so a failure leaves the order as it was. */
  readonly #lanes = Object.fromEntries(LANES.map((lane) => [lane, new Set<Step>()])) as Record<Lane, Set<Step>>;
  readonly #failingKeys = new FailingKeys();
  /** When the table of results was last found locked. Until a step gets through, no batch waits for it. */
  #resultsLockedAt: number | undefined;
  /** Releases that the server has confirmed, but may not have on its disk. */
  #unflushed: Action[] = [];
  #clock = { local: -Infinity, server: 0 };
  #failingSince = 0;
  #busy = false;
  #closed: BackendUnavailableError | undefined;
  #timer: NodeJS.Timeout | undefined;

  constructor(readonly connection: CommandConnection) {
    connection.onStall = (failure) => this.#reportOutage(failure);
    connection.onEnd = () => {
      this.repeatReleases();
      this.recovery?.check();
    };
  }

  add(step: Step): void {
    if (this.#closed) return this.#rejectAsClosed(step);
    this.#lanes[step.lane].add(step);
    this.wake();
  }

  /** The step is not sent, or not sent again, and hears nothing more. It returns false if the step had left the queue. */
  withdraw(step: Step): boolean {
    return this.#lanes[step.lane].delete(step);
  }

  /** Resolves to the step's answer. */
  run<Answer>(lane: Lane, action: Action, repeat: 'safe' | 'unsafe' = 'safe'): Promise<Answer> {
    return new Promise((resolve, failed) =>
      this.add({ lane, action, repeat, answered: (answer) => resolve(answer as Answer), failed }),
    );
  }

  /** Sends a step that nobody waits for, until it is answered. */
  insist(lane: Lane, action: Action, answered: Step['answered'] = ignore): void {
    this.add({ lane, action, repeat: 'persistent', answered });
  }

  /** A reading of `performance.now()` that is no later than that reading of the server's clock, whichever way it has stepped. */
  localTimeBefore(serverTime: number): number {
    return this.#clock.local + Math.min(0, serverTime - this.#clock.server);
  }

  /** The server may have crashed, which undoes the latest releases. */
  repeatReleases(): void {
    for (const action of this.#unflushed.splice(0)) this.insist('repairs', action);
  }

  /** Tells every step and every waiter that the server is of no use for now. */
  failAll(error: BackendUnavailableError, since?: number): void {
    for (const step of this.#allSteps())
      if (step.repeat !== 'persistent' && this.withdraw(step)) step.failed?.(error, since);
    this.onOutage(error, since);
  }

  close(): void {
    this.#closed = new BackendUnavailableError(`The connection to ${this.connection.server} was closed.`);
    clearTimeout(this.#timer);
    this.connection.close();
    for (const step of this.#allSteps()) if (this.withdraw(step)) this.#rejectAsClosed(step);
  }

  #rejectAsClosed(step: Step): void {
    if (step.repeat !== 'persistent') step.failed?.(this.#closed!, performance.now());
  }

  #allSteps(): Step[] {
    return LANES.flatMap((lane) => Array.from(this.#lanes[lane]));
  }

  /** Sends what is due, unless a round trip is under way. */
  readonly wake = (): void => {
    if (this.#busy) return;
    this.#busy = true;
    clearTimeout(this.#timer);
    setImmediate(this.#send);
  };

  readonly #send = async (): Promise<void> => {
    if (this.#closed) return;
    const { connection } = this;
    let batches = this.#take();
    // After a failure we send even an empty batch, to learn when the server is back.
    if (connection.failures === 0 && batches.length === 0) {
      this.#busy = false;
      if (LANES.some((lane) => this.#lanes[lane].size > 0)) this.#timer = setTimeout(this.wake, PAUSE_CHECK);
      return;
    }
    if (connection.failures === 0) this.#failingSince = performance.now();
    try {
      if (connection.needsConnecting) {
        batches = [];
        await connection.connect();
        batches = this.#take();
      }
      await (this.#exchangeAlone(batches) ?? this.#exchange(batches));
      setImmediate(this.#send);
    } catch (error) {
      if (this.#closed) return;
      const failure = error instanceof ConnectionFailure ? error : new ConnectionFailure(`${error}`);
      if (failure.driverCode !== IDLE_SESSION_TIMEOUT) {
        for (const step of batches.flatMap(({ steps }) => steps))
          if (step.repeat === 'unsafe' && this.withdraw(step)) step.failed?.(failure, this.#failingSince);
      }
      // One broken connection is routine. It becomes an outage when the next one fails too.
      const failures = ++connection.failures;
      if (failures > 1) this.#reportOutage(failure);
      this.#timer = setTimeout(this.#send, failures === 1 ? 0 : backOff(failures, 10, 300));
    }
  };

  #take(): Batch[] {
    const batches: Record<Kind, Batch[]> = { stores: [], locks: [], lookUps: [], reads: [] };
    const filling = new Map<Kind | FailingKey, Batch>();
    const isDue = this.#failingKeys.nextRoundTrip();
    const batchFor = (action: Action): Batch | undefined => {
      const [kind, key] = [kindOf(action), this.#failingKeys.find(action)];
      const last = filling.get(key ?? kind);
      if (last && kind !== 'reads' && last.steps.length < STEPS_PER_BATCH) return last;
      if (key && !isDue(key)) return undefined;
      const batch = { steps: [], key };
      filling.set(key ?? kind, batch);
      batches[kind].push(batch);
      return batch;
    };

    let values = 0;
    for (const lane of LANES) {
      let room = this.#shareOf(lane);
      for (const step of this.#lanes[lane]) {
        if (room === 0) break;
        const size = step.action.value?.length ?? 0;
        const batch = size > 0 && values > MAX_VALUES ? undefined : batchFor(step.action);
        if (!batch) continue;
        batch.steps.push(step);
        values += size;
        room--;
      }
    }
    return KINDS.flatMap((kind) => batches[kind]);
  }

  #shareOf(lane: Lane): number {
    const { recovery } = this;
    if (recovery && lane !== 'epoch') {
      if (!recovery.verified) return 0;
      // In a closed epoch the locks are put back first. Then go the lanes that take no lock and no new worker slot.
      const takesNothing = this.#lanes.reclaims.size === 0 && (lane === 'holders' || lane === 'reads');
      if (!recovery.open && lane !== 'reclaims' && !takesNothing) return 0;
    }
    // While the table of results is locked, one parked request now and then finds out for all of them.
    if (lane !== 'parked' || this.#resultsLockedAt === undefined) return SHARES[lane];
    return now() < this.#resultsLockedAt + PARKED_RETRY_DELAY ? 0 : 1;
  }

  /** Tries the short way, if there is only one step and it has not been sent before. */
  #exchangeAlone(batches: Batch[]): Promise<void> | undefined {
    if (batches.length !== 1 || batches[0]!.steps.length !== 1 || batches[0]!.key) return undefined;
    const step = batches[0]!.steps[0]!;
    if (step.sent || this.#resultsLockedAt !== undefined) return undefined;
    const { action } = step;
    const sentAt = performance.now();
    const reply = this.connection.sendAlone(action, this.recovery?.epoch?.started);
    if (!reply) return undefined;
    step.sent = true;
    return reply.then((answer) => {
      this.outage = undefined;
      if (answer === null) {
        // The step goes in a batch next. A miss has changed nothing, unless an ask took its key and then could not flush.
        step.sent = action.action === 'ask';
        return;
      }
      // A grant waits for the disk, and takes all earlier commits there with it.
      if (action.action === 'ask') this.#unflushed.length = 0;
      if (action.action === 'release') this.#noteUnflushed([action]);
      if (this.withdraw(step)) step.answered(action.action === 'ask' ? Number(answer) : answer, sentAt);
    });
  }

  #noteUnflushed(releases: Action[]): void {
    this.#unflushed.push(...releases);
    if (this.#unflushed.length > 2 * MAX_UNFLUSHED) this.#unflushed = this.#unflushed.slice(-MAX_UNFLUSHED);
  }

  async #exchange(batches: Batch[]): Promise<void> {
    // An empty batch shows that the server takes writes. Polls and sweeps show it that this process is alive.
    if (batches.length === 0) batches.push({ steps: [] });
    const resultsTimeout = this.#resultsLockedAt === undefined ? LOCK_TIMEOUT : 1;
    const encoded = batches.map(({ steps, key }) =>
      encodeBatch(steps.map(markAsSent), key?.lockTimeout ?? LOCK_TIMEOUT, resultsTimeout, this.recovery?.epoch?.id),
    );
    const sentAt = performance.now();
    const { flushed, replies } = await this.connection.send(encoded);
    this.outage = undefined;

    if (flushed) this.#unflushed.length = 0;
    for (const [index, reply] of replies.entries()) {
      if ('failure' in reply) this.#batchFailed(batches[index]!, reply.failure);
      else this.#batchAnswered(batches[index]!, reply, sentAt, flushed);
    }
  }

  #batchAnswered({ steps, key }: Batch, outcome: BatchOutcome, sentAt: number, flushed: boolean): void {
    const actions = steps.map(({ action }) => action);
    this.#clock = { local: sentAt, server: outcome.now };
    if (key) this.#failingKeys.succeeded(key);
    if (actions.some(needsResults)) this.#resultsLockedAt = undefined;
    if (!flushed) this.#noteUnflushed(actions.filter(({ action }) => action === 'release'));
    const { answers, granted } = decodeBatch(actions, outcome);
    for (const [index, step] of steps.entries())
      if (answers[index] !== LATER && this.withdraw(step)) step.answered(answers[index], sentAt);
    for (const [request, token] of granted) if (token > 0) this.onGranted(request, token, sentAt);
  }

  /** The server has undone the batch. Its steps are sent again, unless they are known to be at fault. */
  #batchFailed({ steps, key }: Batch, { stage, code, message }: BatchFailure): void {
    // This attempt has left no trace, so a step counts as sent only if an earlier attempt may have run it.
    for (const step of steps) step.sent = step.action.again === true;
    if (stage === 'epoch') return this.recovery!.doubt();
    let cause = message.replace(/\.$/, '');
    if (stage === 'results') {
      this.#resultsLockedAt = now();
      if (BLOCKED.has(code)) cause = 'another session has locked the table once_results, as VACUUM FULL does';
    } else if (key) {
      this.#failingKeys.failedAgain(key);
      if (BLOCKED.has(code) && now() < key.since + SILENCE_TIMEOUT) return;
      if (BLOCKED.has(code)) cause = 'another session keeps this key or its rows locked';
    } else if (steps.some(({ action }) => kindOf(action) !== 'reads')) {
      for (const { action } of steps) this.#failingKeys.suspect(action);
      return;
    }
    const error = new BackendUnavailableError(`${this.connection.server} refused the request: ${cause}.`);
    for (const step of steps) {
      if (!this.#lanes[step.lane].has(step)) continue;
      if (step.repeat !== 'persistent') this.withdraw(step);
      else if (stage === 'results') this.#park(step);
      step.failed?.(error);
    }
  }

  #park(step: Step): void {
    this.withdraw(step);
    step.lane = 'parked';
    this.add(step);
  }

  #reportOutage(failure: ConnectionFailure): void {
    this.outage = { failure, since: this.#failingSince };
    this.failAll(failure, this.#failingSince);
  }
}

function markAsSent(step: Step): Action {
  if (step.sent) step.action.again = true;
  step.sent = true;
  return step.action;
}
