import { InvalidOptionsError } from '../../core/errors.js';
import { quote } from '../../core/lock/keys.js';
import type { LockSettings } from '../../core/lock/lock.options.js';
import { requireBinding } from '../binding/binding.js';
import type { Method } from '../instances.js';

/** One use of one of this package's decorators. */
export interface DecoratedMethod {
  /** Such as `'@WithLock'`. */
  readonly decorator: string;
  /** As the user gave it: a template, a list of them, or a function. */
  readonly key?: unknown;
  /** As the user gave them. */
  readonly options: unknown;
  /** The prototype that declares the method. */
  readonly target: object;
  readonly name: string | symbol;
  /** The function below the decorator. */
  readonly original: Method;
  /** `Orders.place`. */
  readonly title: string;
  /** For messages: `@WithLock on Orders.place`. */
  readonly where: string;
  /** A name for telemetry, with no argument in it: the key's templates, or the title if there are none. */
  readonly label: string;
}

/** A decorated method of one provider or controller. */
export interface ProvidedMethod {
  readonly method: DecoratedMethod;
  /** The object, or only its prototype if it is not a singleton. */
  readonly instance: object;
  /** `false` if it is transient, request-scoped, or injects something that is request-scoped. */
  readonly singleton: boolean;
}

export type Decorator = (target: object, name: string | symbol, descriptor?: PropertyDescriptor) => void;

const METHODS = Symbol('Decorated methods');

/**
 * Makes a decorator that notes its use by the method's name, since another decorator may replace the function. `apply` runs
 * when the class loads, so that a bad key or option throws early.
 */
export function methodDecorator(
  use: Pick<DecoratedMethod, 'decorator' | 'key' | 'options'>,
  apply: (method: DecoratedMethod, descriptor: PropertyDescriptor) => void,
): Decorator {
  const { decorator, key } = use;
  return (target, name, descriptor) => {
    if (typeof target === 'function' || typeof descriptor?.value !== 'function')
      throw new InvalidOptionsError(`${decorator} goes on instance methods, and ${String(name)} is not one.`);
    const title = `${target.constructor.name}.${String(name)}`;
    const label = typeof key === 'string' || Array.isArray(key) ? [key].flat().map(String).join(', ') : title;
    const method = {
      ...use,
      target,
      name,
      original: descriptor.value,
      title,
      label,
      where: `${decorator} on ${title}`,
    };
    const others = decoratedMethodsOf(target).filter(
      (other) => other.target === target || other.name !== name || other.decorator !== decorator,
    );
    Reflect.defineMetadata(METHODS, [...others, method], target);
    requireBinding(target);
    apply(method, descriptor);
  };
}

/**
 * The decorated methods of an object or a prototype, a method's innermost decorator first. Inherited ones are included,
 * unless a subclass has put the same decorator on that name.
 */
export function decoratedMethodsOf(instance: object): readonly DecoratedMethod[] {
  return Reflect.getMetadata(METHODS, instance) ?? [];
}

/** For a method that the module calls by itself. */
export function requireSingleton({ method, instance, singleton }: ProvidedMethod): void {
  if (singleton) return;
  throw new InvalidOptionsError(
    `${method.where} would never run. It needs one ${instance.constructor.name} for the application's whole life, but ` +
      'that is transient or request-scoped, or injects something that is request-scoped. Move the method to a provider ' +
      'of the default scope.',
  );
}

type Claimant = Pick<ProvidedMethod, 'method' | 'instance'>;

/** The keys of an application's jobs and leaders. A leader keeps its key, and a job's key has one record, so none can be shared. */
export class ClaimedKeys {
  readonly #claimants = new Map<string, Claimant>();

  /** A class that is provided twice may claim its keys twice. */
  claim(claimant: Claimant, { strategy }: LockSettings, keys: readonly string[]): void {
    const { method, instance } = claimant;
    for (const key of keys) {
      const id = JSON.stringify([strategy.name, key]);
      const first = this.#claimants.get(id) ?? claimant;
      this.#claimants.set(id, first);
      if (first.method === method && first.instance.constructor === instance.constructor) continue;
      throw new InvalidOptionsError(
        `${method.where} has the same key as ${first.method.where}, ${quote(key)}, so one would keep the other from ` +
          'running. Give each a key of its own, or have one method call both. An inherited method needs a key function.',
      );
    }
  }
}
