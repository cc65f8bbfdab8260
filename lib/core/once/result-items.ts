import { inspect, types } from 'node:util';
import type { Observable } from '../lock/lazy-results/observable.js';
import { isRestorable, obstacleToListing, type ResultClass, type ResultClasses } from './result-classes.js';

/** One value in the flat list that docs/formats/once.md describes. It refers to its members by their index in the list. */
type Item = [type: number | string, content?: unknown];
/** The indexes of a property's name and value. */
type Property = [name: number, value: number, hidden?: true];

const UNDEFINED = -1;
const PRIMITIVE = 0;
const ARRAY = 1;
const OBJECT = 2;
const DATE = 3;
const REGEXP = 4;
const MAP = 5;
const SET = 6;
const BIGINT = 8;
/** In place of a property's value: the instance's own class. decimal.js and big.js keep it as `constructor`. */
const OWN_CLASS = -1;

/** The most that a result may take as JSON. */
export const MAX_RESULT_BYTES = 256 * 1024;
/** A bigint of more bits has more digits than a result has bytes. */
const MAX_BITS = Math.ceil(MAX_RESULT_BYTES * Math.log2(10));

const VIEWS = new Map<unknown, new (buffer: ArrayBuffer) => ArrayBufferView>(
  [
    [DataView, Uint8Array, Uint8ClampedArray, Uint16Array, Uint32Array, BigUint64Array],
    [Int8Array, Int16Array, Int32Array, BigInt64Array, Float32Array, Float64Array],
  ].flatMap((views) => views.map((view) => [view.name, view] as const)),
);

/** What a handler's Observable has emitted, which is stored in its place. */
export class Emitted {
  /** Once this is below zero, the values can't be stored, and further ones are dropped so that they take no memory. */
  room = MAX_RESULT_BYTES;

  constructor(readonly values: unknown[] = []) {}

  /** Subscribes to `source`, and resolves when that completes. */
  static from(source: Observable, classes: ResultClasses): Promise<Emitted> {
    return new Promise((resolve, error) => {
      const emitted = new Emitted();
      source.subscribe({ next: (value) => emitted.#add(value, classes), error, complete: () => resolve(emitted) });
    });
  }

  #add(value: unknown, classes: ResultClasses): void {
    if (this.room < 0) return;
    this.values.push(value);
    const writer = new ItemWriter(classes);
    try {
      writer.write(value);
      this.room -= MAX_RESULT_BYTES - writer.room + 1;
    } catch {
      this.room = -1; // The reason comes up again when the result is stored.
    }
  }
}

/** Stored text has an instance of a class that its reader did not list. */
export class UnlistedClass extends Error {}

/** Turns a value into JSON from which `fromItems` makes an equal one. Otherwise it throws, and the message says why. */
export function toItems(result: unknown, classes: ResultClasses): Item[] {
  return new ItemWriter(classes).write(result);
}

/** A value in the list, and the first place where it was found. */
interface Found {
  readonly value: unknown;
  readonly name: string | number;
  readonly parent: Found | undefined;
}

/**
 * Counts the bytes that a result would take as JSON, and counts each value before it copies or converts it. So a huge
 * result is refused after little work. It goes by the names of built-in classes, not `instanceof`, as Jest has two of each.
 */
class ItemWriter {
  readonly #found: Found[] = [];
  readonly #indexes = new Map<unknown, number>();
  #current: Found | undefined;
  room = MAX_RESULT_BYTES;

  constructor(private readonly classes: ResultClasses) {}

  write(result: unknown): Item[] {
    this.#add(result, 'result');
    const items: Item[] = [];
    // The list grows during the loop. A loop, unlike recursion, follows a chain of relations of any length.
    for (const found of this.#found) {
      this.#current = found;
      items.push(this.#itemOf(found.value));
    }
    if (result instanceof Emitted && result.room < 0) this.#spend(Infinity);
    return items;
  }

  /** Gives a member its index. An object is counted once, and any other value each time that it occurs. */
  #add(value: unknown, name: string | number): number {
    if (typeof value === 'string') this.#spendText(value);
    else if (typeof value === 'bigint' && BigInt.asIntN(MAX_BITS, value) !== value) this.#spend(Infinity);
    else if (Object(value) !== value) this.#spend(String(value ?? null).length);
    // A Map takes -0 for 0.
    const identity = Object.is(value, -0) ? this : value;
    if (!this.#indexes.has(identity))
      this.#indexes.set(identity, this.#found.push({ value, name, parent: this.#current }) - 1);
    return this.#indexes.get(identity)!;
  }

  #itemOf(value: unknown): Item {
    if (typeof value === 'function' || typeof value === 'symbol') this.#refuse(`a ${typeof value}`);
    if (value === undefined) return [UNDEFINED];
    if (typeof value === 'bigint') return [BIGINT, String(value)];
    if (Object.is(value, -0)) return ['-0'];
    if (typeof value === 'number' && !Number.isFinite(value)) return ['Number', String(value)];
    if (typeof value !== 'object' || value === null) return [PRIMITIVE, value];
    if (value instanceof Emitted) return ['Observable', this.#members(value.values, value.values.length)];

    const listed = this.#listedClassOf(value);
    if (listed) return ['Instance', [listed.name, this.#properties(value, listed)]];
    const name = classOf(value);
    if (name === 'Object') return [OBJECT, this.#properties(value)];
    const item = this.#builtIn(value, name);
    const elements = Array.isArray(value) || types.isTypedArray(value) ? value.length : 0;
    const keys = Object.keys(value);
    if (keys.length !== elements || (elements > 0 && keys.at(-1) !== String(elements - 1)))
      this.#refuse(
        name === 'Array' ? 'an array with holes or named properties' : `a ${name} with properties of its own`,
      );
    this.#refuseSymbols(value);
    return item;
  }

  #builtIn(value: object, name: string): Item {
    if (name === 'Array' && Array.isArray(value)) return [ARRAY, this.#members(value, value.length)];
    if (name === 'Set' && types.isSet(value)) return [SET, this.#members(value, value.size)];
    if (name === 'Map' && types.isMap(value)) {
      this.#spend(4 * value.size + 1);
      return [MAP, Array.from(value, (pair, index) => pair.map((member) => this.#add(member, index)))];
    }
    if (name === 'Date' && types.isDate(value))
      return [DATE, this.#spendText(Number.isNaN(value.getTime()) ? '' : value.toISOString())];
    if (name === 'RegExp' && types.isRegExp(value))
      return [REGEXP, { source: this.#spendText(value.source), flags: value.flags }];
    if (name === 'ArrayBuffer' && types.isArrayBuffer(value)) return [name, this.#base64(new DataView(value))];
    if ((name === 'Buffer' || VIEWS.has(name)) && ArrayBuffer.isView(value)) return [name, this.#base64(value)];
    const itsClass: ResultClass | undefined = Object.getPrototypeOf(value)?.constructor;
    const obstacle = typeof itsClass === 'function' && itsClass.name === name && obstacleToListing(itsClass);
    if (obstacle) this.#refuse(`an instance of ${name}, which can't be stored or listed, because it uses ${obstacle}`);
    return this.#refuse(
      this.classes.has(name)
        ? `an instance of another ${name} than the one in the option classes`
        : `an instance of ${name}, which is not in the option classes`,
    );
  }

  #listedClassOf(value: object): ResultClass | undefined {
    const prototype: unknown = Object.getPrototypeOf(value);
    const own: unknown = Object.getOwnPropertyDescriptor(value, 'constructor')?.value;
    // The classes that Decimal.clone() makes share one prototype, and differ in their precision.
    for (const listed of this.classes.values())
      if (listed.prototype === prototype && (typeof own !== 'function' || own === listed)) return listed;
    return undefined;
  }

  #members(members: Iterable<unknown>, count: number): number[] {
    this.#spend(Math.max(count + 1, 2));
    return Array.from(members, (member, index) => this.#add(member, index));
  }

  /** An instance keeps even the properties that aren't enumerable, since its methods may need them. */
  #properties(value: object, listed?: ResultClass): Property[] {
    const names = listed ? Object.getOwnPropertyNames(value) : Object.keys(value);
    this.#spend(Math.max(2 * names.length + 1, 2));
    this.#refuseSymbols(value, listed);
    if (!listed) return names.map((name) => [this.#add(name, name), this.#add(Reflect.get(value, name), name)]);
    if (types.isProxy(value) || !isRestorable(value, listed))
      this.#refuse(`an instance of ${listed.name} that has state outside its properties`);
    return names.map((name) => {
      const property = Object.getOwnPropertyDescriptor(value, name)!;
      if (!('value' in property)) this.#refuse(`an instance of ${listed.name} with a getter or setter of its own`);
      const isClass = name === 'constructor' && property.value === listed;
      const pair: [number, number] = [this.#add(name, name), isClass ? OWN_CLASS : this.#add(property.value, name)];
      return property.enumerable ? pair : [...pair, true];
    });
  }

  #refuseSymbols(value: object, listed?: ResultClass): void {
    // Prisma gives a row with computed fields a hook for printing, which is no data.
    const matters = (key: symbol): boolean =>
      key !== inspect.custom && (!!listed || Object.prototype.propertyIsEnumerable.call(value, key));
    if (Object.getOwnPropertySymbols(value).some(matters)) this.#refuse('an object with a symbol as a key');
  }

  #base64({ buffer, byteOffset, byteLength }: ArrayBufferView): string {
    this.#spend(byteLength + 2);
    return Buffer.from(buffer, byteOffset, byteLength).toString('base64');
  }

  #spendText(text: string): string {
    this.#spend(text.length > this.room ? Infinity : Buffer.byteLength(JSON.stringify(text)));
    return text;
  }

  #spend(bytes: number): void {
    if ((this.room -= bytes) < 0) throw new RangeError('it takes more than 256 kB as JSON');
  }

  #refuse(what: string): never {
    const names: string[] = [];
    for (let found = this.#current; found; found = found.parent) names.push(String(found.name).slice(0, 40));
    const path = names.toReversed().map((name) => name.replace(/[^\w$-]/g, '?'));
    throw new TypeError(`${path.join('.').slice(0, 120)} is ${what}`);
  }
}

function classOf(value: object): string {
  const prototype: object | null = Object.getPrototypeOf(value);
  const tag = Object.prototype.toString.call(value).slice('[object '.length, -1);
  // A fake timer's date is of a subclass, and says which class it stands for.
  const { constructor } = (types.isDate(value) ? value : prototype) ?? { constructor: Object };
  const name = constructor?.name ?? 'Object';
  if (name !== 'Object') return name || 'a class without a name';
  const inherits = prototype && (Object.getPrototypeOf(prototype) !== null || Object.keys(prototype).length > 0);
  if (tag !== 'Object') return tag;
  return inherits ? 'another object' : name;
}

/** Makes every value first and then fills in the members, so cycles come back. It calls no constructor or setter of a user's. */
export function fromItems(stored: unknown, classes: ResultClasses): unknown {
  const items = stored as Item[];
  const values = items.map((item) => emptyValueOf(item, classes));
  const at = (index: unknown): unknown => {
    if (typeof index !== 'number' || !(index in values)) throw new TypeError('It refers to a value that it lacks.');
    return values[index];
  };
  const define = (object: unknown, properties: Property[], ownClass?: ResultClass): void => {
    for (const [key, index, hidden] of properties) {
      const name = at(key);
      if (typeof name !== 'string') throw new TypeError('It has a key that is not a string.');
      const value = ownClass && name === 'constructor' && index === OWN_CLASS ? ownClass : at(index);
      Object.defineProperty(object, name, { value, enumerable: !hidden, writable: true, configurable: true });
    }
  };
  items.forEach(([type, content], position) => {
    const value = values[position];
    if (type === ARRAY || type === 'Observable') {
      const members = value instanceof Emitted ? value.values : (value as unknown[]);
      for (const index of content as number[]) members.push(at(index));
    } else if (type === SET) {
      for (const index of content as number[]) (value as Set<unknown>).add(at(index));
    } else if (type === MAP) {
      for (const [key, index] of content as Property[]) (value as Map<unknown, unknown>).set(at(key), at(index));
    } else if (type === OBJECT) {
      define(value, content as Property[]);
    } else if (type === 'Instance') {
      const [name, properties] = content as [string, Property[]];
      define(value, properties, classes.get(name));
    }
  });
  return at(0);
}

function emptyValueOf([type, content]: Item, classes: ResultClasses): unknown {
  switch (type) {
    case UNDEFINED:
      return undefined;
    case PRIMITIVE:
      return content;
    case '-0':
      return -0;
    case 'Number':
      return Number(content);
    case BIGINT:
      return BigInt(content as string);
    case DATE:
      return new Date(content as string);
    case REGEXP:
      return new RegExp((content as RegExp).source, (content as RegExp).flags);
    case ARRAY:
      return [];
    case OBJECT:
      return {};
    case MAP:
      return new Map();
    case SET:
      return new Set();
    case 'Observable':
      return new Emitted();
    case 'Buffer':
      return Buffer.from(String(content), 'base64');
    case 'Instance': {
      const [name] = content as [string];
      const listed = classes.get(name);
      if (!listed) throw new UnlistedClass(name);
      return Object.create(listed.prototype);
    }
  }
  const View = VIEWS.get(type);
  if (!View && type !== 'ArrayBuffer') throw new TypeError('It has a value of an unknown type.');
  // A small Buffer shares its memory with others, so the bytes are copied out of it.
  const { buffer } = new Uint8Array(Buffer.from(String(content), 'base64'));
  return View ? new View(buffer) : buffer;
}
