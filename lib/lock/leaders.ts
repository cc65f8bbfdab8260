import { inspect } from 'node:util';
import { Inject, Injectable, Logger } from '@nestjs/common';
import { DiscoveryService } from '@nestjs/core';
import { InvalidOptionsError, NotBoundError, ShuttingDownError } from '../errors.js';
import { interceptorOf } from './binding.js';
import { Candidate } from './candidate.js';
import { checkKeys } from './keys.js';
import { LockInterceptor } from './lock.interceptor.js';
import type { Lock } from './lock.js';
import { Locker } from './locker.js';
import { leaderMethodsOf } from './while-leader.decorator.js';

type Leader = Record<string | symbol, (lock: Lock) => unknown>;

/** Finds an application's `@WhileLeader` methods, and has each stand for its lock. */
@Injectable()
export class Leaders {
  readonly #logger = new Logger('Distributed');
  #candidates: Candidate[] = [];

  constructor(
    @Inject(DiscoveryService) private readonly discovery: DiscoveryService,
    @Inject(Locker) private readonly locker: Locker,
    @Inject(LockInterceptor) private readonly interceptor: LockInterceptor,
  ) {}

  /** A method that could never run fails the start-up, before any other has begun. */
  start(): void {
    this.#candidates = [...this.#discover()].flatMap((instance) => this.#candidatesOf(instance));
    for (const candidate of this.#candidates) candidate.stand();
  }

  stop(): void {
    const reason = new ShuttingDownError('The application is closing, so this instance gives up the lead.');
    for (const candidate of this.#candidates) candidate.withdraw(reason);
  }

  /** A set, since several tokens may name one object. */
  #discover(): Set<Leader> {
    const found = new Set<Leader>();
    for (const wrapper of [...this.discovery.getProviders(), ...this.discovery.getControllers()]) {
      const instance: unknown = wrapper.instance ?? wrapper.metatype?.prototype;
      if (typeof instance !== 'object' || instance === null || !leaderMethodsOf(instance)) continue;
      const { name } = instance.constructor;
      if (wrapper.isTransient || !wrapper.isDependencyTreeStatic()) {
        throw new InvalidOptionsError(
          `@WhileLeader needs one ${name} for the application's whole life, but it is ` +
            `${wrapper.isTransient ? 'transient' : 'request-scoped, or injects something that is'}. ` +
            'Move the method to a provider of the default scope.',
        );
      }
      const interceptor = interceptorOf(instance);
      if (!interceptor) {
        throw new NotBoundError(
          `The @WhileLeader methods of ${name} can't run, since its LockInterceptor is a mock. ` +
            "In a test, import DistributedTestingModule from 'nestjs-distributed/testing' and leave that provider as it is.",
        );
      }
      if (interceptor === this.interceptor) found.add(instance as Leader);
    }
    return found;
  }

  #candidatesOf(instance: Leader): Candidate[] {
    return [...leaderMethodsOf(instance)!].map(
      ([name, { key, options }]) =>
        new Candidate(
          this.locker,
          checkKeys(key(instance, [])),
          this.locker.settings(options),
          (lock) => instance[name]!(lock),
          (error) =>
            this.#logger.error(
              `@WhileLeader on ${instance.constructor.name}.${String(name)} failed: ${inspect(error)}`,
            ),
        ),
    );
  }
}
