import { BackendUnavailableError, InvalidOptionsError, LockLostError } from '../errors.js';
import { askAsHolder, changeKey } from '../key-request.js';
import { currentFrame, type Frame } from '../lock/call-chain.js';
import { onceChannel, type TracedOnce } from '../lock/call-tracing.js';
import type { KeyLock } from '../lock/key-lock.js';
import { checkKey, quote } from '../lock/keys.js';
import type { CallLock, Lock } from '../lock/lock.js';
import { checkLockOptions } from '../lock/lock.options.js';
import type { Locker } from '../lock/locker.js';
import { CallerGroup, type Caller, type Setback } from './caller-group.js';
import type { OnceSettings } from './once.options.js';
import type { ResultCodec } from './stored-result.js';

type Outcome = { result: unknown } | { error: unknown };

/** A grant can lapse before the handler begins, if this process pauses or it is revoked. So many times, that is no outage. */
const MAX_LAPSES = 3;

/** The frames of the handlers that are running. */
const running = new WeakMap<Frame, KeyLock>();

/** Runs `handler` unless the server has a result for `key`, and stores what it returns. */
export function runOnce(
  locker: Locker,
  key: string,
  settings: OnceSettings,
  codec: ResultCodec,
  handler: (lock: Lock) => unknown,
): Promise<unknown> {
  return new OnceCall(locker, key, settings, codec, handler).run();
}

/** One call of `once`: it waits for a stored result or, if its turn comes first, runs its own handler. */
class OnceCall {
  readonly #key: string;
  readonly #settings: OnceSettings;
  #lapses = 0;
  #ran = false;

  constructor(
    private readonly locker: Locker,
    key: unknown,
    settings: OnceSettings,
    private readonly codec: ResultCodec,
    private readonly handler: (lock: Lock) => unknown,
  ) {
    this.#key = checkKey(key);
    this.#settings = { ...settings, transaction: false, askedAt: performance.now() };
  }

  run(): Promise<unknown> {
    if (!onceChannel.hasSubscribers) return this.#run();
    const { label, strategy } = this.#settings;
    const call: TracedOnce = {
      keys: [this.#key],
      label,
      strategy: strategy.name,
      system: strategy.definition.name,
      run: () => this.#run(),
      ran: () => this.#ran,
    };
    onceChannel.publish(call);
    return call.run();
  }

  async #run(): Promise<unknown> {
    const { locker } = this;
    const key = this.#key;
    this.#refuseInsideItself();
    const caller: Caller = { wait: locker.admit([key], this.#settings) };
    const group = CallerGroup.join(caller, locker, key, this.#settings);
    try {
      while (caller.stored === undefined) {
        caller.wait.throwIfOver();
        const { turn } = caller;
        if (!turn) {
          await caller.wait.news();
          continue;
        }
        caller.wait.end();
        const outcome = await this.#takeTurn(group, turn.queue);
        if (outcome === 'busy' || outcome === 'lapsed' || outcome instanceof BackendUnavailableError) {
          caller.wait = locker.admit([key], this.#settings);
          group.watch(caller);
          caller.turn = undefined;
          turn.end(outcome);
        } else if (outcome && 'error' in outcome) throw outcome.error;
        else if (outcome) return outcome.result;
      }
      return this.codec.decode(caller.stored);
    } finally {
      caller.wait.end();
      group.leave(caller);
      caller.turn?.end();
    }
  }

  #refuseInsideItself(): void {
    for (let frame = currentFrame(); frame; frame = frame.outer) {
      const keyLock = running.get(frame);
      if (keyLock?.request.key !== this.#key || keyLock.strategy !== this.#settings.strategy) continue;
      throw new InvalidOptionsError(
        `once was called for ${quote(this.#key)} inside the handler of that same key, so it would wait for its own result. ` +
          'Give the inner call a key of its own.',
      );
    }
  }

  /** Resolves to the handler's outcome, to why it couldn't run, or to nothing if a result was there after all. */
  async #takeTurn(group: CallerGroup, queue: boolean): Promise<Outcome | Setback | undefined> {
    const settings = queue ? this.#settings : { ...this.#settings, wait: 0, skip: true };
    const key = this.#key;
    let granted = false;
    let found = false;
    let outcome: Outcome | undefined;
    try {
      // The handler returns nothing to the locker, which would keep the lock for a result that is a stream.
      await this.locker.run(key, settings, async (lock) => {
        granted = true;
        // The last holder may have stored a result since the group looked.
        if ((found = await group.read())) return;
        settings.signal?.throwIfAborted();
        lock.assertHeld();
        outcome = await this.#runHandler(group, lock);
      });
    } catch (error) {
      if (outcome || found) return outcome;
      if (error instanceof BackendUnavailableError) return error;
      if (!granted || !(error instanceof LockLostError)) throw error;
      // Nothing has run, so this is no loss to report, unless it is a caller's lock that is gone.
      this.locker.current()?.assertHeld();
      if (error.cause instanceof BackendUnavailableError) return error.cause;
      return ++this.#lapses > MAX_LAPSES ? new BackendUnavailableError(error.message, { cause: error }) : 'lapsed';
    }
    return granted ? outcome : 'busy';
  }

  async #runHandler(group: CallerGroup, lock: CallLock): Promise<Outcome> {
    const key = this.#key;
    const { keep, ttl } = this.#settings;
    const keyLock = lock.keyLockOf(key);
    const lost = (why: string, outcome: { result?: unknown; cause?: unknown }): Outcome => ({
      error: new LockLostError(`${why} The work may have happened, and the next call for this key may run it again.`, {
        ...outcome,
        ...lock.call,
      }),
    });
    let result: unknown;
    this.#ran = true;
    group.running();
    running.set(lock, keyLock);
    try {
      result = await this.handler(lock);
    } catch (cause) {
      return lock.loss === undefined ? { error: cause } : lost(lock.loss, { cause });
    } finally {
      running.delete(lock);
    }

    const { stored, error } = this.codec.encode(result, keyLock.token);
    try {
      const store = () => askAsHolder(keyLock, ttl, (ticket) => ticket.storeResult!(stored, keep));
      if (await group.publish(stored, store)) return error ? { error } : { result };
      return lost(lock.loss ?? `The lock ${quote(key)} was released before its result was stored.`, { result });
    } catch (cause) {
      return lost(`The server did not confirm the result of ${quote(key)}.`, { result, cause });
    }
  }
}

export async function forget(locker: Locker, name: unknown, options: unknown): Promise<boolean> {
  const key = checkKey(name);
  const { strategy } = locker.settings(checkLockOptions("forget's options", options, ['strategy']));
  strategy.require('once');
  return await changeKey(locker, strategy, key, 'forget', (backend) => backend.deleteResult!(key));
}
