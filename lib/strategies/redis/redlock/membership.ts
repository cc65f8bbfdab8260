import type { StrategyContext } from '../../../core/strategy.js';
import { clearTimeout, setTimeout } from '../../shared/real-time.js';
import { Failure } from '../connection/failures.js';
import type { Greeting, Node } from './node.js';
import type { TokenClock } from './token-clock.js';

const SURVEY_PAUSE = 250;

/**
 * Decides which nodes are to be asked, and tells a new set from one whose nodes have lost data. An empty node starts in
 * quarantine by itself, so a survey that comes late costs only time.
 */
export class Membership {
  /** The error message, once two nodes have turned out to be one server. */
  duplicate: string | undefined;
  /** Whether any node was ever seen in use. From then on no set is new, even if all its nodes come back empty. */
  #inUse = false;
  /** The ids of the generations that the set began with. */
  #founders = '';
  #timer: NodeJS.Timeout | undefined;
  #closed = false;

  constructor(
    private readonly nodes: readonly Node[],
    private readonly tokens: TokenClock,
    private readonly marker: string,
    private readonly logger: StrategyContext['logger'],
  ) {}

  /** Greets every connected node. Only answers to the same survey are weighed together, as older ones may be stale. */
  async survey(): Promise<void> {
    const greetings = new Map<Node, Greeting>();
    const greet = async (node: Node): Promise<void> => {
      try {
        greetings.set(node, await node.greet());
        this.#weigh(greetings);
      } catch {
        this.surveySoon();
      }
    };
    await Promise.all(this.nodes.filter(({ server }) => server.commands.up).map(greet));
  }

  surveySoon(): void {
    if (this.#closed) return;
    this.#timer ??= setTimeout(() => {
      this.#timer = undefined;
      void this.survey();
    }, SURVEY_PAUSE).unref();
  }

  close(): void {
    this.#closed = true;
    clearTimeout(this.#timer);
  }

  /** Throws if another node is the same server. */
  admit(node: Node, greeting: Greeting): void {
    const twin = this.nodes.findIndex((other) => other !== node && isSameServer(other.greeting, greeting));
    if (twin >= 0) {
      const duplicate = sameServer(twin, this.nodes.indexOf(node));
      if (!this.duplicate) this.logger.warn(`${duplicate} It gets one vote.`);
      this.duplicate = duplicate;
      node.greeting = undefined;
      throw new Failure(`it is the same server as nodes[${twin}]`);
    }
    if (node.greeting && node.greeting.id !== greeting.id) {
      const { message } = node.server.commands.unavailable(
        new Failure('it may have lost data, so it has no vote for maxTtl'),
      );
      this.logger.warn(message);
    }
    this.tokens.saw(greeting.token, greeting.micros);
    node.greeting = greeting;
  }

  /** Founds a new set if all nodes are empty. In a set that is in use, it tells each node its origin and the highest token. */
  #weigh(greetings: ReadonlyMap<Node, Greeting>): void {
    for (const { origin, founders } of greetings.values()) {
      this.#inUse ||= origin !== 'unknown';
      this.#founders = founders || this.#founders;
    }
    if (!this.#inUse && greetings.size === this.nodes.length) {
      this.#founders = [...greetings.values()].map(({ id }) => id).join(' ');
      this.#inUse = true;
    }
    if (!this.#inUse) return;
    // Each founder lists the others, so any process can finish a founding that another has only begun.
    for (const [node, { id, origin, token }] of greetings) {
      if (origin === 'founder' || (origin === 'latecomer' && token >= this.tokens.last)) continue;
      const founders = this.#founders.includes(id) ? this.#founders : '';
      node.send({ key: this.marker, encode: () => ['settle', id, founders, `${this.tokens.last}`] });
    }
  }
}

export function sameServer(first: number, second: number): string {
  const [a, b] = [Math.min(first, second), Math.max(first, second)];
  return `nodes[${a}] and nodes[${b}] of redlock() are the same server, but each must be an independent one.`;
}

/** The run id also finds two databases of one server. */
function isSameServer(a: Greeting | undefined, b: Greeting): boolean {
  return a !== undefined && (a.run && b.run ? a.run === b.run : a.id === b.id);
}
