import { ignore } from '../../core/caught.js';
import { clearTimeout, setTimeout } from '../shared/real-time.js';
import type { Tickets } from './postgres.ticket.js';

/** What the step `news` gives. */
interface News {
  /** This process's requests that stand in a queue. */
  readonly waiting: number[];
  /** Its grants that it has not renewed yet, and those that were revoked. */
  readonly unread: [request: number, revoked: boolean, key: string][];
  /** Keys that it waits for, whose queue could move on: a holder has expired, or the first waiter is dead. */
  readonly stalled: string[];
  /** In how many milliseconds the first of the holders that it waits for expires. */
  readonly nextExpiry: number | null;
}

const WITH_WAKE_UPS = 250;
/** Without wake-ups, the pause grows with the time for which nothing has happened. */
const SHORTEST = 5;
const LONGEST = 100;
/** Without wake-ups, this is how a holder hears that it was revoked. */
const ONLY_HOLDING = 500;
/** However many waiters make a poll slow, the server must hear from this process before it takes them for dead. */
const SLOWEST = 1000;

/** Asks the server for what no notification tells, and for what a lost one would have: one query for all of a process's keys. */
export class Poller {
  #timer: NodeJS.Timeout | undefined;
  #delay = Infinity;
  #pause = SHORTEST;
  #underWay = false;
  #closed = false;

  constructor(private readonly tickets: Tickets) {
    tickets.onActive = () => {
      this.#pause = SHORTEST;
      this.#pollIn(this.#usualDelay);
    };
  }

  /** Notifications may have been missed. */
  pollNow(): void {
    if (this.tickets.open.size > 0) this.#pollIn(0);
  }

  close(): void {
    this.#closed = true;
    clearTimeout(this.#timer);
  }

  get #usualDelay(): number {
    const { waiters, open, steps } = this.tickets;
    const listening = steps.connection.listenerLock !== undefined;
    if (waiters.size > 0) return listening ? WITH_WAKE_UPS : this.#pause;
    return open.size > 0 && !listening ? ONLY_HOLDING : Infinity;
  }

  #pollIn(delay: number): void {
    if (this.#closed || delay >= this.#delay) return;
    this.#delay = delay;
    if (this.#underWay) return;
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => void this.#poll(), delay);
  }

  async #poll(): Promise<void> {
    const { steps, waiters } = this.tickets;
    this.#underWay = true;
    this.#delay = Infinity;
    this.#pause = Math.min(this.#pause * 1.25, LONGEST);
    let soonest = Infinity;
    try {
      // Only a waiter that had its place before the question can be missing from the answer.
      const asked = Array.from(waiters);
      const news = await steps.run<News>('reads', { action: 'news' });
      this.#readGrants(news);
      const waiting = new Set(news.waiting);
      for (const ticket of asked) if (waiters.has(ticket)) ticket.confirmPlace(waiting.has(ticket.id));
      await Promise.all(news.stalled.map((key) => this.#advance(key)));
      soonest = news.stalled.length > 0 ? SHORTEST : Math.ceil(news.nextExpiry ?? Infinity);
    } catch {
      // The step queue has told the waiters.
    }
    // The last waiter may have left meanwhile, and the end of a lease can be further away than a timer reaches.
    if (waiters.size === 0) soonest = Infinity;
    const delay = Math.min(this.#delay, this.#usualDelay, soonest);
    this.#underWay = false;
    this.#delay = Infinity;
    // A poll costs the server about a millisecond for every thousand waiters, or for every hundred keys.
    this.#pollIn(Math.max(delay, Math.min(waiters.size / 20, SLOWEST)));
  }

  async #advance(key: string): Promise<void> {
    while (await this.tickets.steps.run<boolean>('repairs', { action: 'advance', key }));
  }

  /** A grant is not taken from here, since it may not be on disk yet. Its waiter finds that it has no place, and asks again. */
  #readGrants({ unread }: News): void {
    const { steps, open } = this.tickets;
    for (const [request, revoked, key] of unread) {
      const ticket = open.get(request);
      // Its release is on its way, or a failover has undone it.
      if (!ticket) steps.run('repairs', { action: 'release', key, request }).catch(ignore);
      else if (revoked) ticket.revoked();
    }
  }
}
