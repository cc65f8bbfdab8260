import { LinkedQueue, type QueueItem } from '../linked-queue.js';
import type { Wait } from '../lock/wait.js';
import type { ConnectedStrategy } from '../server/connected-strategy.js';

/** One call of `once`, as its group sees it. */
export interface Caller {
  readonly number: number;
  /** While it follows. It is woken when it gets a result, or becomes the first. */
  wait?: Wait;
  stored?: string;
  place?: QueueItem<Caller>;
}

/** Tells a follower why the key is not granted. */
type News = (wait: Wait) => void;

const TAKEN: News = (wait) => wait.busy();

const groups = new WeakMap<ConnectedStrategy, Map<string, CallerGroup>>();

/**
 * The callers of one key in this process. The first talks to the server, and the others follow: they hear what it hears, each
 * within its own `wait`. A caller only gets the answer to a request that was sent after it came, since an earlier answer may be
 * out of date.
 */
export class CallerGroup {
  readonly #callers = new LinkedQueue<Caller>();
  /** The followers who have not been told that the key is taken. */
  readonly #unsure = new Set<Caller>();
  #lastNumber = 0;
  #asked = false;
  /** The answer to the last request, which also holds for those who come later. */
  #news: News | undefined;

  /** Without a `home`, no other caller finds the group. */
  constructor(
    private readonly key: string,
    private readonly home?: Map<string, CallerGroup>,
  ) {
    home?.set(key, this);
  }

  /** The group for a new caller. One that won't wait can't use an answer that is on its way, so it asks for itself. */
  static for(strategy: ConnectedStrategy, key: string, waits: boolean): CallerGroup {
    if (!groups.has(strategy)) groups.set(strategy, new Map());
    const home = groups.get(strategy)!;
    const group = home.get(key) ?? new CallerGroup(key, home);
    return waits || !group.#asked ? group : new CallerGroup(key);
  }

  get first(): Caller | undefined {
    return this.#callers.first;
  }

  join(): Caller {
    const caller: Caller = { number: ++this.#lastNumber };
    caller.place = this.#callers.join(caller);
    return caller;
  }

  follow(caller: Caller, wait: Wait): void {
    caller.wait = wait;
    wait.asking(this.key, performance.now());
    if (this.#news !== TAKEN) this.#unsure.add(caller);
    if (this.#news) this.#news(wait);
    else if (wait.settings.strategy.scheduler.room('new') <= 0) wait.heldBack();
  }

  leave(caller: Caller): void {
    if (!caller.place) return;
    this.#callers.leave(caller.place);
    this.#unsure.delete(caller);
    caller.place = undefined;
    if (this.#callers.size === 0) this.home?.delete(this.key);
    else this.first!.wait?.changed();
  }

  /** A request is about to be sent. The function that this returns gives its result to those who are here by now. */
  asking(): (stored: string) => void {
    const upTo = this.#lastNumber;
    this.#asked = true;
    this.#news = undefined;
    return (stored) => {
      for (let caller = this.first; caller && caller.number <= upTo; caller = this.first) {
        caller.stored = stored;
        caller.wait?.changed();
        this.leave(caller);
      }
    };
  }

  /** Somebody has the key: another process, or the first caller. */
  taken(): void {
    this.#news = TAKEN;
    for (const { wait } of this.#unsure) {
      wait?.asking(this.key, performance.now());
      wait?.busy();
    }
    this.#unsure.clear();
  }

  /** Passes on why the server grants nothing. */
  tell(trouble: News): void {
    this.#news = trouble;
    for (const caller of this.#callers.toArray()) {
      this.#unsure.add(caller);
      if (caller.wait) trouble(caller.wait);
    }
  }
}
