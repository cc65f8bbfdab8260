import type { DynamicModule, Type } from '@nestjs/common';
import { DiscoveryService, type ModuleRef, type ModulesContainer, type NestContainer } from '@nestjs/core';

export type NestModule = ModulesContainer extends Map<string, infer Module> ? Module : never;

/** What Nest keeps for one provider, controller, guard or middleware. */
export type Wrapper = ReturnType<DiscoveryService['getProviders']>[number];

/**
 * One application's modules. Nest's `instrument` option may put a Proxy around `ModulesContainer`, and no method of a
 * Map works through one. `ModuleRef` is never wrapped, and has the container as a protected field.
 */
export function containerOf(moduleRef: ModuleRef): NestContainer {
  return (moduleRef as unknown as { container: NestContainer }).container;
}

/** Unlike the one that Nest injects, it works under `instrument`. */
export function discoveryOf(moduleRef: ModuleRef): DiscoveryService {
  return new DiscoveryService(containerOf(moduleRef).getModules());
}

/** Everything that Nest makes for the application's modules. */
export function allWrappers(container: NestContainer): Wrapper[] {
  return [...container.getModules().values()].flatMap(({ providers, controllers, injectables, middlewares }) =>
    [providers, controllers, injectables, middlewares].flatMap((wrappers) => [...wrappers.values()] as Wrapper[]),
  );
}

/** The names of the modules that list `imported` in their `imports`. Nest's own graph has everyone import a global module. */
export async function importersOf(imported: Type, container: NestContainer): Promise<string[]> {
  const names = new Set<string>();
  for (const { metatype, token } of container.getModules().values()) {
    const imports: unknown[] = [
      ...(Reflect.getMetadata('imports', metatype) ?? []),
      ...(container.getDynamicMetadataByToken(token, 'imports') ?? []),
    ];
    for (const entry of await Promise.all(imports))
      if ((entry as Partial<DynamicModule>).module === imported) names.add(metatype.name);
  }
  return [...names];
}
