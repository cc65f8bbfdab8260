import { readFileSync } from 'node:fs';
import type { Socket } from 'node:net';
import type { Client, ClientConfig, QueryArrayResult, QueryConfig } from 'pg';
import { BackendUnavailableError, InvalidOptionsError } from '../../core/errors.js';
import { afterSilence, clearTimeout, setTimeout } from '../shared/real-time.js';
import type { Endpoint } from './url.js';

/** How long a connection may be silent before it is replaced, in milliseconds. */
export const SILENCE_TIMEOUT = 2000;
const SPARE_RETRY_DELAY = 500;

/** A slow server is given longer after each failure, or it could never answer. */
export const silenceTimeout = (failures: number): number => SILENCE_TIMEOUT * Math.min(failures + 1, 3);

/** An attempt that hangs on a dead primary must end in time for the next one to reach its successor within the default grace. */
export const reconnectTimeout = (failures: number): number => silenceTimeout(Math.min(failures, 1));

/** Values stay text, whatever parsers the app has given to `pg`. Older versions apply a client's to a query's first statement only. */
const AS_TEXT = { getTypeParser: () => (value: string) => value };

/** A statement was cancelled, timed out on a lock, or named something that is missing or forbidden. The session is still good. */
const ONLY_THE_STATEMENT = /^(57014|55P03|42...|3F000)$/;

/** Why a query or a connection failed. Users get it as a `BackendUnavailableError` and log it, so no field may hold a secret. */
export class ConnectionFailure extends BackendUnavailableError {
  override readonly name = BackendUnavailableError.name;

  constructor(
    message: string,
    /** An SQLSTATE, or the code of a system error. */
    readonly driverCode = '',
    /** The words of the server or the driver, without the address. */
    readonly driverMessage = '',
  ) {
    super(message);
  }
}

export type Driver = typeof Client;

export async function loadDriver(): Promise<Driver> {
  try {
    // A bundler, and pg before 8.15, offer only the default export.
    return (await import('pg')).default.Client;
  } catch (cause) {
    throw new InvalidOptionsError('postgres() needs the pg package: run "npm install pg".', { cause });
  }
}

/** How a connection that has fallen silent is replaced. */
export interface Replacement {
  open(attempt: number): Connection;
  /** The spare is connected. The silent one is closed next, and its query fails. */
  ready(spare: Connection): void;
  failed(failure: ConnectionFailure): void;
}

/** One connection, for one query at a time. Its promises reject with a `ConnectionFailure`. */
export class Connection {
  onNotification: ((payload: string) => void) | undefined;
  onEnd: (() => void) | undefined;
  /** Why it has ended, once it has. */
  failure: ConnectionFailure | undefined;
  /** Such as `PostgreSQL at db:5432`. */
  readonly server: string;
  readonly #client: Client;
  #connected = false;
  #reject: ((failure: ConnectionFailure) => void) | undefined;

  constructor(
    Driver: Driver,
    readonly endpoint: Endpoint,
  ) {
    const { config, password, tlsFiles } = endpoint;
    const all: Record<string, unknown> = { fallback_application_name: 'nestjs-distributed', ...config };
    for (const [name, path] of tlsFiles ?? []) all.ssl = { ...(all.ssl as object), [name]: readFileSync(path) };
    const client = (this.#client = new Driver(all as ClientConfig));
    if (password) Object.assign(client, { password });
    this.server = `PostgreSQL at ${client.host}:${client.port}`;
    client.on('error', (error) => this.close(this.failureOf(error)));
    client.on('notification', ({ payload = '' }) => this.onNotification?.(payload));
    // The server reports a commit as done, with a warning, if its wait for the standby was cancelled.
    client.on('notice', (notice) => notice.routine === 'SyncRepWaitForLSN' && this.close(this.failureOf(notice)));
  }

  async connect(timeout: number): Promise<void> {
    await this.#within(timeout, (done) => this.#client.connect(done));
    this.#connected = true;
  }

  /**
   * Gives the first value of the last statement that has a row. After a silence of `timeout` ms it closes the connection or,
   * given a `replacement`, goes on waiting until a spare has connected: on a full server, the app's pool would take our place.
   */
  async query(sql: string | QueryConfig, timeout: number, replacement?: Replacement): Promise<string | null> {
    const { text, name, values }: QueryConfig = typeof sql === 'string' ? { text: sql } : sql;
    const results = await this.#within<QueryArrayResult | QueryArrayResult[]>(
      timeout,
      (done) => this.#client.query({ text, name, values, rowMode: 'array', types: AS_TEXT }, done),
      replacement,
    );
    const last = Array.isArray(results) ? results.findLast(({ rows }) => rows.length > 0) : results;
    return last?.rows[0]?.[0] ?? null;
  }

  /** Ends it at once, even while DNS or the server hangs. */
  close(failure = new ConnectionFailure(`The connection to ${this.server} was closed.`)): void {
    if (this.failure) return;
    this.failure = failure;
    if (this.#connected) this.#client.end(() => {});
    this.#socket.destroy();
    this.#reject?.(failure);
    this.onEnd?.();
  }

  /** The driver's error is not kept: some of them refer to the client, and so to its password. */
  failureOf(error: unknown): ConnectionFailure {
    if (error instanceof ConnectionFailure) return error;
    const { message, code } = Object(error) as { message?: string; code?: string };
    const cause = `${message || code || error}`.replace(/\.$/, '');
    return new ConnectionFailure(`${this.server} is unavailable: ${cause}.`, `${code ?? ''}`, cause);
  }

  get #socket(): Socket {
    return this.#client.connection.stream as Socket;
  }

  #within<T>(
    timeout: number,
    start: (done: (error: Error | null, value?: T) => void) => void,
    replacement?: Replacement,
  ): Promise<T> {
    return new Promise((resolve, reject) => {
      if (this.failure) return reject(this.failure);
      const onSilence = (): void => {
        const close = (): void => this.close(new ConnectionFailure(`${this.server} gave no answer for ${timeout} ms.`));
        if (replacement) stopWaiting = this.#findSpare(replacement, close);
        else close();
      };
      let stopWaiting = afterSilence(timeout, onSilence, () => this.#socket.bytesRead);
      this.#reject = (failure) => {
        stopWaiting();
        reject(failure);
      };
      const done = (error: unknown, value?: T): void => {
        stopWaiting();
        if (!error) return resolve(value!);
        const failure = this.failureOf(error);
        if (this.#connected && ONLY_THE_STATEMENT.test(failure.driverCode)) reject(failure);
        else this.close(failure);
      };
      try {
        start(done);
      } catch (error) {
        done(error);
      }
    });
  }

  /** Opens one spare after another until one connects. It returns a function that gives the search up. */
  #findSpare(replacement: Replacement, found: () => void): () => void {
    let spare: Connection | undefined;
    let timer: NodeJS.Timeout | undefined;
    let stopped = false;
    const attempt = async (failures: number): Promise<void> => {
      try {
        spare = replacement.open(failures);
        await spare.connect(reconnectTimeout(failures));
      } catch (error) {
        if (stopped) return;
        timer = setTimeout(() => void attempt(failures + 1), SPARE_RETRY_DELAY);
        return replacement.failed(this.failureOf(error));
      }
      if (stopped) return;
      replacement.ready(spare);
      spare = undefined;
      found();
    };
    void attempt(0);
    return () => {
      stopped = true;
      clearTimeout(timer);
      spare?.close();
    };
  }
}
