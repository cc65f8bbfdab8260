import type { DecoratedMethod } from '../decorators/decorated-methods.js';

// Nest exports the keys of a route's metadata only from internal paths, which differ between its versions.
const PATH = 'path';
const SSE = '__sse__';
const INTERCEPTORS = '__interceptors__';
const ARGUMENTS = '__routeArguments__';
const PASSTHROUGH = '__responsePassthrough__';
/** An argument's key is its kind and its position. */
const RESPONSE_OR_NEXT = /^[12]:/;

const functionOf = ({ target, name }: DecoratedMethod): object => Reflect.get(target, name);
export const interceptorsOf = (method: DecoratedMethod): object[] =>
  Reflect.getMetadata(INTERCEPTORS, functionOf(method)) ?? [];

export function isRoute(method: DecoratedMethod): boolean {
  return Reflect.hasMetadata(PATH, functionOf(method));
}

export function isEventStream(method: DecoratedMethod): boolean {
  return Reflect.hasMetadata(SSE, functionOf(method));
}

/** Whether a route has `@Res()` or `@Next()`. Ask this only of a route: GraphQL's `@Context()` has the same key. */
export function takesResponse({ target, name }: DecoratedMethod): boolean {
  const parameters: object = Reflect.getMetadata(ARGUMENTS, target.constructor, name) ?? {};
  return Object.keys(parameters).some((key) => RESPONSE_OR_NEXT.test(key));
}

/** Whether Nest leaves it to the route's method to send the answer. */
export function answersByHand(method: DecoratedMethod): boolean {
  return takesResponse(method) && !Reflect.getMetadata(PASSTHROUGH, method.target.constructor, method.name);
}

/** Makes `interceptor` the innermost of a route, whatever the order of its decorators. */
export function runLast(interceptor: object, method: DecoratedMethod): void {
  const all = interceptorsOf(method);
  if (all.includes(interceptor))
    Reflect.defineMetadata(
      INTERCEPTORS,
      [...all.filter((each) => each !== interceptor), interceptor],
      functionOf(method),
    );
}
