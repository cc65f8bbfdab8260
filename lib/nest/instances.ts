// Reading and wrapping objects of unknown kind, which belong to the application or to other libraries.

/** Reads from a provider of unknown kind. Some, such as the proxies of nestjs-cls, throw when they are read. */
export function probe<T>(read: () => T): T | undefined {
  try {
    return read();
  } catch {
    return undefined;
  }
}

/** Whether `value` has all these methods. It never throws. */
export function hasMethods<Name extends string>(value: unknown, ...names: Name[]): value is Record<Name, Method> {
  return probe(() => names.every((name) => typeof (value as Record<Name, unknown>)[name] === 'function')) ?? false;
}

export type Method = (...args: unknown[]) => unknown;

const wrapped = new WeakMap<object, Set<string>>();

/**
 * Has `wrapper` stand in for a method of this one object, also if the method is read-only, and returns a function that
 * undoes that. The prototype stays as it is. An object that two applications share is wrapped only by the first.
 */
export function wrapInstance<Name extends string>(
  instance: Record<Name, Method>,
  name: Name,
  wrapper: (proceed: Method, args: unknown[], self: object) => unknown,
): () => void {
  const names = wrapped.get(instance) ?? new Set();
  if (names.has(name)) return () => {};
  const own = Object.getOwnPropertyDescriptor(instance, name);
  const first = instance[name];
  // A Proxy, so that a test's mock function is still one. An inherited method is looked up at each call, so that a
  // tracer or a spy that is put on the prototype later still sees the call.
  const value = new Proxy(first, {
    apply(_, self: object, args: unknown[]) {
      const original: Method = (!own && Reflect.get(Object.getPrototypeOf(instance) ?? {}, name, instance)) || first;
      return wrapper((...given) => Reflect.apply(original, self, given), args, self);
    },
  });
  copyMetadata(first, value);
  Object.defineProperty(instance, name, { value, writable: true, configurable: true });
  wrapped.set(instance, names.add(name));
  let undone = false;
  return () => {
    if (undone) return;
    undone = names.delete(name);
    if (own) Object.defineProperty(instance, name, own);
    else Reflect.deleteProperty(instance, name);
  };
}

/** Other libraries' decorators keep their metadata on the function, so one that stands in for it needs the same. */
export function copyMetadata(from: object, to: object): void {
  for (const key of Reflect.getMetadataKeys(from)) Reflect.defineMetadata(key, Reflect.getMetadata(key, from), to);
}
