import { Inject } from '@nestjs/common';
import type { Locker } from '../../core/lock/locker.js';
import { IMPORT_THE_MODULE } from '../../core/missing-module.js';
import type { Wrapper } from '../container.js';
import { probe } from '../instances.js';
import { LockInterceptor } from './lock.interceptor.js';

// Nest prints the description when it can't inject the property, so the description names the fix.
const INTERCEPTOR = Symbol(`locks: ${IMPORT_THE_MODULE}`);

type Bindable = { [INTERCEPTOR]?: unknown };

/** Has Nest give each instance of a class its own application's interceptor. */
export function requireBinding(prototype: object): void {
  if (INTERCEPTOR in prototype) return;
  Object.defineProperty(prototype, INTERCEPTOR, { writable: true });
  Inject(LockInterceptor)(prototype, INTERCEPTOR);
}

/** The locker of the application that an object is bound to. */
export function lockerOf(instance: unknown): Locker | undefined {
  return LockInterceptor.lockerIn((instance as Bindable | undefined)?.[INTERCEPTOR]);
}

/** Binds an object that Nest didn't construct. */
export function bind(instance: object, interceptor: LockInterceptor): void {
  Object.defineProperty(instance, INTERCEPTOR, { value: interceptor, writable: true, configurable: true });
}

/**
 * Nest injects no properties into `useValue` and `useFactory` providers. This binds those that exist, and has factories
 * that are yet to run, for every request perhaps, bind what they make.
 */
export function bindFactories(providers: Wrapper[], interceptor: LockInterceptor): void {
  bindInstances(providers, interceptor);
  for (const provider of providers) {
    if (!provider.inject) continue; // Only a factory has that list. Nest 10.0 has no `isFactory`.
    const factory = provider.metatype as (...args: unknown[]) => unknown;
    provider.metatype = async (...args: unknown[]) => bindIfNeeded(await factory(...args), interceptor);
  }
}

/** Has to run again before any module's hooks, for the factories that were under way during `bindFactories`. */
export function bindInstances(providers: Wrapper[], interceptor: LockInterceptor): void {
  for (const { instance } of providers) bindIfNeeded(instance, interceptor);
}

/** A value that two applications share stays with the first, until that one closes. */
function bindIfNeeded(value: unknown, interceptor: LockInterceptor): unknown {
  const decorated = typeof value === 'object' && value !== null && probe(() => INTERCEPTOR in value);
  if (decorated && (lockerOf(value)?.state ?? 'closed') === 'closed') bind(value, interceptor);
  return value;
}
