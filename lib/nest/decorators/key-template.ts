import { InvalidLockKeyError } from '../../core/errors.js';
import { show } from '../../core/option-checks.js';
import { checkKeys, quote, refuseRounded } from '../../core/lock/keys.js';
import type { KeyParts } from '../../core/once/stored-result.js';

/** Makes a call's key, or keys, from its instance and arguments. The result is still to be checked. */
export type KeyMaker = (instance: unknown, args: unknown[]) => unknown;

/** Turns a decorator's key into a function. A bad template throws here, when the class loads. */
export function keyMaker(key: unknown): KeyMaker {
  if (typeof key === 'function') return (instance, args) => key.apply(instance, args);
  const fills = checkKeys(key).map(compile);
  return fills.length === 1 ? (_, args) => fills[0]!(args) : (_, args) => fills.map((fill) => fill(args));
}

/** Like `keyMaker` for one template, but it also tells where the arguments stand in the key. */
export function keyAndPartsMaker(template: string): (args: unknown[]) => { key: string; parts: KeyParts } {
  const { texts, paths } = parse(template);
  return (args) => {
    let key = texts[0]!;
    let shortest = true;
    const offsets = paths.map((path, index) => {
      const value = read(args, path, template);
      const after = texts[index + 1]!;
      if (index < paths.length - 1 && (value + after).indexOf(after, 1) < value.length) shortest = false;
      const start = key.length;
      key += value + after;
      return `${start}-${start + value.length}`;
    });
    return { key, parts: { offsets: offsets.join(), shortest } };
  };
}

/** Two templates of the same shape make the same keys, whichever arguments their placeholders name. */
export function shapeOf(template: string): string {
  return parse(template).texts.join('{}');
}

function compile(template: string): (args: unknown[]) => string {
  const { texts, paths } = parse(template);
  return (args) => paths.reduce((key, path, index) => key + read(args, path, template) + texts[index + 1], texts[0]!);
}

/** Texts and placeholders alternate, beginning and ending with a text, which may be empty. */
function parse(template: string): { texts: string[]; paths: string[][] } {
  const pieces = template.split(/\{([^{}]*)\}/);
  return {
    texts: pieces.filter((_, index) => index % 2 === 0),
    paths: pieces.filter((_, index) => index % 2 === 1).map((placeholder) => pathOf(placeholder, template)),
  };
}

function pathOf(placeholder: string, template: string): string[] {
  if (!/^\s*(0|[1-9]\d*)(\.[^.\s[\]]+)*\s*$/.test(placeholder)) {
    throw new InvalidLockKeyError(
      `The lock key ${quote(template)} has the placeholder ${quote(`{${placeholder}}`)}, but arguments are named by position: ` +
        'write {0} for the first, or {0.id} for its id. For any other key, pass a function.',
    );
  }
  return placeholder.trim().split('.');
}

function read(args: unknown[], path: string[], template: string): string {
  let value: unknown = args;
  for (const name of path) value = (value as Record<string, unknown> | undefined)?.[name];
  if (typeof value === 'string' && value.trim() !== '') return value;
  const exact = typeof value === 'number' && Math.abs(value) <= Number.MAX_SAFE_INTEGER;
  if (exact || typeof value === 'bigint' || typeof value === 'boolean') return String(value);
  const placeholder = `{${path.join('.')}} in the lock key ${quote(template)}`;
  if (typeof value === 'string') {
    throw new InvalidLockKeyError(
      `${placeholder} is empty, so all callers who leave it out would share one key. The method did not run. Validate ` +
        'the argument first, or pass a function as the key if it may be empty.',
    );
  }
  refuseRounded(placeholder, value);
  throw new InvalidLockKeyError(
    `${placeholder} is ${show(value)}. ` +
      (Number(path[0]) >= args.length ? `The call has ${args.length} argument(s), and {0} is the first. ` : '') +
      'Point it at a string or a number, or pass a function as the key.',
  );
}
