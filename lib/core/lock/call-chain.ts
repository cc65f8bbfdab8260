import { AsyncLocalStorage } from 'node:async_hooks';

/** One link of the async call chain: a locked handler, a transaction, or the request or event at the chain's start. */
export interface Frame {
  readonly outer: Frame | undefined;
  /** Once true it stays true. Work that outlives a frame skips it, and so holds none of its locks. */
  readonly over: boolean;
  /** On a transaction: a `LockKeeper`. */
  readonly keeper?: Keeper;
  /** On a library's own steps around a transaction, such as its commit hooks. They re-enter what this keeps, and add nothing. */
  readonly hooksOf?: Keeper;
  /** On an event, which nobody could send again. Its outermost lock waits for as long as it takes. */
  readonly patient?: boolean;
  /** On a method that has joined an open transaction, and so counts on its work being in one. */
  readonly joined?: boolean;
  /** On a request: a signal that aborts when its caller hangs up. */
  hangUp?(): AbortSignal;
  /** On a request: whether a hang-up may end the wait of such a call at this moment. */
  mayCancel?(call: { readonly label?: string; readonly cancelOnHangUp?: boolean }): boolean;
  /** On a request: whether it has ended, so that nothing will subscribe to the result of such a call. */
  hasLeft?(call: { readonly label?: string }): boolean;
  /** On a request: it has been granted a lock. */
  granted?(): void;
}

/** What the call chain needs to know of a `LockKeeper`. */
export interface Keeper {
  readonly ending: Milestone;
  /** Once it has ended without a commit: why. */
  readonly failure: { error: unknown } | undefined;
  /** Runs `work` in an async context that doesn't have the transaction. */
  runOutside<T>(work: () => Promise<T>): Promise<T>;
}

/** Something that happens once, and that calls may be waiting for. */
export class Milestone {
  passed = false;
  #listeners: Set<() => void> | undefined;

  pass(): void {
    this.passed = true;
    this.#listeners?.forEach((listener) => listener());
    this.#listeners = undefined;
  }

  /** Returns a function that takes the listener off again. */
  listen(listener: () => void): () => void {
    (this.#listeners ??= new Set()).add(listener);
    return () => this.#listeners?.delete(listener);
  }
}

/** Work that a handler has started, and that nothing awaits so far. Until something does, it is outside the handler's locks. */
export class Branch implements Frame {
  readonly awaited = new Milestone();
  settled = false;
  /** Whether it was given up with its transaction, in which case nobody need handle its error. */
  dropped = false;

  constructor(private caller: Frame | undefined) {}

  get outer(): Frame | undefined {
    return (this.caller = live(this.caller));
  }

  get over(): boolean {
    return this.awaited.passed || this.settled;
  }
}

/** Begins a new chain, for work that is outside the locks of the code that started it. */
export class Task implements Frame {
  readonly outer = undefined;
  readonly over = false;
  /** The outermost transaction whose async context it still has. */
  readonly left: Keeper | undefined;
  /** The outermost of those that were open when it began. */
  readonly leftOpen: Keeper | undefined;

  constructor(readonly patient: boolean) {
    for (let frame = currentFrame(); frame; frame = live(frame.outer)) {
      const task = frame instanceof Task ? frame : undefined;
      const open = frame.keeper ?? task?.leftOpen;
      this.left = frame.keeper ?? task?.left ?? this.left;
      if (open && !open.ending.passed) this.leftOpen = open;
    }
  }
}

/** An event that stays inside its caller's locks. */
class Patient implements Frame {
  readonly over = false;
  readonly patient = true;
  #outer = currentFrame();

  /** It skips other `Patient` frames. Otherwise the chain would grow without end when each event emits the next. */
  get outer(): Frame | undefined {
    let outer = live(this.#outer);
    while (outer instanceof Patient) outer = live(outer.#outer);
    return (this.#outer = outer);
  }
}

// One store serves all applications, since each further one slows every promise. A frame knows whose it is.
const chain = new AsyncLocalStorage<Frame | undefined>();

/** The nearest frame, from `frame` outwards, that isn't over. */
export function live(frame: Frame | undefined): Frame | undefined {
  while (frame?.over) frame = frame.outer;
  return frame;
}

/** As `live`, but it goes no further than the frames that await this work. */
export function awaiting(frame: Frame | undefined): Frame | undefined {
  frame = live(frame);
  return frame instanceof Branch ? undefined : frame;
}

/** The nearest frame, from `frame` outwards, that passes `test`. */
export function nearest(frame: Frame | undefined, test: (frame: Frame) => unknown): Frame | undefined {
  for (frame = live(frame); frame && !test(frame);) frame = live(frame.outer);
  return frame;
}

export function currentFrame(): Frame | undefined {
  return live(chain.getStore());
}

export function within<T>(frame: Frame | undefined, work: () => T): T {
  return chain.run(frame, work);
}

/**
 * Runs `work` outside every lock. Users' listeners are called this way: our timers and sockets carry the context of
 * whichever call created them, and a listener must not re-enter that call's lock.
 */
export function detached<T>(work: () => T): T {
  const task = currentFrame() && new Task(false);
  return chain.run(task?.left && task, work);
}

/** Runs `work` as an event: it re-enters no lock, and its outermost one waits for as long as it takes. */
export function asEvent<T>(work: () => T): T {
  return chain.run(new Task(true), work);
}

/** Gives `work` the wait of an event, and leaves it inside its caller's locks. */
export function patiently<T>(work: () => T): T {
  return chain.run(new Patient(), work);
}
