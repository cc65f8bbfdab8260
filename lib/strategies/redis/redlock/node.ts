import type { Redis } from 'ioredis';
import { ignore } from '../../../core/caught.js';
import type { BackendUnavailableError } from '../../../core/errors.js';
import { failureOfRehearsal, isRefusal, type Rehearsal } from '../connection/failures.js';
import type { Script } from '../connection/script.js';
import { ServerConnection, type ServerOptions } from '../connection/server-connection.js';
import type { Step, StepArgs } from '../connection/step-queue.js';

/** A step to put to the nodes. */
export interface Question extends Pick<Step, 'key' | 'helper' | 'priority' | 'light'> {
  /** Its name and arguments, asked for at the moment of sending. `undefined` withdraws it, and it then fails. */
  encode(node: Node): StepArgs | undefined;
}

/** What a node says of its present generation: the time since it last may have lost data. */
export interface Greeting {
  readonly id: string;
  /** The server's `run_id`, or `''` if it won't tell. */
  readonly run: string;
  readonly origin: 'unknown' | 'founder' | 'latecomer';
  /** The ids of the generations that the set began with, if this is one of them. */
  readonly founders: string;
  readonly token: number;
  readonly micros: number;
}

export interface NodeOptions extends Omit<ServerOptions, 'onChange' | 'prepare'> {
  /** Throws if the node that gave this greeting must not be asked. */
  admit(node: Node, greeting: Greeting): void;
  /** It has a new connection, has gone out of reach, or its wake-ups have begun or ceased to arrive. */
  onChange(): void;
  /** It is back from an outage, or in another generation, so it may lack locks. */
  onReturn(): void;
}

type GreetReply = [id: string, origin: Greeting['origin'], founders: string, token: number, micros: number];

type Answered<R> = (reply: R, sentAt: number, repeated: boolean) => void;

const WITHDRAWN = new Error('The request was withdrawn.');

/** One of the independent servers. On each new connection it is greeted before it is asked anything else. */
export class Node {
  readonly server: ServerConnection;
  /** The last greeting with which it was admitted. */
  greeting: Greeting | undefined;
  /** What the present connection found out. A `durable` server writes each change to disk before it answers. */
  #greetStep: [name: 'greet', run: string, durable: number] = ['greet', '', 0];
  /** The generation in which it was last connected, unless it has been out of reach since. */
  #steadyGeneration: string | undefined;
  /** Releases that it may have missed, by attempt. Only attempts that were under way when it failed can be here. */
  readonly #owed = new Map<number, Question>();

  constructor(
    template: Redis,
    private readonly options: NodeOptions,
  ) {
    this.server = new ServerConnection(template, {
      ...options,
      prepare: (client, script) => this.#prepare(client, script),
      onChange: () => this.#changed(),
    });
  }

  /** Why it is out of reach, if it is. */
  get problem(): BackendUnavailableError | undefined {
    return this.server.commands.problem;
  }

  /** It may encode the question before it returns. Either `answered` or `failed` is called, once. */
  send<R>(question: Question, answered: Answered<R> = ignore, failed: (error: Error) => void = ignore): void {
    const { key, helper, priority, light } = question;
    const encode = (): StepArgs | undefined => {
      const step = question.encode(this);
      if (!step) failed(WITHDRAWN);
      return step;
    };
    this.server.send({ key, helper, priority, light, encode, answered, failed });
  }

  /** Sends the release of an attempt. If the node is out of reach, the release fails, and is sent again when it returns. */
  release(attempt: number, question: Question, answered?: Answered<number>, failed?: (error: Error) => void): void {
    this.send(question, answered, (error) => {
      // A node that refuses a step on a sound connection may do so for good, and what it is owed would pile up.
      if (this.problem) this.#owed.set(attempt, question);
      failed?.(error);
    });
  }

  /** Runs a step about the node itself. */
  ask<R>(encode: () => StepArgs): Promise<R> {
    const key = this.options.names.counter;
    return new Promise((resolve, reject) => this.send<R>({ key, encode }, resolve, reject));
  }

  /** Greets it again on the present connection, since a flush ends a generation without ending a connection. */
  async greet(): Promise<Greeting> {
    // After a reconnect the step is sent again, and must then describe the server that is there now.
    const reply = await this.ask<GreetReply>(() => this.#greetStep);
    try {
      return this.#admit(reply);
    } catch (refusal) {
      this.server.commands.reconnect(refusal);
      throw refusal;
    }
  }

  async #prepare(client: Redis, script: Script): Promise<void> {
    // A hosted server may refuse either question.
    const [info = '', config = []] = await Promise.all([
      client.info('server').catch(unlessRefusal),
      client.config('GET', 'append*').catch(unlessRefusal) as Promise<string[] | undefined>,
    ]);
    const setting = (name: string): string | undefined => config[config.indexOf(name) + 1];
    const run = /^run_id:(\w+)/m.exec(info)?.[1] ?? '';
    const durable = setting('appendonly') === 'yes' && setting('appendfsync') === 'always';
    this.#greetStep = ['greet', run, Number(durable)];
    const { names } = this.options;
    const keys = [names.counter, names.scratch, names.counter, names.helper(names.scratch, 'waiters')];
    const replies = await script.run(client, keys, [['rehearse'], this.#greetStep]);
    const [rehearsal, greeting] = replies as [Rehearsal | string, GreetReply | string];
    if (rehearsal !== 1) throw typeof rehearsal === 'string' ? new Error(rehearsal) : failureOfRehearsal(rehearsal);
    if (typeof greeting === 'string') throw new Error(greeting);
    this.#admit(greeting);
  }

  #admit([id, origin, founders, token, micros]: GreetReply): Greeting {
    const greeting = { id, run: this.#greetStep[1], origin, founders, token, micros };
    this.options.admit(this, greeting);
    return greeting;
  }

  #changed(): void {
    if (this.problem) this.#steadyGeneration = undefined;
    else if (this.server.commands.up && this.#steadyGeneration !== this.greeting?.id) {
      this.#steadyGeneration = this.greeting?.id;
      for (const [attempt, question] of this.#owed) this.release(attempt, question);
      this.#owed.clear();
      this.options.onReturn();
    }
    this.options.onChange();
  }
}

function unlessRefusal(error: unknown): undefined {
  if (!isRefusal(error)) throw error;
  return undefined;
}
