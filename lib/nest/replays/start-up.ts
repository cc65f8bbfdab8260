import { InvalidOptionsError } from '../../core/errors.js';
import { quote } from '../../core/lock/keys.js';
import type { DecoratedMethod } from '../decorators/decorated-methods.js';
import { shapeOf } from '../decorators/key-template.js';
import type { Integration } from '../integrations/integration.js';
import { idempotentInterceptors } from './idempotent.interceptor.js';
import { interceptorsOf, isEventStream, isRoute, takesResponse } from './route-metadata.js';

/** Refuses the uses of `@Once` and `@Idempotent` that would give a caller the wrong answer, or none. */
export function replays(): Integration {
  const byShape = new Map<string, { method: DecoratedMethod; owner: Function }>();

  const checkOnce = (method: DecoratedMethod, owner: Function): void => {
    const { where, template, options } = method;
    if (isRoute(method) && takesResponse(method)) {
      throw new InvalidOptionsError(
        `${where} stands beside @Res() or @Next(), but stores only what the method returns. A retry would get another ` +
          'answer, or none. Use @Idempotent, which stores the whole answer, or move @Once to a service.',
      );
    }
    if (typeof template !== 'string') return;
    const { strategy = 'default' } = options as { strategy?: string };
    const shape = JSON.stringify([strategy.trim(), shapeOf(template)]);
    const first = byShape.get(shape) ?? { method, owner };
    byShape.set(shape, first);
    if (first.method === method && first.owner === owner) return;
    if (first.method === method) {
      throw new InvalidOptionsError(
        `${first.owner.name} and ${owner.name} both have ${where}, so one would return the other's result and never run. ` +
          'Give it a key function that adds a word of each class, such as function (id) { return `${this.kind}:${id}`; }.',
      );
    }
    throw new InvalidOptionsError(
      `${first.method.where} and ${where} make the same keys, from ${quote(template)}. One would return the other's result ` +
        'and never run. Begin each template with a word of its own or, if they do the same work, have both call one method.',
    );
  };

  return {
    check(providers) {
      for (const { instance, methods } of providers) {
        for (const method of methods) {
          if (method.decorator === '@Once') checkOnce(method, instance.constructor);
          if (method.decorator === '@Idempotent') checkIdempotent(method);
        }
      }
    },
  };
}

function checkIdempotent(method: DecoratedMethod): void {
  if (!isRoute(method) || isEventStream(method)) {
    throw new InvalidOptionsError(
      `${method.where} needs an HTTP route whose answer ends, such as a @Post(). For any other method, use @Once.`,
    );
  }
  if (!interceptorsOf(method).some((each) => idempotentInterceptors.has(each))) {
    throw new InvalidOptionsError(
      `${method.where} would do nothing: a decorator above it has replaced the method and dropped its metadata. ` +
        'Put @Idempotent above that decorator.',
    );
  }
}
