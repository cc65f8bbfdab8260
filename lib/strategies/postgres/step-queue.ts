import { BackendUnavailableError } from '../../core/errors.js';
import { backOff } from '../../core/server/back-off.js';
import type { Epoch, Recovery } from '../../core/server/recovery.js';
import { clearTimeout, now, setImmediate, setTimeout } from '../shared/real-time.js';
import { decodeBatch, encodeBatch, kindOf, KINDS, LATER, needsResults } from './batch.js';
import type { Action, BatchFailure, BatchOutcome, Kind } from './batch.js';
import type { CommandConnection } from './command-connection.js';
import { ConnectionFailure, SILENCE_TIMEOUT } from './connection.js';
import { FailingKeys, type FailingKey } from './failing-keys.js';

/** Something to send. */
export interface Step {
  readonly action: Action;
  /**
   * After a broken connection an `'unsafe'` step fails, and a `'safe'` one gets one more try. A `'persistent'` one hears of
   * each failure, and stays until it is answered or withdrawn.
   */
  readonly repeat: 'unsafe' | 'safe' | 'persistent';
  /** Whether the server may have run it. */
  sent?: boolean;
  /** `sentAt` is a reading of `performance.now()` from before the server ran it. */
  answered(answer: unknown, sentAt: number): void;
  failed?(error: BackendUnavailableError, since?: number): void;
}

/** What the queue needs from the rest of the backend. */
export interface StepQueueOwner {
  /** Missing with a `grace` of 0. */
  readonly recovery: Recovery<Epoch & { readonly started: number }> | undefined;
  granted(request: number, token: number, sentAt: number): void;
  /** Called after each failed attempt while the server is out of reach. */
  outage(error: BackendUnavailableError, since?: number): void;
}

/**
 * Each round trip takes this many steps from each lane, in this order, so that no lane can starve another. `parked` has the
 * requests that found the table of results locked.
 */
const SHARES = { epoch: 1, reclaims: 1024, holders: 1024, requests: 256, repairs: 256, parked: 256, reads: 64 };
export type Lane = keyof typeof SHARES;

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
  readonly steps: { readonly step: Step; readonly lane: Set<Step> }[];
  /** Set if the batch is for that key alone. */
  readonly key?: FailingKey | undefined;
}

/** Decides what is sent next. All the steps that gather during one round trip go together in the next, and share its commit. */
export class StepQueue {
  /** The present outage, once a second attempt has failed too. */
  outage: { readonly failure: ConnectionFailure; readonly since: number } | undefined;
  /** A step stays in its lane until it is answered, so a failure leaves the order as it was. */
  readonly #lanes = {
    epoch: new Set<Step>(),
    reclaims: new Set<Step>(),
    holders: new Set<Step>(),
    requests: new Set<Step>(),
    repairs: new Set<Step>(),
    parked: new Set<Step>(),
    reads: new Set<Step>(),
  };
  readonly #allLanes = Object.values(this.#lanes);
  readonly #failingKeys = new FailingKeys();
  /** When the table of results was last found locked. Until a step gets through, no batch waits for it. */
  #resultsLockedAt: number | undefined;
  /** Releases that the server has confirmed, but may not have on its disk. */
  #unflushed: Action[] = [];
  #clock = { local: -Infinity, server: 0 };
  #failures = 0;
  #failingSince = 0;
  #busy = false;
  #closed: BackendUnavailableError | undefined;
  #timer: NodeJS.Timeout | undefined;

  constructor(
    private readonly connection: CommandConnection,
    private readonly owner: StepQueueOwner,
  ) {
    connection.onEnd = () => {
      this.repeatReleases();
      owner.recovery?.check();
    };
  }

  add(lane: Lane, step: Step): void {
    if (this.#closed) return this.#rejectAsClosed(step);
    this.#lanes[lane].add(step);
    this.wake();
  }

  /** The step is not sent, or not sent again, and hears nothing more. */
  withdraw(step: Step): void {
    for (const lane of this.#allLanes) lane.delete(step);
  }

  /** Resolves to the step's answer, which is null if it had no effect. */
  run<Answer = string | null>(lane: Lane, action: Action, repeat: 'safe' | 'unsafe' = 'safe'): Promise<Answer> {
    return new Promise((resolve, failed) =>
      this.add(lane, { action, repeat, answered: (answer) => resolve(answer as Answer), failed }),
    );
  }

  /** A reading of `performance.now()` that is no later than that reading of the server's clock, whichever way it has stepped. */
  localTimeBefore(serverTime: number): number {
    return this.#clock.local + Math.min(0, serverTime - this.#clock.server);
  }

  /** The server may have crashed, which undoes the latest releases. */
  repeatReleases(): void {
    for (const action of this.#unflushed.splice(0))
      this.add('repairs', { action, repeat: 'persistent', answered() {} });
  }

  /** Tells every step and every waiter that the server is of no use for now. */
  failAll(error: BackendUnavailableError, since?: number): void {
    for (const lane of this.#allLanes) {
      for (const step of Array.from(lane))
        if (step.repeat !== 'persistent' && lane.delete(step)) step.failed?.(error, since);
    }
    this.owner.outage(error, since);
  }

  close(): void {
    this.#closed = new BackendUnavailableError(`The connection to ${this.connection.server} was closed.`);
    clearTimeout(this.#timer);
    this.connection.close();
    for (const lane of this.#allLanes) {
      for (const step of lane) if (lane.delete(step)) this.#rejectAsClosed(step);
    }
  }

  #rejectAsClosed(step: Step): void {
    if (step.repeat !== 'persistent') step.failed?.(this.#closed!, performance.now());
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
    let batches = this.#take();
    // After a failure it goes on with nothing to send, so that it knows when the server is back.
    if (this.#failures === 0 && batches.length === 0) {
      this.#busy = false;
      if (this.#allLanes.some((lane) => lane.size > 0)) this.#timer = setTimeout(this.wake, PAUSE_CHECK);
      return;
    }
    if (this.#failures === 0) this.#failingSince = performance.now();
    try {
      if (this.connection.needsConnecting) {
        batches = [];
        await this.connection.connect(this.#failures);
        batches = this.#take();
      }
      await (this.#exchangeAlone(batches) ?? this.#exchange(batches));
      setImmediate(this.#send);
    } catch (error) {
      if (this.#closed) return;
      const failure = error instanceof ConnectionFailure ? error : new ConnectionFailure(`${error}`);
      if (failure.code !== IDLE_SESSION_TIMEOUT) {
        for (const { step, lane } of batches.flatMap(({ steps }) => steps))
          if (step.repeat === 'unsafe' && lane.delete(step)) step.failed?.(failure.toError(), this.#failingSince);
      }
      // One broken connection is routine. It becomes an outage when the next one fails too.
      if (++this.#failures > 1) this.#reportOutage(failure);
      this.#timer = setTimeout(this.#send, this.#failures === 1 ? 0 : backOff(this.#failures, 10, 300));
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
    for (const [name, lane] of Object.entries(this.#lanes)) {
      let room = this.#shareOf(name as Lane);
      for (const step of lane) {
        if (room === 0) break;
        const size = step.action.value?.length ?? 0;
        const batch = size > 0 && values > MAX_VALUES ? undefined : batchFor(step.action);
        if (!batch) continue;
        batch.steps.push({ step, lane });
        values += size;
        room--;
      }
    }
    return KINDS.flatMap((kind) => batches[kind]);
  }

  #shareOf(lane: Lane): number {
    const { recovery } = this.owner;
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

  /** Sends a step that travels alone the short way. After a failure a batch has to tell the server of the new connection. */
  #exchangeAlone(batches: Batch[]): Promise<void> | undefined {
    if (batches.length !== 1 || batches[0]!.steps.length !== 1 || batches[0]!.key) return undefined;
    const { step, lane } = batches[0]!.steps[0]!;
    if (step.sent || this.#failures > 0 || this.#resultsLockedAt !== undefined) return undefined;
    const { action } = step;
    const sentAt = performance.now();
    const reply = this.connection.sendAlone(action, this.owner.recovery?.epoch?.started, this.#reportOutage);
    if (!reply) return undefined;
    step.sent = true;
    return reply.then((answer) => {
      this.outage = undefined;
      // Only a request may have had an effect though it missed.
      if (answer === null) return void (step.sent = action.action === 'ask');
      if (action.action === 'ask') this.#unflushed.length = 0;
      if (action.action === 'release') this.#noteUnflushed([action]);
      if (lane.delete(step)) step.answered(action.action === 'ask' ? Number(answer) : answer, sentAt);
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
    const actions = batches.map(({ steps }) => steps.map(({ step }) => markAsSent(step)));
    const encoded = batches.map(({ key }, index) =>
      encodeBatch(actions[index]!, key?.lockTimeout ?? LOCK_TIMEOUT, resultsTimeout, this.owner.recovery?.epoch?.id),
    );
    const sentAt = performance.now();
    const { flushed, replies } = await this.connection.send(encoded, this.#failures, this.#reportOutage);
    this.#failures = 0;
    this.outage = undefined;

    // A flush takes all earlier commits to the disk with it.
    if (flushed) this.#unflushed.length = 0;
    for (const [index, reply] of replies.entries()) {
      const [batch, sent] = [batches[index]!, actions[index]!];
      if ('failure' in reply) this.#batchFailed(batch, sent, reply.failure);
      else {
        if (!flushed) this.#noteUnflushed(sent.filter(({ action }) => action === 'release'));
        this.#batchAnswered(batch, sent, reply, sentAt);
      }
    }
  }

  #batchAnswered({ steps, key }: Batch, sent: Action[], outcome: BatchOutcome, sentAt: number): void {
    this.#clock = { local: sentAt, server: outcome.now };
    if (key) this.#failingKeys.succeeded(key);
    if (sent.some(needsResults)) this.#resultsLockedAt = undefined;
    const { answers, granted } = decodeBatch(sent, outcome);
    for (const [index, { step, lane }] of steps.entries())
      if (answers[index] !== LATER && lane.delete(step)) step.answered(answers[index], sentAt);
    for (const [request, token] of granted) if (token > 0) this.owner.granted(request, token, sentAt);
  }

  /** The server has undone the batch. Its steps are sent again, unless they are known to be at fault. */
  #batchFailed({ steps, key }: Batch, sent: Action[], { stage, code, message }: BatchFailure): void {
    for (const [index, { step }] of steps.entries()) step.sent = sent[index]!.again === true;
    if (stage === 'epoch') return this.owner.recovery!.doubt();
    let cause = message.replace(/\.$/, '');
    if (stage === 'results') {
      this.#resultsLockedAt = now();
      if (BLOCKED.has(code)) cause = 'another session has locked the table once_results, as VACUUM FULL does';
    } else if (key) {
      this.#failingKeys.failedAgain(key);
      if (BLOCKED.has(code) && now() < key.since + SILENCE_TIMEOUT) return;
      if (BLOCKED.has(code)) cause = 'another session keeps this key or its rows locked';
    } else if (sent.some((action) => kindOf(action) !== 'reads')) {
      for (const action of sent) this.#failingKeys.suspect(action);
      return;
    }
    const error = new BackendUnavailableError(`${this.connection.server} refused the request: ${cause}.`);
    for (const { step, lane } of steps) {
      if (!lane.has(step)) continue;
      if (step.repeat !== 'persistent' || stage === 'results') lane.delete(step);
      if (step.repeat === 'persistent' && stage === 'results') this.#lanes.parked.add(step);
      step.failed?.(error);
    }
  }

  readonly #reportOutage = (failure: ConnectionFailure): void => {
    this.outage = { failure, since: this.#failingSince };
    this.failAll(failure.toError(), this.#failingSince);
  };
}

/** Gives the step as it is sent this time. */
function markAsSent(step: Step): Action {
  const action = step.sent ? { ...step.action, again: true } : step.action;
  step.sent = true;
  return action;
}
