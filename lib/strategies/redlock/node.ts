import type { Redis } from 'ioredis';
import type { BackendUnavailableError } from '../../errors.js';
import { Link, type LinkOptions } from '../redis/link.js';
import { UNDECIDED } from './redlock.lua.js';

/** A step's name and arguments, asked for at the moment of sending. `undefined` withdraws it. */
export type Encode = (node: Node) => (string | number)[] | undefined;

/** What a node says of its present life: the time since it last may have lost data. */
export interface Greeting {
  readonly id: string;
  /** The server's `run_id`, or `''` if it won't tell. */
  readonly run: string;
  readonly origin: 'unknown' | 'founder' | 'latecomer';
  /** The ids of the lives that the set began with, if this is one of them. */
  readonly founders: string;
  readonly token: number;
  readonly micros: number;
}

export interface NodeOptions extends Omit<LinkOptions, 'minReplicas' | 'onChange'> {
  readonly counter: string;
  /** A connection came or went. */
  onChange(): void;
  /** The node is empty, and nobody has yet decided whether it is new. */
  onUndecided(): void;
}

/** One of the independent servers. On each new connection it is greeted before it is asked anything else. */
export class Node {
  readonly link: Link;
  ready = false;
  /** The last greeting with which it was admitted. */
  greeting: Greeting | undefined;
  /** Why it wasn't admitted on this connection. */
  refusal: BackendUnavailableError | undefined;
  #silence: BackendUnavailableError | undefined;
  #disconnections = 0;
  /** Releases that it may have missed, by attempt. Only attempts that were under way when it failed can be here. */
  readonly #owed = new Map<string, () => void>();

  constructor(
    template: Redis,
    private readonly options: NodeOptions,
  ) {
    this.link = new Link(template, {
      ...options,
      minReplicas: 0,
      onChange: ({ commands }) => {
        if (!commands.up) {
          this.ready = false;
          this.refusal = undefined;
          this.#disconnections++;
        }
        options.onChange();
      },
    });
  }

  /** Why it isn't ready. */
  get problem(): BackendUnavailableError {
    const { commands } = this.link;
    return this.refusal ?? commands.problem ?? (this.#silence ??= commands.unavailable());
  }

  send<R>(
    key: string,
    encode: Encode,
    answered: (reply: R) => void,
    failed: (error: BackendUnavailableError) => void,
  ): void {
    this.link.send({
      key,
      counter: this.options.counter,
      encode: () => encode(this),
      answered: answered as (reply: unknown) => void,
      failed: (error) => {
        if (error.message.includes(UNDECIDED)) this.options.onUndecided();
        failed(error);
      },
    });
  }

  /** Calls `greeted` while the connection that answered is still the current one. Never rejects. */
  async greet(greeted: (greeting: Greeting) => void): Promise<void> {
    const { client } = this.link.commands;
    const disconnections = this.#disconnections;
    // A hosted server may refuse either question.
    const [info, config] = await Promise.all([
      client.info('server').catch(() => ''),
      client.config('GET', 'append*').catch(() => []) as Promise<string[]>,
    ]);
    if (disconnections !== this.#disconnections) return;
    const run = /^run_id:(\w+)/m.exec(info)?.[1] ?? '';
    const setting = (name: string): string | undefined => config[config.indexOf(name) + 1];
    const durable = setting('appendonly') === 'yes' && setting('appendfsync') === 'always';
    await new Promise<void>((resolve) =>
      this.send<[string, Greeting['origin'], string, number, number]>(
        this.options.counter,
        () => (durable ? ['greet', run, 1] : ['greet', run]),
        ([id, origin, founders, token, micros]) => {
          if (disconnections === this.#disconnections) greeted({ id, run, origin, founders, token, micros });
          resolve();
        },
        (error) => {
          if (disconnections === this.#disconnections) this.refusal = error;
          resolve();
        },
      ),
    );
  }

  admit(greeting: Greeting): void {
    this.greeting = greeting;
    this.refusal = undefined;
    this.ready = true;
    const owed = [...this.#owed.values()];
    this.#owed.clear();
    for (const pay of owed) pay();
  }

  /** Has `pay` called when the node is next admitted. */
  owe(attempt: string, pay: () => void): void {
    this.#owed.set(attempt, pay);
  }
}
