import { InvalidOptionsError } from '../errors.js';
import { invalid } from '../option-checks.js';

/** A class whose instances a result may hold. Its constructor may be private, since nothing calls it. */
export type ResultClass = Function;

/** The listed classes by name, which is how stored text refers to them. */
export type ResultClasses = ReadonlyMap<string, ResultClass>;

/** These are stored without being listed, so listing one does nothing. */
const BUILT_IN = /^(Object|Date|RegExp|Map|Set|Buffer|ArrayBuffer|DataView|\w*Array)$/;
/** What TypeScript, Babel, SWC and esbuild turn a #private member into for an older target. */
const COMPILED_PRIVATE = /_class_?private_?(field|method)|__private(Add|Get)/i;

/** How a class keeps state that is in no property of its instances. */
type HiddenState = '#private members' | 'the state of a built-in class' | 'a WeakMap' | undefined;

const hiddenStates = new WeakMap<ResultClass, HiddenState>();

/** Reads the option `classes`. A class that could not be restored is refused here, before any work has run. */
export function checkClasses(name: string, value: unknown = []): ResultClasses {
  if (!Array.isArray(value)) throw invalid(name, value, 'an array of classes, such as [Payment]');
  const classes = new Map<string, ResultClass>();
  for (const each of value as unknown[]) {
    if (typeof each !== 'function' || !each.prototype || !each.name)
      throw invalid(`Each of ${name}`, each, 'a class with a name (a circular import leaves one undefined)');
    if (BUILT_IN.test(each.name) && hiddenStateOf(each)) continue;
    if ((classes.get(each.name) ?? each) !== each)
      throw new InvalidOptionsError(
        `${name} has two classes named ${each.name}. A result names its classes: rename one.`,
      );
    const hidden = obstacleToListing(each);
    if (hidden) {
      throw new InvalidOptionsError(
        `${name} lists ${each.name}, whose instances can't be restored, because it uses ${hidden}. ` +
          'Keep its state in ordinary properties, or return its value as plain data.',
      );
    }
    classes.set(each.name, each);
  }
  return classes;
}

/** The state for which the option `classes` refuses a class, if it does. */
export function obstacleToListing(candidate: ResultClass): HiddenState {
  const hidden = hiddenStateOf(candidate);
  return hidden === 'a WeakMap' && 'toJSON' in candidate.prototype ? undefined : hidden;
}

/** Whether the properties of `instance` are all its state. A class may use a WeakMap as a mere cache, as ObjectId does. */
export function isRestorable(instance: object, listed: ResultClass): boolean {
  if (!hiddenStateOf(listed)) return true;
  const copy: unknown = Object.create(listed.prototype, Object.getOwnPropertyDescriptors(instance));
  try {
    return JSON.stringify(copy) === JSON.stringify(instance);
  } catch {
    return false;
  }
}

/** JavaScript can't list private members, so this reads the source of the class and of those that it extends. */
function hiddenStateOf(listed: ResultClass): HiddenState {
  if (hiddenStates.has(listed)) return hiddenStates.get(listed);
  const sources = [sourceOf(listed)];
  for (let base = listed.prototype; (base = Object.getPrototypeOf(base)) && Object.getPrototypeOf(base);)
    sources.push(sourceOf(base.constructor));
  let state: HiddenState;
  if (sources.some((source) => /\[native code\]\s*\}$/.test(source))) state = 'the state of a built-in class';
  else if (sources.some(hasPrivateMembers)) state = '#private members';
  else if (sources.some((source) => /\.set\(this\s*,/.test(source))) state = 'a WeakMap';
  hiddenStates.set(listed, state);
  return state;
}

const sourceOf = (value: ResultClass): string => Function.prototype.toString.call(value);

function hasPrivateMembers(source: string): boolean {
  const names = (pattern: RegExp): string[] => Array.from(source.matchAll(pattern), (match) => match[1]!);
  const statics = names(/\bstatic\s+(?:(?:async|get|set)\s+)?\*?\s*#([\p{ID_Continue}$]+)/gu);
  return COMPILED_PRIVATE.test(source) || names(/\.#([\p{ID_Continue}$]+)/gu).some((name) => !statics.includes(name));
}
