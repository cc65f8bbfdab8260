import { Recovery, type Epoch, type Grace, type RecoverySteps } from '../../../core/server/recovery.js';
import { now, realTimer, setImmediate } from '../../shared/real-time.js';
import { isMissingScript, isRefusal } from '../connection/failures.js';
import { Script } from '../connection/script.js';
import type { Gate, ServerConnection } from '../connection/server-connection.js';
import type { Step } from '../connection/step-queue.js';
import { siblingOf, type Names } from '../names.js';
import { EpochRecord, type Sighting } from './epoch-record.js';
import { EPOCH_SCRIPT } from './epoch.lua.js';
import { UNUSED_HASH_SLOT } from './lock.lua.js';
import type { RedisTicket } from './redis.ticket.js';
import type { Topology } from './topology.js';

export interface GateOptions {
  readonly names: Names;
  readonly grace: Grace;
  readonly restoreRecords: (() => Promise<void>) | undefined;
}

/** What a gate needs of its backend. */
export interface GateHost {
  readonly topology: Topology;
  /** Whether start-up is over. */
  readonly started: boolean;
  ticketsOn(server: ServerConnection): Iterable<RedisTicket>;
  /** Counts the changes of epoch that this process has seen. */
  epochs: number;
}

/** Shards behind one address have several records. A loss in any of them changes the whole. */
interface ServerEpoch extends Epoch {
  readonly sightings: readonly Sighting[];
}

/** Holds one server's steps back until its epoch is known, and carries that epoch with each batch. */
export class EpochGate implements Gate, RecoverySteps<ServerEpoch> {
  readonly recovery: Recovery<ServerEpoch>;
  readonly #script: Script;
  #passing = false;
  /** Whether the server may be another than at the last check. */
  #suspicious = true;
  #resharded = false;
  /** The lock script's ARGV[5] to ARGV[8], which its `EPOCH_CHECK` explains. */
  #args: string[] = [];
  /** Steps that found their hash slot unused, and have had the epoch checked since. */
  readonly #vetted = new WeakSet<Step>();
  #opensBy = 0;
  /** The closed epoch that the waiters have been told of. */
  #announced: string | undefined;

  constructor(
    private readonly host: GateHost,
    private readonly server: ServerConnection,
    private readonly options: GateOptions,
  ) {
    this.#script = new Script(EPOCH_SCRIPT, options.names, options.names.audiences);
    this.recovery = new Recovery(this, options.restoreRecords, realTimer);
  }

  /** For how many more milliseconds nothing is granted, at most. */
  get closedFor(): number {
    return this.recovery.open ? 0 : Math.max(1, Math.ceil(this.#opensBy - now()));
  }

  /** The node has gained or lost hash slots, or the address has turned out to have shards. */
  rearranged(resharded: boolean): void {
    this.#resharded = resharded;
    this.suspect();
  }

  /** Another process has begun or opened an epoch. */
  notified(): void {
    if (this.server.commands.up && this.#records.length > 0) this.recovery.check();
  }

  passes(): boolean {
    if (!this.#passing && !this.recovery.checking) this.recovery.check();
    return this.#passing;
  }

  keysFor(counter: string): readonly string[] {
    const { sharded, needsDeclaring } = this.host.topology;
    if (sharded) return [siblingOf(counter, 'used')];
    return needsDeclaring ? [siblingOf(counter, 'epoch')] : [];
  }

  argsFor(steps: readonly Step[]): readonly string[] {
    const isVetted = this.host.topology.sharded && this.recovery.open && steps.some((step) => this.#vetted.has(step));
    return isVetted ? this.#args.toSpliced(2, 1, 'vetted') : this.#args;
  }

  refused(steps: readonly Step[], reason: number): void {
    if (reason === UNUSED_HASH_SLOT) for (const step of steps) this.#vetted.add(step);
    this.#passing = false;
    this.recovery.doubt();
  }

  suspect(): void {
    this.#passing = false;
    this.#suspicious = true;
    // At start-up the first step asks for the check. By then it is known whether this process can listen.
    if (this.host.started || this.recovery.epoch || this.recovery.checking) this.recovery.doubt();
  }

  close(): void {
    this.recovery.close();
  }

  async check(known: ServerEpoch | undefined): Promise<ServerEpoch> {
    const { commands, listener } = this.server;
    const records = this.#records;
    // A Cluster's replica has no epoch of its own until it becomes a master.
    if (records.length === 0) return { id: '', closedFor: 0, sightings: [] };
    if (!commands.up) throw commands.problem ?? commands.unavailable();
    const at = {
      client: commands.client,
      grace: this.options.grace,
      suspicious: this.#suspicious,
      remembers: this.host.started,
      seesListeners: listener.working,
      resharded: this.#resharded,
      hasShards: records.length > 1,
    };
    this.#suspicious = false;
    try {
      const sightings = await Promise.all(records.map((record) => record.check(known?.sightings ?? [], at)));
      const closedFor = Math.max(...sightings.map((sighting) => sighting.closedFor));
      return { id: sightings.map(({ id }) => id).join(), closedFor, sightings };
    } catch (error) {
      this.#suspicious ||= at.suspicious;
      if (isMissingScript(error)) {
        this.#script.unload();
        this.suspect();
      } else if (isRefusal(error)) this.host.topology.refresh();
      throw error;
    }
  }

  changed({ closedFor }: ServerEpoch): void {
    this.#passing = false;
    this.host.epochs++;
    if (closedFor > 0) return;
    for (const ticket of this.host.ticketsOn(this.server)) ticket.refresh();
  }

  async reclaim(): Promise<void> {
    await Promise.all(Array.from(this.host.ticketsOn(this.server), (ticket) => ticket.reclaim()));
  }

  async checkIn({ sightings }: ServerEpoch): Promise<void> {
    // Releases that were held back must go first. After the opening, a release that finds no grant reports a lost lock.
    await new Promise((resolve) => setImmediate(resolve));
    const { client } = this.server.commands;
    await Promise.all(sightings.map(({ record, id }) => record.checkIn(client, id)));
  }

  resume({ id, closedFor, sightings }: ServerEpoch): void {
    const record = sightings.length === 1 ? sightings[0]!.record.key : '';
    const closedUntil = closedFor > 0 ? `${Math.max(...sightings.map(({ until }) => until))}` : '';
    const staleIds = sightings.filter(({ stale }) => stale).map((sighting) => Number(sighting.id));
    this.#args = [record, record && id];
    if (staleIds.length > 0) this.#args.push(closedUntil, `${Math.max(...staleIds)}`);
    else if (closedUntil) this.#args.push(closedUntil);
    this.#opensBy = now() + closedFor;
    const closedEpoch = closedFor > 0 ? id : undefined;
    if (closedEpoch !== this.#announced) {
      this.#announced = closedEpoch;
      for (const ticket of this.host.ticketsOn(this.server)) ticket.waitForOpening(this.closedFor);
    }
    this.#passing = true;
    this.server.flushSoon();
  }

  failed(error: unknown): void {
    // If the connection has failed instead, the steps wait for the next one or fail with the outage.
    if (isRefusal(error)) this.server.refuseQueued(error as Error);
  }

  holdsLocks(): boolean {
    for (const { state } of this.host.ticketsOn(this.server)) if (state === 'granted') return true;
    return false;
  }

  get #records(): EpochRecord[] {
    return this.host.topology.epochCountersOf(this.server).map((counter) => new EpochRecord(counter, this.#script));
  }
}
