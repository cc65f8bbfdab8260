import { BackendUnavailableError } from '../../../core/errors.js';

/**
 * The paths of one session's nodes, in bytes. Ending a session writes them all in one transaction, and past 2 MiB that stops
 * every server and leaves a database that none can load (ZOOKEEPER-4306).
 */
export const SESSION_BYTES = 512 * 1024;
export const MAX_SESSIONS = 16;
/** Past so many bytes in all sessions, a request that has to wait for another of this process waits in the process. */
export const WAITERS_BYTES = 4 * SESSION_BYTES;

/** The names in one key's queue, in bytes and over all processes. Java clients can't read a listing of over 1 MiB. */
export const LISTING_BYTES = 1_000_000;
/** Past so many, a request that has to wait for another of this process waits in the process. */
export const WAITERS_LISTING_BYTES = LISTING_BYTES / 2;
/** A process adds so many nodes to a queue before it first counts the queue, and as many again between counts. */
export const UNCOUNTED_NODES = 32;

/** What the core may leave unanswered. So a renewal or a release never waits behind more requests than this. */
export const MAX_UNANSWERED = 128;

export function sessionsFull(): BackendUnavailableError {
  return new BackendUnavailableError(
    `This process has reached its limit of ${(MAX_SESSIONS * SESSION_BYTES) / 2 ** 20} MiB of lock paths on ZooKeeper ` +
      `(${MAX_SESSIONS} sessions of ${SESSION_BYTES / 1024} KiB). Hold fewer locks at once, or use shorter keys.`,
  );
}

export function queueFull(nodes: number): BackendUnavailableError {
  return new BackendUnavailableError(
    `Its queue on ZooKeeper has ${nodes} nodes, and so has reached the limit of 1 MiB on listing them. ` +
      'Have fewer holders of this key at once.',
  );
}

/**
 * Limits one session's unanswered creates. The core limits new requests, but not those that gathered during an outage or in
 * a backlog, and a renewal or a release waits behind every create that was sent before it.
 */
export class CreateLimit {
  room = MAX_UNANSWERED;
  readonly #waiting = new Set<{ send(): void }>();

  sent(): void {
    this.room--;
  }

  answered(): void {
    this.room++;
    if (this.#waiting.size === 0) return;
    for (const sender of this.#waiting) {
      if (this.room <= 0) return;
      this.#waiting.delete(sender);
      sender.send();
    }
  }

  whenRoom(sender: { send(): void }): void {
    this.#waiting.add(sender);
  }

  /** What was sent on the last connection will never be answered. */
  reset(): void {
    this.room = MAX_UNANSWERED;
    this.#waiting.clear();
  }
}
