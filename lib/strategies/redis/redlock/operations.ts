import type { Finding, ListedLock, LockState, Operating } from '../../../core/strategy.js';
import { findingsOf } from '../../shared/findings.js';
import { checkServers } from '../findings.js';
import type { Names } from '../names.js';
import { describeHolder, holdersToRevoke, Listing, type StoredHolder } from '../operating.js';
import type { Judge, Quorum } from './quorum.js';

/** How long slow nodes get when their answers would show whether someone holds. */
const GRACE = 100;

type InspectReply = [waiting: number, value?: string, endsAt?: number];

/** What one node has under a lock's name. Another client's value has no `process`, and is its `id`. */
interface Copy {
  readonly token: number;
  /** The attempt, or '0' once the key is only kept taken. */
  readonly id: string;
  readonly process: string | undefined;
  readonly endsAt: number;
}

interface StoredState {
  readonly holders: StoredHolder[];
  readonly waiting: number;
}

/** What an operator does: inspect, list, revoke and check. */
export class Operations implements Operating {
  constructor(
    private readonly quorum: Quorum,
    private readonly names: Names,
  ) {}

  async inspect(key: string): Promise<LockState> {
    const { holders, waiting } = await this.#read(this.names.lock(key));
    return { holders: holders.map(describeHolder), waiting };
  }

  /** Each lock is on a majority, so any majority that has lost no data knows of them all. */
  async list(prefix: string, limit: number): Promise<ListedLock[]> {
    const listing = new Listing(this.names, prefix, limit, (key) => this.inspect(key));
    const scanned = this.quorum.decide<void, true>(
      (node, done, failed) => {
        const scan = node.ask(() => ['votes']).then(() => listing.scan(node.server));
        scan.then(done, failed);
      },
      () => true,
    );
    await scanned.finally(() => listing.stop());
    return listing.mostContended();
  }

  /** Each step names one grant, so one that is sent again can't hit a later holder. */
  async revoke(key: string, token: number | undefined): Promise<number[]> {
    const lock = this.names.lock(key);
    const chosen = holdersToRevoke(key, lock, (await this.#read(lock)).holders, token);
    for (const [, , each, owner] of chosen) {
      const step = ['revoke', `${each}`, ...owner.split(/:(.*)/s, 2)];
      await this.quorum.agrees({ key: lock, helper: 'waiters', encode: () => step });
    }
    return chosen.map(([, , each]) => each);
  }

  /** A node that has lost its data has no vote until its locks have ended, so it needs no persistence. */
  async check(): Promise<Finding[]> {
    const { nodes } = this.quorum;
    const remedy = 'Wait until it votes again before you restart another node.';
    const withoutVote = nodes
      .filter(({ problem }) => !problem)
      .map((node) =>
        node
          .ask(() => ['votes'])
          .then(
            () => [],
            ({ message }: Error) => [findingsOf('nodes')('warning', message, remedy)],
          ),
      );
    return (await Promise.all([checkServers(nodes.map(({ server }) => server)), ...withoutVote])).flat();
  }

  /** A holder is whoever has the key on a majority, or may have, counting the nodes that don't answer. */
  #read(lock: string): Promise<StoredState> {
    const { majority, nodes } = this.quorum;
    const judge: Judge<InspectReply, StoredState> = (answers, pending) => {
      const unheard = nodes.length - answers.length;
      const grants = byGrant(answers.flatMap(copyOf)).filter(({ length }) => length + unheard >= majority);
      if (pending > 0 && grants.some(({ length }) => length < majority)) return undefined;
      return {
        holders: grants.map((copies) => holderWith(copies, majority)),
        waiting: Math.max(...answers.map(([waiting]) => waiting)),
      };
    };
    return this.quorum.decide({ key: lock, helper: 'waiters', encode: () => ['inspect'] }, judge, GRACE);
  }
}

function copyOf([, value, endsAt = 0]: InspectReply): Copy[] {
  if (value === undefined) return [];
  const [, token, id = value, process] = /^nd1 (\d+) (\d+):(?:revoked:)?(.*)$/s.exec(value) ?? [];
  return [{ token: Number(token), id, process, endsAt }];
}

/** Groups the copies by their attempt. A copy that a release has left taken has lost its attempt, and goes by its token. */
function byGrant(copies: Copy[]): Copy[][] {
  const grants: Copy[][] = [];
  for (const copy of copies) {
    const isSame = ({ id, token, process }: Copy): boolean =>
      process === copy.process && (token === copy.token || (id === copy.id && id !== '0'));
    const grant = grants.find((each) => each.some(isSame));
    if (grant) grant.push(copy);
    else grants.push([copy]);
  }
  return grants;
}

function holderWith(copies: Copy[], majority: number): StoredHolder {
  // A node may still have the token that was first proposed, which is lower.
  const token = Math.max(...copies.map((copy) => copy.token));
  const { id, process } = copies.find((copy) => copy.id !== '0') ?? copies[0]!;
  if (process === undefined) return [];
  const ends = copies.map(({ endsAt }) => endsAt).toSorted((a, b) => b - a);
  const kind = copies.some((copy) => copy.id === '0') ? 'holdAtLeast' : 'exclusive';
  return [kind, ends.slice(0, majority).at(-1)!, token, `${id}:${process}`];
}
