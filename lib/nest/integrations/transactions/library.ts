import { currentFrame, within } from '../../../core/lock/call-chain.js';
import { mayBePostponed } from '../../../core/lock/nesting.js';
import type { FenceDialect } from '../../../core/transaction/sql.js';
import { joinTransaction, runTransaction, type Source } from '../../../core/transaction/transaction.js';
import { probe, type Method } from '../../instances.js';

/** Reads a string at the end of a path of properties. It never throws. */
export function textAt(instance: object, ...path: string[]): string | undefined {
  const value = probe(() => path.reduce<unknown>((from, name) => (from as Record<string, unknown>)[name], instance));
  return typeof value === 'string' ? value : undefined;
}

/** From a library's own name for its database. */
export function dialectNamed(name: string): FenceDialect {
  return /mysql|maria/i.test(name) ? 'mysql' : 'postgres';
}

/** Calls a library's transaction method so that its callback runs as a frame. One without a callback is not seen. */
export function callAsTransaction<Tx>(source: Source<Tx>, proceed: Method, args: unknown[]): unknown {
  const at = args.findIndex((arg) => typeof arg === 'function');
  if (at < 0) return proceed(...args);
  return runTransaction(source, (callback) => proceed(...args.with(at, callback)), args[at] as (tx: Tx) => unknown);
}

/** Calls it for a savepoint, or for a method that joins the open transaction. */
export function callAsPart({ id }: { id: object }, proceed: Method, args: unknown[]): unknown {
  return joinTransaction(id, () => proceed(...args));
}

/** Calls it for a method that counts on the open transaction. If that doesn't wait for it, its locked calls can't step out. */
export function callAsJoined(source: { id: object }, proceed: Method, args: unknown[]): unknown {
  const outer = currentFrame();
  if (!mayBePostponed(outer)) return callAsPart(source, proceed, args);
  const frame = { outer, over: false, joined: true };
  return within(frame, async () => callAsPart(source, proceed, args)).finally(() => (frame.over = true));
}
