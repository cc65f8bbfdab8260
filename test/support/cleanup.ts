const steps: (() => unknown)[] = [];

/** Has `step` run when the current test ends or, outside a test, when its file does. The latest step runs first. */
export function onCleanup(step: () => unknown) {
  steps.push(step);
}

/** Returns a function that runs the steps registered from now on. */
export function cleanupScope() {
  const depth = steps.length;
  return async () => {
    const errors: unknown[] = [];
    while (steps.length > depth) {
      await Promise.resolve()
        .then(steps.pop())
        .catch((error) => errors.push(error));
    }
    if (errors.length > 0) throw errors[0];
  };
}
