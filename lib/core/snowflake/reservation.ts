import { randomBytes } from 'node:crypto';
import { hostname } from 'node:os';
import { WorkerIdUnavailableError } from '../errors.js';
import { show } from '../option-checks.js';
import { TrustedTime, type Clock } from './clock.js';
import { RESERVE, type Generator, type Range } from './generator.js';
import { isFree, isUnrenewed, raised, type SlotHolder, type SlotRecord } from './slot-record.js';
import { POLL_INTERVAL, type SlotStore } from './slot-store.js';
import type { SnowflakeSettings } from './snowflake.options.js';

/** A range that the server has stored as ours, and when that was decided, on the monotonic clock. */
export interface Claim {
  readonly range: Range;
  readonly decidedAt: number;
}

/** Our claim, or the rival who has the slot, or neither if its record is unreadable. */
interface ClaimResult {
  readonly claim?: Claim;
  readonly rival?: SlotHolder;
}

/**
 * What one process writes into slot records, so that no two generators get the same time in the same slot. A slot's expiry
 * decides only who may reserve next: uniqueness doesn't depend on it.
 */
export class Reservation {
  readonly #owner = `${hostname()}/${process.pid}/${randomBytes(9).toString('base64url')}`;
  readonly #trustedTime: TrustedTime;
  /** The slot of the latest claim, which may be ours on the server though no answer came. */
  #claiming: number | undefined;

  constructor(
    private readonly settings: SnowflakeSettings,
    private readonly clock: Clock,
    private readonly generator: Generator,
  ) {
    this.#trustedTime = new TrustedTime(clock, settings.lease);
  }

  /** Claims a slot of the pool, or rejects with `WorkerIdUnavailableError`. If it has to wait, it tells `log` why. */
  async find(store: SlotStore, log: (message: string) => void): Promise<Claim> {
    const { pool, layout } = this.settings;
    if (pool.count === 1) return this.#waitFor(store, pool.first, log);

    let doubtful: number | undefined;
    for await (const { slot, record, now } of store.scan(pool)) {
      if (record && isFree(record, now)) {
        const { claim } = await this.claim(store, slot);
        if (claim) return claim;
      }
      // An expiry that is further off than its holder asked for shows that the server's clock has stepped back.
      // That holder may be dead.
      if (record?.holder && record.holder.expires - now > record.holder.lease) doubtful ??= slot;
    }
    if (doubtful !== undefined) return this.#waitFor(store, doubtful, log);

    const scope = pool.count < layout.slots ? ` of datacenter ${layout.splitSlot(pool.first).datacenterId}` : '';
    throw new WorkerIdUnavailableError(
      `No worker id is free: all ${pool.count} worker slots${scope} are taken. Run fewer instances, give the layout more ` +
        "worker bits, or set snowflake: false where no ids are made. A crashed instance's slot is free after snowflake.lease.",
    );
  }

  /**
   * Takes a slot or extends it, which is the same step, and so is safe to repeat. It also takes one that its `overdue` holder
   * has not renewed.
   */
  claim(store: SlotStore, slot: number, overdue?: SlotHolder): Promise<ClaimResult> {
    this.#claiming = slot;
    return store.update<ClaimResult>(slot, (record, now) => {
      if (!record) return { answer: {} };
      const { holder } = record;
      if (holder && holder.owner !== this.#owner && !isFree(record, now) && !isUnrenewed(holder, overdue)) {
        return { write: this.#giveWay(slot, record, holder), answer: { rival: holder } };
      }
      const decidedAt = this.clock.elapsed();
      const range = this.#nextRange(slot, record, now);
      const { lease, layout } = this.settings;
      const ours = { owner: this.#owner, floor: range.floor, expires: now + lease, lease, layout: layout.text };
      return { write: { mark: range.mark, holder: ours }, answer: { claim: { range, decidedAt } } };
    });
  }

  /** Frees our slot, and the time in it that we have not used. The generator must have given up its range. */
  async handBack(store: SlotStore): Promise<void> {
    const { position, range } = this.generator;
    const slots = [...new Set([range?.slot, this.#claiming])].filter((slot) => slot !== undefined);
    const handBack = (slot: number) =>
      store.update(slot, (record) => {
        const write =
          record?.holder?.owner === this.#owner
            ? { mark: Math.max(record.holder.floor, position) }
            : record && raised(record, slot === range?.slot ? range.mark : 0);
        return { write, answer: undefined };
      });
    await Promise.all(slots.map(handBack));
  }

  /** Claims one particular slot, waiting for it to expire. A renewal shows that the holder lives. */
  async #waitFor(store: SlotStore, slot: number, log: (message: string) => void): Promise<Claim> {
    const name = this.settings.layout.nameSlot(slot);
    let result = await this.claim(store, slot);
    const holder = result.rival;
    if (holder) {
      const seenAt = this.clock.elapsed();
      log(
        `Waiting up to ${holder.lease} ms for ${name}: it is reserved for ${show(holder.owner)}, which may have crashed.`,
      );
      while (isUnrenewed(result.rival, holder)) {
        await store.pause(POLL_INTERVAL);
        // Also timed here, because the server's clock may have stepped back.
        result = await this.claim(store, slot, this.clock.elapsed() - seenAt >= holder.lease ? holder : undefined);
      }
    }
    if (result.claim) return result.claim;
    throw new WorkerIdUnavailableError(
      result.rival
        ? `Another running instance, ${show(result.rival.owner)}, has ${name}. Give each instance its own snowflake.workerId, ` +
            'or leave it unset, in a layout with enough worker bits, to have a free one picked.'
        : `The record of ${name} is damaged, or was written by a later version of this package. Upgrade, or use another workerId.`,
    );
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
}
