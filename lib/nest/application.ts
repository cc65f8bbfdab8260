import type { ApplicationConfig, DiscoveryService } from '@nestjs/core';
import type { Runtime } from '../core/runtime.js';
import { bindFactories, bindInstances } from './binding/binding.js';
import type { LockInterceptor } from './binding/lock.interceptor.js';
import type { NestModule } from './container.js';
import { ClaimedKeys, decoratedMethodsOf, type ProvidedMethod } from './decorators/decorated-methods.js';
import { coverDecoratorsAbove } from './decorators/decorators-above.js';
import { checkIdempotent } from './decorators/idempotent.decorator.js';
import { checkOnce } from './decorators/once.decorator.js';
import { probe } from './instances.js';
import { adoptEvents } from './integrations/events.js';
import { Leaders } from './integrations/leaders.js';
import { refusePlainLock, ScheduledJobs } from './integrations/schedule.js';
import { adoptKnex } from './integrations/transactions/knex.js';
import { adoptMikroOrm } from './integrations/transactions/mikro-orm.js';
import { adoptTransactionHost } from './integrations/transactions/nestjs-cls.js';
import { adoptPrisma } from './integrations/transactions/prisma.js';
import { adoptSequelize } from './integrations/transactions/sequelize.js';
import { adoptTypeOrm } from './integrations/transactions/typeorm.js';
import { coverGuardObjects } from './transports/early-errors.js';
import { flushRefusals } from './transports/remote-errors.js';
import { coverReplies } from './transports/replies.js';
import { coverFieldResolvers } from './transports/request-pipeline.js';

// Each asks for a string or a flag as well as for methods, since a mock has whatever method it is asked for.
const DATABASES = [adoptTypeOrm, adoptTransactionHost, adoptPrisma, adoptMikroOrm, adoptSequelize, adoptKnex];

/** What the module does at each moment of one application's life. `Lifecycle` says when those are. */
export class Application {
  readonly #jobs: ScheduledJobs;
  readonly #leaders: Leaders;
  readonly #onceMethods = new Map<string, ProvidedMethod>();
  readonly #checked = new WeakSet<object>();
  #initialized = false;
  #startedAt: number | undefined;

  constructor(
    private readonly runtime: Runtime,
    private readonly interceptor: LockInterceptor,
    private readonly discovery: DiscoveryService,
    private readonly config: ApplicationConfig,
  ) {
    const keys = new ClaimedKeys();
    this.#jobs = new ScheduledJobs(runtime.locker, keys);
    this.#leaders = new Leaders(runtime.locker, keys);
  }

  /** Before the providers of these modules are made. The default is all modules. */
  loading(modules?: NestModule[]): void {
    bindFactories(this.discovery.getProviders({}, modules), this.interceptor);
  }

  /** After the providers of lazy modules have been made. Until `init` there is nothing to do, since that finds them. */
  loaded(modules: NestModule[]): void {
    if (this.#initialized) this.#visit(modules);
  }

  /** Before every `onModuleInit`. It comes again if the application's `init()` is called after a failure. */
  async init(): Promise<void> {
    await this.runtime.reopen();
    bindInstances(this.discovery.getProviders(), this.interceptor);
    coverFieldResolvers(this.discovery);
    coverGuardObjects(this.discovery, this.config);
    this.#initialized = true;
    this.#visit();
  }

  /** After every `onApplicationBootstrap`. */
  async start(): Promise<void> {
    await this.runtime.reopen(); // If the application has called a hook itself and caught its error, the boot has gone on.
    this.#startedAt = performance.now();
    this.#jobs.prepare();
    this.#leaders.start();
    this.#jobs.start();
  }

  /** The boot has failed, so no shutdown may ever come. */
  fail(): void {
    this.#leaders.stop();
    this.#jobs.stop();
    void this.runtime.close(0);
  }

  /** Before every `onModuleDestroy`. */
  stop(): Promise<void> {
    this.#leaders.stop();
    this.#jobs.stop();
    return this.drain();
  }

  /** Before every `onApplicationShutdown`, in which TypeORM and others disconnect. Work may have begun since `stop`. */
  drain(): Promise<void> {
    return this.runtime.letHoldersFinish((this.#startedAt ??= performance.now()));
  }

  /** After every `onApplicationShutdown`, so that requests and jobs that are draining still get locks and ids. */
  close(): Promise<void> {
    return this.runtime.close().finally(flushRefusals);
  }

  /** Looks once at each provider and controller. An error fails the start-up, or the load of the lazy module. */
  #visit(modules?: NestModule[]): void {
    const wrappers = [...this.discovery.getProviders({}, modules), ...this.discovery.getControllers({}, modules)];
    const found = new Map<object, ProvidedMethod[]>();
    for (const wrapper of wrappers) {
      const singleton = !wrapper.isTransient && wrapper.isDependencyTreeStatic();
      const instance: unknown = singleton ? wrapper.instance : wrapper.metatype?.prototype;
      if (!isObject(instance) || this.#checked.has(instance)) continue;
      if (singleton) this.#adopt(instance);
      const methods = probe(() => decoratedMethodsOf(instance)) ?? [];
      const provided = methods.map((method) => ({ method, instance, singleton }));
      found.set(instance, provided);
    }
    this.#addMethods([...found.values()].flat());
    // Not before now, so that a second `init()` meets the same refusal.
    for (const instance of found.keys()) this.#checked.add(instance);
  }

  /** If the object belongs to a library that we work with, this wraps its methods. A second time does nothing. */
  #adopt(instance: object): void {
    adoptEvents(instance);
    coverReplies(instance);
    this.#jobs.adopt(instance);
    if (this.runtime.settings.transactions) for (const adopt of DATABASES) adopt(instance);
  }

  #addMethods(methods: ProvidedMethod[]): void {
    const having = (...names: string[]) => methods.filter(({ method }) => names.includes(method.decorator));
    for (const each of having('@WithLock')) refusePlainLock(each);
    for (const each of having('@Once')) checkOnce(each, this.#onceMethods);
    for (const each of having('@Idempotent')) checkIdempotent(each.method);
    for (const each of having('@OncePerTick')) this.#jobs.add(each);
    for (const each of having('@WithLock', '@Once')) coverDecoratorsAbove(each.method);
    // These come last, since the leaders of a lazy module begin at once.
    this.#leaders.add(having('@WhileLeader'));
  }
}

/** Functions count, since a Knex instance is one. */
function isObject(value: unknown): value is object {
  return Object(value) === value;
}
