import { types } from 'node:util';
import { asEvent, patiently } from '../../core/lock/call-chain.js';
import { whenAwaited } from '../../core/lock/nesting.js';
import { hasMethods, probe, wrapInstance, type Method } from '../instances.js';

/**
 * Makes an event a task of its own, so that its listeners queue for a lock that the emitter holds, and wait as long as it
 * takes. What the emitter awaits re-enters instead. It covers @nestjs/event-emitter and @nestjs/cqrs.
 */
export function adoptEvents(instance: object): void {
  // The methods must come from the class, since a test's automatic mock has every method that it is asked for.
  const prototype = probe(() => Object.getPrototypeOf(instance));
  if (hasMethods(prototype, 'emit', 'emitAsync', 'onAny', 'on', 'addListener', 'prependListener'))
    coverEmitter(instance as Record<string, Method>);
  if (hasMethods(prototype, 'subscribe', 'register', 'bind')) coverBus(instance);
}

const runAsEvent = (proceed: Method, args: unknown[]): unknown => asEvent(() => proceed(...args));

/** An `EventEmitter2`. */
function coverEmitter(emitter: Record<string, Method>): void {
  wrapInstance(emitter, 'emit', runAsEvent);
  wrapInstance(emitter, 'emitAsync', (proceed, args) => patiently(() => reenterIfAwaited(proceed, args)));
  for (const name of ['on', 'addListener', 'prependListener'] as const) {
    wrapInstance(emitter, name, (proceed, args) => {
      const [event, listener, options] = args as [unknown, Method, ListenerOptions];
      if (!isNeverAwaited(listener, options)) return proceed(...args);
      function ownTask(this: unknown, ...given: unknown[]): unknown {
        return asEvent(() => listener.apply(this, given));
      }
      // The emitter's `off` finds a wrapped listener by this property.
      return proceed(event, Object.assign(ownTask, { _origin: listener }), options);
    });
  }
}

type ListenerOptions = boolean | { async?: boolean; nextTick?: boolean; promisify?: boolean } | undefined;

/** Whether the emitter calls it later and drops its result, so that not even `emitAsync` waits for it. */
function isNeverAwaited(listener: unknown, options: ListenerOptions): boolean {
  if (typeof listener !== 'function') return false;
  const { async, nextTick, promisify } = typeof options === 'object' ? { ...options } : { async: options === false };
  return Boolean(async || nextTick) && !(promisify ?? types.isAsyncFunction(listener));
}

/** The event, command or query bus. Event handlers and sagas, and whoever watches a bus, subscribe to its subject. */
function coverBus(bus: object): void {
  const subject = probe(() => (bus as { subject$?: unknown }).subject$);
  if (!hasMethods(subject, 'next')) return;
  wrapInstance(subject, 'next', runAsEvent);
  if (hasMethods(bus, 'execute')) wrapInstance(bus, 'execute', reenterIfAwaited);
}

function reenterIfAwaited(proceed: Method, args: unknown[]): unknown {
  return whenAwaited(() => proceed(...args) as Promise<unknown>);
}
