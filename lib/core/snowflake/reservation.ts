import { randomBytes, randomInt } from 'node:crypto';
import { hostname } from 'node:os';
import { InvalidOptionsError, ShuttingDownError, WorkerIdUnavailableError } from '../errors.js';
import type { StrategyContext } from '../strategy.js';
import { TrustedTime, type Clock } from './clock.js';
import { Generator, RESERVE, SPREAD, type Range, type RangeSource } from './generator.js';
import { LayoutWatch, writeLayout } from './layout-watch.js';
import { isFree, isUnrenewed, raised, type SlotHolder, type SlotRecord } from './slot-record.js';
import { findSlot, isClaim, slotName, type Claim, type ClaimResult } from './slot-search.js';
import { SlotStore, type SlotServer, type SlotStoreOptions } from './slot-store.js';
import type { SnowflakeSettings } from './snowflake.options.js';

const MIN_ATTEMPT_TIMEOUT = 2000;
const HAND_BACK_TIMEOUT = 1000;

const messageOf = (error: unknown): string => (error instanceof Error ? error.message : String(error));

export const shuttingDown = (): Error =>
  new ShuttingDownError('The application is shutting down and issues no more ids.');

/**
 * One process's worker slot: claimed at start-up, extended ahead of time, replaced if someone else takes
 * it, and handed back. The generator only ever gets a range that the server has acknowledged. The slot's expiry
 * decides only who may reserve next: uniqueness doesn't depend on it.
 */
export class Reservation implements RangeSource {
  readonly generator: Generator;
  readonly #owner = `${hostname()}/${process.pid}/${randomBytes(9).toString('base64url')}`;
  readonly #trustedTime: TrustedTime;
  readonly #stores: SlotStore[] = [];
  #server: SlotServer | undefined;
  #started: Promise<void> | undefined;
  /** The slot of the latest claim, which may be ours on the server though no answer came. */
  #claiming: number | undefined;
  /** The slot's last confirmed expiry, on the monotonic clock. */
  #expiry = -Infinity;
  /** What has gone wrong since then, and whether that was the loss of the slot. */
  #trouble: string | undefined;
  #displaced = false;
  #clockAhead = false;
  /** Ends the pause before the next renewal. It is set while the slot is being kept. */
  #renewNow: (() => void) | undefined;
  /** The callers of `renew`: those whose write has yet to begin, and those whose write is under way. */
  readonly #renewals = { next: [] as (() => void)[], current: [] as (() => void)[] };
  #stopped: Promise<unknown> | undefined;
  #handedBack = false;

  constructor(
    private readonly settings: SnowflakeSettings,
    private readonly clock: Clock,
    private readonly logger: StrategyContext['logger'],
  ) {
    const { layout, pool, lease, onClockRollback } = settings;
    // Random, so that processes that issue only a few ids each don't all favour the low remainders.
    const firstSequence = pool.count > 1 ? randomInt(SPREAD) : 0;
    this.generator = new Generator(layout, clock, this, { onClockRollback, firstSequence });
    this.#trustedTime = new TrustedTime(clock, lease);
  }

  /** Resolves once ids can be issued. It gives up on a server that answers nothing for `timeout` ms, and can be repeated. */
  async start(server: SlotServer, timeout: number): Promise<void> {
    if (this.#handedBack) this.#stopped = this.#started = this.#trouble = undefined;
    this.#handedBack = false;
    if (this.#stopped) throw this.refusal();
    await (this.#started ??= this.#start(server, timeout).catch((error: unknown) => {
      this.#closeStores();
      this.#started = undefined;
      this.#trouble = messageOf(error);
      throw error;
    }));
  }

  /** Stops issuing at once, then hands the rest of the range back. Never rejects. */
  async stop(): Promise<void> {
    this.generator.revoke();
    this.#closeStores();
    this.#renewNow = undefined;
    this.#beginWrite();
    this.#endWrite();
    await (this.#stopped ??= Promise.allSettled([this.#started, this.#handBack()]).then(
      () => (this.#handedBack = true),
    ));
  }

  /** Renewals are made one at a time, so that a late answer can't bring back a range that has been given up since. */
  renew(): Promise<void> {
    return new Promise((resolve) => {
      this.#renewals.next.push(resolve);
      if (this.#renewNow) this.#renewNow();
      else resolve(); // No id has been issued. If a claim is under way, its first renewal follows at once.
    });
  }

  /** Why this process shouldn't be relied on for ids, if there is a reason. */
  problem(): string | undefined {
    if (this.#stopped || this.generator.room === 0) return this.refusal().message;
    if (this.clock.elapsed() < this.#expiry) return undefined;
    return this.#trouble ?? 'The worker slot was not renewed in time.';
  }

  runningLow(): void {
    if (!this.#displaced) this.#renewNow?.();
  }

  refusal(): Error {
    if (this.#stopped) return shuttingDown();
    if (!this.generator.range) {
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

  async #start(server: SlotServer, timeout: number): Promise<void> {
    this.#server = server;
    const watch = new LayoutWatch(this.settings.layout, this.clock, this.logger);
    const store = this.#openStore({ timeout, keepAlive: true });
    const log = (message: string): void => this.logger.warn((this.#trouble = message));
    let claim = await this.#find(store, log);
    try {
      while (!(await watch.admit(store, claim.range.slot, log))) claim = await this.#reclaim(store, claim, log);
    } catch (error) {
      if (error instanceof InvalidOptionsError) await this.#handBack();
      throw error;
    }
    if (this.#stopped) throw this.refusal();
    this.#confirm(claim);
    const onFailure = (error: unknown): void => {
      this.#report(`Could not extend the range reserved for ids, which go on until it is spent. ${messageOf(error)}`);
      this.#endWrite();
      this.#beginWrite();
    };
    void this.#keep(this.#openStore({ timeout: Infinity, keepAlive: false, onFailure }));
    watch.keepWatching(this.#openStore({ timeout, keepAlive: false }), () => this.generator.slot).catch(() => {});
  }

  #openStore(options: Omit<SlotStoreOptions, 'attemptTimeout'>): SlotStore {
    const attemptTimeout = Math.max(MIN_ATTEMPT_TIMEOUT, Math.ceil(this.settings.lease / 3));
    const store = new SlotStore(this.#server!, this.clock, { attemptTimeout, ...options });
    this.#stores.push(store);
    return store;
  }

  #closeStores(): void {
    for (const store of this.#stores.splice(0)) store.close();
  }

  async #keep(store: SlotStore): Promise<void> {
    while (!store.closed) {
      try {
        const early = new Promise<void>((resolve) => (this.#renewNow = resolve));
        if (this.#renewals.next.length === 0) await store.pause(this.settings.lease / 3, early);
        this.#beginWrite();
        const { slot } = this.generator.range!;
        const result = await this.#claim(store, slot);
        if (isClaim(result)) this.#confirm(result);
        this.#endWrite();
        if (isClaim(result)) continue;
        if (!this.#displaced) this.#trouble = undefined; // Worth a warning of its own, also after an outage.
        this.#displaced = true;
        this.#expiry = -Infinity;
        this.#report(`Another instance has taken ${slotName(this.settings.layout, slot)}. Reserving afresh.`);
        this.#confirm(await this.#find(store, () => {}));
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

  #find(store: SlotStore, log: (message: string) => void): Promise<Claim> {
    const { pool, layout } = this.settings;
    const claim = (slot: number, overdue?: SlotHolder) => this.#claim(store, slot, overdue);
    return findSlot({ pool, layout, store, clock: this.clock, log, claim });
  }

  async #reclaim(store: SlotStore, { range }: Claim, log: (message: string) => void): Promise<Claim> {
    const result = await this.#claim(store, range.slot);
    return isClaim(result) ? result : this.#find(store, log);
  }

  /** Takes a slot or extends it, which is the same step, and so is safe to repeat. */
  #claim(store: SlotStore, slot: number, overdue?: SlotHolder): Promise<ClaimResult> {
    this.#claiming = slot;
    return store.update<ClaimResult>(slot, (record, now) => {
      if (!record) return { answer: 'unreadable' };
      const { holder } = record;
      if (holder && holder.owner !== this.#owner && !isFree(record, now) && !isUnrenewed(holder, overdue)) {
        return { write: this.#giveWay(slot, record, holder), answer: holder };
      }
      const decidedAt = this.clock.elapsed();
      const range = this.#nextRange(slot, record, now);
      const { lease, layout } = this.settings;
      const ours = { owner: this.#owner, floor: range.floor, expires: now + lease, lease, layout: writeLayout(layout) };
      return { write: { mark: range.mark, holder: ours }, answer: { range, decidedAt } };
    });
  }

  #nextRange(slot: number, { mark, holder }: SlotRecord, now: number): Range {
    const { position, range } = this.generator;
    const ours = holder?.owner === this.#owner;
    const used = Math.max(position, ours ? holder.floor : mark);
    const time = this.#trustedTime.read(Math.max(this.clock.now(), used), now);
    return {
      slot,
      floor: ours ? holder.floor : Math.max(used, time - 1),
      mark: Math.max(
        mark,
        // A server that lost data learns again what it had granted.
        range?.slot === slot ? range.mark : 0,
        time + Math.max(this.settings.lease, 2 * RESERVE),
        // Each turn of a crash loop waits at least this long for the slot to expire, so the mark can't gain on the clock.
        used + RESERVE,
      ),
    };
  }

  /**
   * A rival's range normally lies above ours, and what is left of ours stays good. If they overlap, the server has lost
   * data. Then ids stop here, before the answer that may never come, and the rival is moved above those issued.
   */
  #giveWay(slot: number, record: SlotRecord, rival: SlotHolder): SlotRecord | undefined {
    const { range } = this.generator;
    if (range?.slot !== slot || rival.floor >= range.mark) return undefined;
    this.generator.revoke();
    return raised(record, this.generator.range!.mark);
  }

  #confirm({ range, decidedAt }: Claim): void {
    if (this.#stopped) return;
    const announce = this.#trouble !== undefined || range.slot !== this.generator.range?.slot;
    this.generator.assign(range);
    this.#expiry = decidedAt + this.settings.lease;
    this.#trouble = undefined;
    this.#displaced = false;
    if (announce) this.logger.log(`Issuing ids as ${slotName(this.settings.layout, range.slot)}.`);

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
    const { position, range } = this.generator;
    if (!this.#server || this.#claiming === undefined) return;
    const timeout = HAND_BACK_TIMEOUT;
    const store = new SlotStore(this.#server, this.clock, { attemptTimeout: timeout, timeout, keepAlive: true });
    const handBack = (slot: number) =>
      store.update(slot, (record) => {
        const write =
          record?.holder?.owner === this.#owner
            ? { mark: Math.max(record.holder.floor, position) }
            : record && raised(record, slot === range?.slot ? range.mark : 0);
        return { write, answer: undefined };
      });
    try {
      await Promise.all([...new Set([range?.slot ?? this.#claiming, this.#claiming])].map(handBack));
    } catch (error) {
      this.logger.warn(`Could not hand the worker slot back; it is free after snowflake.lease. ${messageOf(error)}`);
    } finally {
      store.close();
    }
  }
}
