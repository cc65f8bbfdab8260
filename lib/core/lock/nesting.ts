import { InvalidOptionsError } from '../errors.js';
import type { ConnectedStrategy } from '../server/connected-strategy.js';
import {
  awaiting,
  Branch,
  currentFrame,
  live,
  nearest,
  Task,
  within,
  type Frame,
  type Keeper,
  type Milestone,
} from './call-chain.js';
import { quote } from './keys.js';
import { LockKeeper } from './lock-keeper.js';
import { CallLock } from './lock.js';

// What a call may do depends on the frames that it is made in, and on whether they await it.

const encloses = (frame: Frame): unknown => frame instanceof CallLock || frame.keeper || frame.hooksOf;

/**
 * Runs `work` at once. Inside a lock or a transaction, the locked calls in it re-enter only once something awaits the promise
 * that this returns. Elsewhere it returns the promise of `work` itself.
 */
export function whenAwaited<T>(work: () => Promise<T>): Promise<T> {
  const frame = currentFrame();
  if (!frame || !nearest(frame, encloses)) return work();
  const branch = new Branch(frame);
  return BranchPromise.of(
    branch,
    within(branch, () => Promise.resolve(work())).finally(() => (branch.settled = true)),
  );
}

/** `await` calls the `then` of a subclass, which is how we see it. `catch` and `finally` alone await nothing. */
class BranchPromise<T> extends Promise<T> {
  #branch: Branch | undefined;

  static override get [Symbol.species](): PromiseConstructor {
    return Promise;
  }

  static of<T>(branch: Branch | undefined, source: Promise<T>): Promise<T> {
    const promise: BranchPromise<T> = new BranchPromise<T>((resolve, reject) => {
      source.then(resolve, (error: unknown) => {
        if (branch?.dropped) Promise.prototype.then.call(promise, undefined, () => {});
        reject(error);
      });
    });
    promise.#branch = branch;
    return promise;
  }

  // oxlint-disable-next-line unicorn/no-thenable
  override then<A = T, B = never>(
    onResult?: ((value: T) => A | PromiseLike<A>) | null,
    onError?: ((reason: unknown) => B | PromiseLike<B>) | null,
  ): Promise<A | B> {
    if (typeof onResult !== 'function') return BranchPromise.of(this.#branch, super.then(onResult, onError));
    this.#branch?.awaited.pass();
    return super.then(onResult, onError);
  }

  override finally(onSettled?: (() => void) | null): Promise<T> {
    return BranchPromise.of(this.#branch, super.then().finally(onSettled));
  }
}

/** Whether a call that is made in `frame` may have to be postponed. */
export function mayBePostponed(frame: Frame | undefined): boolean {
  return nearest(frame, (each) => each instanceof Branch || (each instanceof Task && each.left)) !== undefined;
}

/**
 * What a call has to wait for before it asks for its keys: any one of these. A call that nobody awaits would run beside the
 * handler that holds its key, or in a transaction that may commit under it. So would an event's listener.
 */
export function postponedUntil(
  frame: Frame | undefined,
  strategy: ConnectedStrategy,
  keys: readonly string[],
): Milestone[] | undefined {
  let branch: Branch | undefined;
  let ownTransaction = false;
  let wanted = keys;
  for (frame = live(frame); frame; frame = live(frame.outer)) {
    const keeper = frame.keeper ?? frame.hooksOf;
    let end: Milestone | undefined;
    if (frame instanceof Branch) branch ??= frame;
    else if (frame instanceof CallLock) {
      const lock = frame;
      const notHeld = wanted.filter((key) => !lock.openEntry(strategy, key));
      if (!branch) wanted = notHeld;
      else if (notHeld.length < wanted.length) end = lock.handlerEnd;
    } else if (keeper && !branch) ownTransaction = true;
    else if (!ownTransaction)
      end = (keeper ?? (frame.patient && frame instanceof Task ? frame.leftOpen : undefined))?.ending;
    if (end && !end.passed) return branch ? [end, branch.awaited] : [end];
  }
  return undefined;
}

/**
 * For a call that is made in `frame`: a function that tells, when the call begins, which transaction it has to step out of.
 * That is one whose async context it has, but which has ended, or which it was detached from. It calls `giveUp` if one
 * was rolled back, since the call would otherwise do a part of that transaction's work.
 */
export function transactionLeft(frame: Frame | undefined): (giveUp: (error: unknown) => never) => Keeper | undefined {
  const keepers: Keeper[] = [];
  const first = nearest(frame, (each) => each instanceof Task || encloses(each));
  if (first instanceof Task) return () => first.left;
  for (let each = first; each; each = live(each.outer)) if (each.keeper) keepers.push(each.keeper);
  return (giveUp) => {
    const failure = keepers.find((keeper) => keeper.failure)?.failure;
    if (!failure) return keepers.findLast(({ ending }) => ending.passed);
    // Only now does it show which branch nobody awaits: the call's own, or that of a command around it.
    const unawaited = nearest(frame, (each) => each instanceof Branch);
    if (unawaited instanceof Branch) unawaited.dropped = true;
    return giveUp(failure.error);
  };
}

/** For a call that has to step out of a transaction. If its caller has joined that one, its work would run in none. */
export function refuseIfJoined(frame: Frame | undefined, key: string): void {
  for (frame = awaiting(frame); frame; frame = awaiting(frame.outer)) {
    if (!frame.joined) continue;
    throw new InvalidOptionsError(
      `A call for ${quote(key)} did not run, since its work would be in no transaction. A @Transactional method around it ` +
        "has joined a transaction that doesn't wait for it, such as that of an event's emitter. What the method wrote " +
        'before is part of that transaction. Put @WithLock above that @Transactional, which then begins a transaction of its own.',
    );
  }
}

/** Whether this code has the async context of a transaction that its event, or `detach`, has taken it out of. */
export function hasLeftTransaction(): boolean {
  const first = nearest(currentFrame(), (each) => each instanceof Task || encloses(each));
  return first instanceof Task && first.left !== undefined;
}

/**
 * The event, or the branch that nobody awaits, in which a call would be the outermost lock. Nobody would hear that such a
 * call gave up, and it holds nothing that others may be waiting for.
 */
export function unattended(frame: Frame | undefined): Frame | undefined {
  let event: Frame | undefined;
  for (frame = live(frame); frame && !(frame instanceof Branch); frame = live(frame.outer)) {
    if (frame instanceof CallLock || (frame.keeper instanceof LockKeeper && frame.keeper.firstGrant.passed))
      return undefined;
    if (frame.patient) event = frame;
  }
  const cause = frame ?? event;
  return cause && acquired.get(cause)?.held ? undefined : cause;
}

/** A lock from `acquire` is no frame, but an event that holds one must not wait for ever either. */
const acquired = new WeakMap<Frame, CallLock>();

export function noteAcquired(frame: Frame | undefined, lock: CallLock): void {
  const cause = unattended(frame);
  if (cause) acquired.set(cause, lock);
}
