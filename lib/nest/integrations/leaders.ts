import { inspect } from 'node:util';
import { Logger } from '@nestjs/common';
import { InvalidOptionsError, NotBoundError, ShuttingDownError } from '../../core/errors.js';
import { Candidate } from '../../core/leader.js';
import { checkKeys } from '../../core/lock/keys.js';
import type { Locker } from '../../core/lock/locker.js';
import { interceptorOf } from '../binding/binding.js';
import type { DecoratedMethod } from '../decorators/decorated-methods.js';
import { keyMaker } from '../decorators/key-template.js';
import { leaderOptions } from '../decorators/while-leader.decorator.js';
import type { DecoratedProvider, Integration, Method } from './integration.js';

type Leader = readonly [instance: object, method: DecoratedMethod];

/** Has each of an application's `@WhileLeader` methods queue for its lock. */
export class Leaders implements Integration {
  readonly #leaders: Leader[] = [];
  /** Only between the start and the stop. */
  #candidates: Candidate[] | undefined;

  constructor(private readonly locker: Locker) {}

  check(providers: readonly DecoratedProvider[]): void {
    const found = providers
      .flatMap((provider) => this.#leadersOf(provider))
      .filter(([instance, method]) => !this.#leaders.some((known) => known[0] === instance && known[1] === method));
    this.#leaders.push(...found);
    if (this.#candidates) this.#stand(found); // A lazy module has loaded.
  }

  start(): void {
    this.#stand(this.#leaders);
  }

  stop(): void {
    const reason = new ShuttingDownError('The application is closing, so this instance gives up the lead.');
    for (const candidate of this.#candidates ?? []) candidate.withdraw(reason);
    this.#candidates = undefined;
  }

  #leadersOf({ instance, singleton, methods }: DecoratedProvider): Leader[] {
    const leaders = methods.filter(({ decorator }) => decorator === '@WhileLeader');
    if (leaders.length === 0) return [];
    const { name } = instance.constructor;
    if (!singleton) {
      throw new InvalidOptionsError(
        `@WhileLeader needs one ${name} for the application's whole life, but it is transient or request-scoped, or ` +
          'injects something that is request-scoped. Move the method to a provider of the default scope.',
      );
    }
    const interceptor = interceptorOf(instance);
    if (!interceptor) {
      throw new NotBoundError(
        `The @WhileLeader methods of ${name} can't run, since its LockInterceptor is a mock. ` +
          "In a test, import DistributedTestingModule from 'nestjs-distributed/testing' and leave that provider as it is.",
      );
    }
    // A value that two applications share leads only in the one that it is bound to.
    return interceptor.serves(this.locker) ? leaders.map((method) => [instance, method]) : [];
  }

  /** A method that could never run fails the start-up, before any other has begun. */
  #stand(leaders: Leader[]): void {
    const candidates = leaders.map(
      ([instance, method]) =>
        new Candidate(
          this.locker,
          checkKeys(keyMaker(method.template)(instance, [])),
          this.locker.settings(leaderOptions(method)),
          (lock) => (instance as Record<string | symbol, Method>)[method.name]!(lock),
          (error) =>
            new Logger('Distributed').error(
              `@WhileLeader on ${instance.constructor.name}.${String(method.name)} failed: ${inspect(error)}`,
            ),
        ),
    );
    (this.#candidates ??= []).push(...candidates);
    for (const candidate of candidates) candidate.stand();
  }
}
