import { inspect } from 'node:util';
import { Logger } from '@nestjs/common';
import { NotBoundError, ShuttingDownError } from '../../core/errors.js';
import { Candidate } from '../../core/leader.js';
import { checkKeys } from '../../core/lock/keys.js';
import { checkLockOptions } from '../../core/lock/lock.options.js';
import type { Locker } from '../../core/lock/locker.js';
import { lockerOf } from '../binding/binding.js';
import { requireSingleton, type ClaimedKeys, type ProvidedMethod } from '../decorators/decorated-methods.js';
import { keyMaker } from '../decorators/key-template.js';

/** Has each of an application's `@WhileLeader` methods queue for its lock. */
export class Leaders {
  readonly #leaders: ProvidedMethod[] = [];
  /** Only between the start and the stop. */
  #candidates: Candidate[] | undefined;

  constructor(
    private readonly locker: Locker,
    private readonly keys: ClaimedKeys,
  ) {}

  add(methods: ProvidedMethod[]): void {
    methods.forEach(checkLeader);
    // A value that two applications share leads only in the one that it is bound to.
    const ours = methods.filter(({ instance }) => lockerOf(instance) === this.locker);
    if (this.#candidates) this.#stand(ours); // A lazy module has loaded.
    this.#leaders.push(...ours);
  }

  start(): void {
    this.#stand(this.#leaders);
  }

  stop(): void {
    const reason = new ShuttingDownError('The application is closing, so this instance gives up the lead.');
    for (const candidate of this.#candidates ?? []) candidate.withdraw(reason);
    this.#candidates = undefined;
  }

  /** A method that could never run fails the start-up, before any other has begun. */
  #stand(leaders: ProvidedMethod[]): void {
    const candidates = leaders.map((leader) => candidateFor(this.locker, this.keys, leader));
    (this.#candidates ??= []).push(...candidates);
    for (const candidate of candidates) candidate.stand();
  }
}

function checkLeader(leader: ProvidedMethod): void {
  requireSingleton(leader);
  if (lockerOf(leader.instance)) return;
  throw new NotBoundError(
    `The @WhileLeader methods of ${leader.instance.constructor.name} can't run, since its LockInterceptor is a mock. ` +
      "In a test, import DistributedTestingModule from 'nestjs-distributed/testing' and leave that provider as it is.",
  );
}

function candidateFor(locker: Locker, claimed: ClaimedKeys, leader: ProvidedMethod): Candidate {
  const { instance, method } = leader;
  const { key, options, name, where } = method;
  const keys = checkKeys(keyMaker(key)(instance, []));
  const settings = locker.settings(checkLockOptions(where, options));
  claimed.claim(leader, settings, keys);
  const title = `${instance.constructor.name}.${String(name)}`;
  return new Candidate(
    locker,
    keys,
    settings,
    (lock) => Reflect.get(instance, name).call(instance, lock),
    (error) => new Logger('Distributed').error(`@WhileLeader on ${title} failed: ${inspect(error)}`),
  );
}
