import { randomUUID } from 'node:crypto';
import { expect } from '@jest/globals';
import { createDistributed, type CreateDistributedOptions, type LockRequest } from 'nestjs-distributed/core';
import { postgres, type PostgresOptions } from 'nestjs-distributed/postgres';
import { onCleanup } from '../../support/cleanup.js';
import type { PostgresServer } from '../../support/postgres-server.js';
import { until } from '../../support/time.js';

export const urlOn = (port: number, user = 'postgres', database = 'postgres') =>
  `postgres://${user}@127.0.0.1:${port}/${database}`;

/** An application, which is closed at clean-up. */
export async function start(strategy: PostgresOptions, options: Partial<CreateDistributedOptions> = {}) {
  const warnings: string[] = [];
  const warn = (line: string) => void warnings.push(line);
  const app = await createDistributed({
    strategy: postgres(strategy),
    snowflake: false,
    shutdownTimeout: 0,
    logger: { log() {}, warn, error: warn },
    ...options,
    lock: { wait: '30s', ...options.lock },
  });
  onCleanup(() => app.close());
  const untilWaiting = (key: string, count: number) =>
    until(async () => (await app.locks.inspect(key)).waiting === count);
  return { locks: app.locks, ids: app.ids, close: () => app.close(), warnings, untilWaiting };
}

/** A schema of one test's own, and applications on it. */
export function stage(server: PostgresServer) {
  const schema = `s${randomUUID().replaceAll('-', '')}`;
  const count = async (rows: string) => Number((await server.query(`SELECT count(*) FROM ${schema}.${rows}`))[0].count);
  return {
    schema,
    count,
    spec: { kind: 'postgres', options: { url: server.url, schema } },
    start: (options?: Partial<CreateDistributedOptions>, port = server.port, strategy?: PostgresOptions) =>
      start({ url: urlOn(port), schema, ...strategy }, options),
    /** Waits until so many processes have told the server that wake-ups reach them, which they do with their next step. */
    untilListening: (processes: number, ...apps: { locks: { inspect(key: string): Promise<unknown> } }[]) =>
      until(async () => {
        await Promise.all(apps.map(({ locks }) => locks.inspect('any')));
        return (await count('lock_processes WHERE listener IS NOT NULL')) === processes;
      }),

    /** A backend with no core above it, so that nothing is renewed or released unless the test does it. */
    async backend(port = server.port, options: PostgresOptions = {}) {
      const backend = await postgres({ url: urlOn(port), schema, ...options }).connect({
        namespace: undefined,
        ttl: 10_000,
        signal: new AbortController().signal,
        logger: { log() {}, warn() {} },
      });
      onCleanup(() => backend.close());
      const ask = (key: string, request: Partial<LockRequest> = {}) => {
        const heard: string[] = [];
        const grants: { token: number; since: number }[] = [];
        const ticket = backend.request(
          { key, kind: 'exclusive', limit: 1, ttl: 60_000, queue: true, ...request },
          {
            held: (token, since) => (heard.push('held'), grants.push({ token, since })),
            busy: () => heard.push('busy'),
            lost: () => heard.push('lost'),
            failed: () => heard.push('failed'),
            holds: () => true,
          },
        );
        return { ticket, heard, grants, hears: (news: string) => until(() => heard.includes(news)) };
      };
      const hold = async (key: string, request?: Partial<LockRequest>) => {
        const asked = ask(key, request);
        await asked.hears('held');
        return asked;
      };
      const store = async (key: string, result: string, ms: number, request?: Partial<LockRequest>) =>
        backend.results!.store((await hold(key, request)).ticket, result, ms, false);
      return { backend, ask, hold, store, locks: backend };
    },
  };
}

export const times = <T>(count: number, make: (index: number) => T) =>
  Array.from({ length: count }, (_, index) => make(index));

/** What a rejection for an unavailable server matches. */
export const unavailable = (message: RegExp) => ({
  code: 'BACKEND_UNAVAILABLE',
  message: expect.stringMatching(message),
});
