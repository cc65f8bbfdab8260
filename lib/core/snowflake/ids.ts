import { randomInt } from 'node:crypto';
import { ignore, messageOf } from '../caught.js';
import { InvalidOptionsError, ShuttingDownError, WorkerIdUnavailableError } from '../errors.js';
import type { StrategyContext } from '../strategy.js';
import { systemClock, type Clock } from './clock.js';
import { Generator, SPREAD, type RangeSource } from './generator.js';
import { LayoutWatch } from './layout-watch.js';
import { Reservation, type Claim } from './reservation.js';
import { SlotStore, type SlotServer } from './slot-store.js';
import type { SnowflakeSettings } from './snowflake.options.js';
import { SnowflakeService } from './snowflake.service.js';

/** The state of the worker slot. The ids are missing where no slot is reserved. */
export interface IdsStatus {
  /** False once the slot has expired or is lost, or no id can be issued. */
  readonly healthy: boolean;
  readonly datacenterId?: number;
  readonly workerId?: number;
}

/** One application's ids. */
export interface Ids {
  readonly service: SnowflakeService;
  status(): IdsStatus;
  /** Stops issuing at once and hands the slot back. It takes a second at most, and never rejects. */
  stop(): Promise<void>;
}

const YEAR = 365 * 24 * 60 * 60 * 1000;
const MIN_ATTEMPT_TIMEOUT = 2000;
const HAND_BACK_TIMEOUT = 1000;

export const shuttingDown = (): Error =>
  new ShuttingDownError('The application is shutting down and issues no more ids.');

/**
 * Ids from a worker slot that is claimed at start-up, extended ahead of time, replaced if someone else takes it, and handed
 * back. The generator only ever gets a range that the server has acknowledged, and refuses every call until then.
 */
export class ReservedIds implements Ids, RangeSource {
  readonly service: SnowflakeService;
  readonly #generator: Generator;
  readonly #reservation: Reservation;
  #server: SlotServer | undefined;
  /** The store of start-up, which the layout watch goes on using, and that of the renewals. Closing them ends all that is under way. */
  #stores: SlotStore[] = [];
  #started: Promise<void> | undefined;
  #stopped: Promise<unknown> | undefined;
  #handedBack = false;
  /** The slot's last confirmed expiry, on the monotonic clock. It is missing once another instance has taken the slot. */
  #expiry: number | undefined;
  /** What has gone wrong since that confirmation. */
  #trouble: string | undefined;
  #clockAhead = false;
  /** Ends the pause before the next renewal. It is set while the slot is being kept. */
  #renewNow: (() => void) | undefined;
  /** The callers of `renew`: those whose write has yet to begin, and those whose write is under way. */
  readonly #renewals = { next: [] as (() => void)[], current: [] as (() => void)[] };

  constructor(
    private readonly settings: SnowflakeSettings,
    /** How long the server may leave a request of start-up unanswered. Waiting for a fixed worker id doesn't count. */
    private readonly connectTimeout: number,
    private readonly logger: StrategyContext['logger'],
    private readonly clock: Clock = systemClock,
  ) {
    const { enabled, layout, pool, onClockRollback } = settings;
    // Random, so that processes that issue only a few ids each don't all favour the low remainders.
    const firstSequence = pool.count > 1 ? randomInt(SPREAD) : 0;
    this.#generator = new Generator(layout, clock, this, { onClockRollback, firstSequence });
    this.#reservation = new Reservation(settings, clock, this.#generator);
    this.service = new SnowflakeService(layout, this.#generator);
    if (enabled && layout.end - clock.now() < YEAR) {
      logger.warn(
        `The id layout has under a year left: its time runs out on ${new Date(layout.end).toISOString()}. ` +
          'Give snowflake.bits.timestamp more bits before then.',
      );
    }
  }

  /**
   * Reserves a worker slot and keeps it. It may be called again after it has failed, or after `stop()` has resolved. A
   * `stop()` that comes meanwhile makes it reject with `ShuttingDownError`.
   */
  async reserve(server: SlotServer): Promise<void> {
    if (!this.settings.enabled) return;
    if (this.#handedBack) this.#stopped = this.#started = this.#trouble = undefined;
    this.#handedBack = false;
    if (this.#stopped) throw shuttingDown();
    await (this.#started ??= this.#start(server).catch((error: unknown) => {
      for (const store of this.#stores) store.close();
      this.#started = undefined;
      this.#trouble = messageOf(error);
      throw error;
    }));
  }

  /** Writes the worker slot at once. Resolves when a write that began after the call is confirmed or has failed. Never rejects. */
  renew(): Promise<void> {
    return new Promise((resolve) => {
      this.#renewals.next.push(resolve);
      if (this.#renewNow) this.#renewNow();
      else resolve(); // No id has been issued. If a claim is under way, its first renewal follows at once.
    });
  }

  async stop(): Promise<void> {
    this.#generator.revoke();
    for (const store of this.#stores) store.close();
    this.#renewNow = undefined;
    this.#beginWrite();
    this.#endWrite();
    await (this.#stopped ??= Promise.allSettled([this.#started, this.#handBack()]).then(
      () => (this.#handedBack = true),
    ));
  }

  status(): IdsStatus {
    if (!this.settings.enabled) return { healthy: true };
    const { range, room } = this.#generator;
    const healthy = !this.#stopped && room > 0 && this.#expiry !== undefined && this.clock.elapsed() < this.#expiry;
    return { healthy, ...(range && this.settings.layout.splitSlot(range.slot)) };
  }

  runningLow(): void {
    // Without a slot, each renewal is a search of the whole pool, which refused calls must not hurry.
    if (this.#expiry !== undefined) this.#renewNow?.();
  }

  refusal(): Error {
    if (!this.settings.enabled) {
      return new WorkerIdUnavailableError(
        'This application has no worker id, as it sets snowflake: false. Remove that to issue ids.',
      );
    }
    if (this.#stopped) return shuttingDown();
    if (!this.#generator.range) {
      return new WorkerIdUnavailableError(
        'No worker slot is reserved yet. Ids begin once one is. ' +
          (this.#trouble ?? 'The server has not answered so far.'),
      );
    }
    return new WorkerIdUnavailableError(
      'The range reserved for ids is spent, or too short for this batch. Ids resume once more is reserved. ' +
        (this.#trouble ?? 'That needs the event loop: let it run between large batches, or raise snowflake.lease.'),
    );
  }

  async #start(server: SlotServer): Promise<void> {
    this.#server = server;
    const store = this.#openStore(this.connectTimeout);
    const renewals = this.#openStore(Infinity);
    this.#stores = [store, renewals];
    const watch = new LayoutWatch(this.settings.layout, store, this.clock, this.logger);
    const log = (message: string): void => this.logger.warn((this.#trouble = message));
    let claim = await this.#reservation.find(store, log);
    try {
      while (!(await watch.admit(claim.range.slot, log))) {
        const renewed = await this.#reservation.claim(store, claim.range.slot);
        claim = renewed.claim ?? (await this.#reservation.find(store, log));
      }
    } catch (error) {
      if (error instanceof InvalidOptionsError) await this.#handBack();
      throw error;
    }
    if (this.#stopped) throw shuttingDown();
    this.#confirm(claim);
    // Nobody waits for what follows, so it must not keep a program from ending.
    store.keepAlive = renewals.keepAlive = false;
    void this.#keepRenewing(renewals);
    void watch.keepWatching(() => this.#generator.slot);
  }

  #openStore(timeout: number): SlotStore {
    const attemptTimeout = Math.max(MIN_ATTEMPT_TIMEOUT, Math.ceil(this.settings.lease / 3));
    return new SlotStore(this.#server!, this.clock, attemptTimeout, timeout);
  }

  /** Renewals are made one at a time, so that a late answer can't bring back a range that has been given up since. */
  async #keepRenewing(store: SlotStore): Promise<void> {
    store.onFailure = (error) => {
      this.#report(`Could not extend the range reserved for ids, which go on until it is spent. ${messageOf(error)}`);
      this.#endWrite();
      this.#beginWrite();
    };
    while (!store.closed) {
      try {
        const early = new Promise<void>((resolve) => (this.#renewNow = resolve));
        if (this.#renewals.next.length === 0) await store.pause(this.settings.lease / 3, early);
        this.#beginWrite();
        const { slot } = this.#generator;
        const { claim } = await this.#reservation.claim(store, slot);
        if (claim) this.#confirm(claim);
        this.#endWrite();
        if (claim) continue;
        if (this.#expiry !== undefined) this.#trouble = undefined; // Worth a warning of its own, also after an outage.
        this.#expiry = undefined;
        this.#report(`Another instance has taken ${this.settings.layout.nameSlot(slot)}. Reserving afresh.`);
        this.#confirm(await this.#reservation.find(store, ignore));
      } catch (error) {
        this.#report(messageOf(error));
      }
    }
  }

  #beginWrite(): void {
    this.#renewals.current.push(...this.#renewals.next.splice(0));
  }

  #endWrite(): void {
    for (const resolve of this.#renewals.current.splice(0)) resolve();
  }

  #confirm({ range, decidedAt }: Claim): void {
    if (this.#stopped) return;
    const announce = this.#trouble !== undefined || range.slot !== this.#generator.range?.slot;
    this.#generator.assign(range);
    this.#expiry = decidedAt + this.settings.lease;
    this.#trouble = undefined;
    if (announce) this.logger.log(`Issuing ids as ${this.settings.layout.nameSlot(range.slot)}.`);

    const clockAhead = this.clock.now() - (this.clock.elapsed() - decidedAt) > range.mark;
    if (clockAhead && !this.#clockAhead) {
      this.logger.warn(
        "This machine's clock has jumped ahead, or is ahead of the server's. Ids stay unique, but their timestamps " +
          "don't follow it until the two agree. Check the time on both.",
      );
    }
    this.#clockAhead = clockAhead;
  }

  /** Warns once for each spell of trouble. */
  #report(trouble: string): void {
    if (this.#trouble === undefined && !this.#stopped) this.logger.warn(trouble);
    this.#trouble = trouble;
  }

  async #handBack(): Promise<void> {
    if (!this.#server) return;
    const store = this.#openStore(HAND_BACK_TIMEOUT);
    try {
      await this.#reservation.handBack(store);
    } catch (error) {
      this.logger.warn(`Could not hand the worker slot back; it is free after snowflake.lease. ${messageOf(error)}`);
    } finally {
      store.close();
    }
  }
}
