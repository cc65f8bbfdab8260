import { types } from 'node:util';
import type { ContextId } from '@nestjs/core';
import type { Wrapper } from './container.js';
import { hasMethods, probe, wrapInstance } from './instances.js';

// Nest calls no hook when a boot fails, and often leaves the user no application to close. Our connections would then
// keep the process alive. These functions only listen: every result and every error passes through as it is.

/** Nest's record of a singleton. The promise is set when Nest begins to make the object, and resolves to any error. */
type Host = { donePromise?: Promise<unknown> };

/** Calls `onFailure` if Nest fails to make one of these while it creates the application. */
export function watchConstruction(wrappers: Wrapper[], onFailure: () => void): void {
  for (const wrapper of wrappers) {
    const listen = (done: Host['donePromise']): void =>
      void done?.then((error) => error && failsTheBoot(wrapper, error) && onFailure());
    // The signal outlasts a failure, which the host doesn't, but the first releases of Nest 10 have no signal.
    const host = wrapper.settlementSignal ? { donePromise: wrapper.settlementSignal.asPromise() } : hostOf(wrapper);
    listen(host?.donePromise);
    if (!host || host.donePromise) continue;
    // A controller, for one, is begun only after its module's providers have been made.
    Object.defineProperty(host, 'donePromise', {
      configurable: true,
      set(value: Host['donePromise']) {
        Object.defineProperty(host, 'donePromise', { value, writable: true, enumerable: true });
        listen(value);
      },
    });
  }
}

/** Nest doesn't export the singletons' context id, but the getter of `instance` asks for the host by it. */
function hostOf(wrapper: Wrapper): Host | undefined {
  const getInstanceByContextId = (id: ContextId) => ({ instance: wrapper.getInstanceByContextId(id) });
  return probe(() => Reflect.get(wrapper, 'instance', { getInstanceByContextId }));
}

/** The constructor of a scoped provider runs for a request, and its error is that request's. */
function failsTheBoot(wrapper: Wrapper, error: object): boolean {
  if (wrapper.isTransient) return false; // If it matters, the provider that injects it fails too.
  return wrapper.isDependencyTreeStatic() || error.constructor.name === 'UnknownDependenciesException';
}

/**
 * Calls `onFailure` if a start-up hook of one of these throws. Each hook is put back when it is called, and the
 * function that this returns puts back the rest.
 */
export function watchHooks(wrappers: Wrapper[], onFailure: () => void): () => void {
  const instances = wrappers.flatMap((wrapper) =>
    wrapper.isTransient ? wrapper.getStaticTransientInstances().map((host) => host?.instance) : [wrapper.instance],
  );
  const undos = instances.flatMap((instance: unknown) =>
    (['onModuleInit', 'onApplicationBootstrap'] as const).map((hook) => {
      if (!hasMethods(instance, hook)) return undefined;
      const undo = probe(() =>
        wrapInstance(instance, hook, (proceed, args) => {
          undo?.();
          try {
            const result = proceed(...args);
            if (types.isPromise(result)) result.catch(onFailure);
            return result;
          } catch (error) {
            onFailure();
            throw error;
          }
        }),
      );
      return undo;
    }),
  );
  return () => undos.forEach((undo) => undo?.());
}
