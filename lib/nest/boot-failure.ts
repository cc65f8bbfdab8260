import { types } from 'node:util';
import type { Wrapper } from './container.js';
import { hasMethods, probe, wrapInstance } from './integrations/integration.js';

// Nest calls no hook when a boot fails, and often leaves the user no application to close. Our connections would then
// keep the process alive. These functions only listen: every result and every error passes through as it is.

type Signal = Wrapper['settlementSignal'];

/** Calls `onFailure` if Nest fails to make one of these while it creates the application. */
export function watchConstruction(wrappers: Wrapper[], onFailure: () => void): void {
  for (const wrapper of wrappers) {
    const listen = (signal: Signal): void =>
      void signal?.asPromise().then((error) => error && failsTheBoot(wrapper, error) && onFailure());
    listen(wrapper.settlementSignal);
    if (wrapper.settlementSignal) continue;
    // Nest sets the field when it begins to make the object, which for a controller is after its module's providers.
    Object.defineProperty(wrapper, 'settlementSignal', {
      configurable: true,
      set(value: Signal) {
        Object.defineProperty(wrapper, 'settlementSignal', { value, writable: true, enumerable: true });
        listen(value);
      },
    });
  }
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
