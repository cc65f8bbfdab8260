import { inspect } from 'node:util';
import { Logger } from '@nestjs/common';
import type { DiscoveryService } from '@nestjs/core';
import { InvalidOptionsError, NotBoundError, ShuttingDownError } from '../../core/errors.js';
import { interceptorOf } from './binding.js';
import { Candidate } from '../../core/leader.js';
import { checkKeys } from '../../core/lock/keys.js';
import { LockInterceptor } from './lock.interceptor.js';
import type { Lock } from '../../core/lock/lock.js';
import type { Locker } from '../../core/lock/locker.js';
import { leaderMethodsOf } from '../decorators/while-leader.decorator.js';
import type { NestModule } from '../lifecycle.js';

type Leader = Record<string | symbol, (lock: Lock) => unknown>;

/** Finds an application's `@WhileLeader` methods, and has each stand for its lock. */
export class Leaders {
  readonly #logger = new Logger('Distributed');
  readonly #candidates = new Map<Leader, Candidate[]>();
  #state: 'booting' | 'running' | 'stopped' = 'booting';

  constructor(
    private readonly discovery: DiscoveryService,
    private readonly locker: Locker,
    private readonly interceptor: LockInterceptor,
  ) {}

  /** A method that could never run fails the start-up, before any other has begun. */
  start(): void {
    if (this.#state === 'booting') this.#state = 'running';
    this.add();
  }

  /** For lazy modules, whose hooks Nest never calls. Before the start there is nothing to do, since that finds them. */
  add(modules?: NestModule[]): void {
    if (this.#state !== 'running') return;
    const newcomers = [...this.#discover(modules)]
      .filter((instance) => !this.#candidates.has(instance))
      .map((instance) => [instance, this.#candidatesOf(instance)] as const);
    for (const [instance, candidates] of newcomers) {
      this.#candidates.set(instance, candidates);
      for (const candidate of candidates) candidate.stand();
    }
  }

  stop(): void {
    const reason = new ShuttingDownError('The application is closing, so this instance gives up the lead.');
    this.#state = 'stopped';
    for (const candidate of [...this.#candidates.values()].flat()) candidate.withdraw(reason);
    this.#candidates.clear();
  }

  /** A set, since several tokens may name one object. */
  #discover(modules: NestModule[] | undefined): Set<Leader> {
    const found = new Set<Leader>();
    for (const wrapper of [
      ...this.discovery.getProviders({}, modules),
      ...this.discovery.getControllers({}, modules),
    ]) {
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
      if (interceptor === LockInterceptor.real(this.interceptor)) found.add(instance as Leader);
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
