import type { BackendUnavailableError } from 'nestjs-distributed';
import type { Epoch, Recovery, RecoverySteps } from '../../lib/core/server/recovery.js';
import type { Core } from './core.js';
import type { Listener } from './epochs.js';
import type { Network } from './network.js';
import type { SimulatedProcess } from './process.js';
import type { ModelServer } from './server.js';

/** What one application needs to reach the model server. */
export interface Route {
  readonly core: Core;
  readonly process: SimulatedProcess;
  readonly network: Network;
  readonly server: ModelServer;
  unavailable(): BackendUnavailableError;
  restoreRecords?(): Promise<void>;
}

/** A ticket's part in a recovery. */
export interface Recoverable {
  readonly granted: boolean;
  reclaim(): Promise<void> | undefined;
  renew(): void;
  resume(epoch: Epoch): void;
}

interface Request {
  /** Requests that are held back go out in the order in which they were made. */
  readonly number: number;
  operation(): unknown;
  answered(answer: any): void;
  failed(): void;
}

const WRONG_EPOCH = Symbol('wrong epoch');

/** Sends each request with the epoch. It has the atomic steps of a recovery, and leaves their order to the core's `Recovery`. */
export class ModelConnection implements RecoverySteps, Listener {
  readonly recovery: Recovery;
  readonly tickets = new Set<Recoverable>();
  /** A wake-up from any other epoch may tell of a grant that the server has lost. */
  readonly trustedEpochs = new Set<string | undefined>();
  readonly #heldBack: Request[] = [];
  #requests = 0;
  #passing = false;
  #closed = false;
  readonly #unanswered = new Set<() => void>();

  constructor(readonly route: Route) {
    route.server.epochs.listeners.add(this);
    this.recovery = new route.core.Recovery(this, route.restoreRecords, (ms, action) => {
      const timer = route.process.setTimer(action, ms);
      return () => route.process.clearTimer(timer);
    });
    this.recovery.doubt();
  }

  get connected() {
    return !this.#closed && this.route.process.alive;
  }

  notify() {
    this.route.network.wake(this.route.process, () => this.recovery.check());
  }

  send<T>(operation: () => T, answered: (answer: T) => void, failed: () => void) {
    this.#submit({ number: ++this.#requests, operation, answered, failed });
  }

  call<T>(operation: (server: ModelServer) => T, send = this.send.bind(this)<T>) {
    const { server, unavailable } = this.route;
    return new Promise<T>((resolve, reject) => {
      const fail = () => (this.#unanswered.delete(fail), reject(unavailable()));
      if (this.#closed) return fail();
      this.#unanswered.add(fail);
      const answered = (answer: T) => (this.#unanswered.delete(fail), resolve(answer));
      send(() => operation(server), answered, fail);
    });
  }

  /** As `call`, but at once, and whatever the server's epoch is. */
  callAhead<T>(operation: (server: ModelServer) => T) {
    const { network, process } = this.route;
    return this.call(operation, (...request) => network.send(process, ...request));
  }

  close() {
    this.#closed = true;
    this.recovery.close();
    for (const fail of this.#unanswered) fail();
  }

  check() {
    return this.callAhead(({ epochs }) => epochs.check());
  }

  changed({ closedFor }: Epoch) {
    this.trustedEpochs.clear();
    if (closedFor === 0) for (const ticket of this.tickets) if (ticket.granted) ticket.renew();
  }

  async reclaim() {
    await Promise.all(Array.from(this.tickets, (ticket) => ticket.reclaim()));
  }

  checkIn({ id }: Epoch) {
    return this.callAhead(({ epochs }) => epochs.checkIn(this, id));
  }

  resume(epoch: Epoch) {
    this.trustedEpochs.add(epoch.id);
    this.#passing = true;
    for (const request of this.#heldBack.splice(0).sort((a, b) => a.number - b.number)) this.#submit(request);
    for (const ticket of this.tickets) ticket.resume(epoch);
  }

  failed() {
    for (const request of this.#heldBack.splice(0)) request.failed();
  }

  holdsLocks() {
    return [...this.tickets].some(({ granted }) => granted);
  }

  #submit(request: Request) {
    if (!this.#passing) return void this.#heldBack.push(request);
    const { network, process, server } = this.route;
    const { id } = this.recovery.epoch!;
    const answered = (answer: unknown) => {
      if (answer !== WRONG_EPOCH) return request.answered(answer);
      if (this.#passing && id === this.recovery.epoch!.id) {
        this.#passing = false;
        this.recovery.doubt();
      }
      this.#submit(request);
    };
    network.send(
      process,
      () => (server.epochs.id === id ? request.operation() : WRONG_EPOCH),
      answered,
      request.failed,
    );
  }
}
