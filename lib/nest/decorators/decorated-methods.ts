import { InvalidOptionsError } from '../../core/errors.js';
import { requireBinding } from '../binding/binding.js';
import type { DecoratedMethod } from '../integrations/integration.js';

export type { DecoratedMethod };

const METHODS = Symbol('Decorated methods');

/** Notes the use of a decorator by the method's name, since another decorator may replace the function. @internal */
export function recordMethod(
  use: Pick<DecoratedMethod, 'decorator' | 'template' | 'options'>,
  target: object,
  name: string | symbol,
  descriptor: PropertyDescriptor | undefined,
): DecoratedMethod {
  if (typeof target === 'function' || typeof descriptor?.value !== 'function')
    throw new InvalidOptionsError(`${use.decorator} goes on instance methods, and ${String(name)} is not one.`);
  const method = { ...use, name, target, where: `${use.decorator} on ${target.constructor.name}.${String(name)}` };
  const others = decoratedMethodsOf(target).filter(
    (other) => other.target === target || other.name !== name || other.decorator !== use.decorator,
  );
  Reflect.defineMetadata(METHODS, [...others, method], target);
  requireBinding(target);
  return method;
}

/**
 * The decorated methods of an object or a prototype, a method's innermost decorator first. Inherited ones are included,
 * unless a subclass has put the same decorator on that name. @internal
 */
export function decoratedMethodsOf(instance: object): readonly DecoratedMethod[] {
  return Reflect.getMetadata(METHODS, instance) ?? [];
}
