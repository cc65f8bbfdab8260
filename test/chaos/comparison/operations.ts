import type { Capability, LockRequest } from 'nestjs-distributed';
import { sleep, until } from '../../support/time.js';
import type { Random } from '../random.js';
import { KEYS, PROCESSES, TTL, type Request, type Side } from './side.js';

const SECRET = 'a'.repeat(64);

/** One step of a sequence. What it resolves to must be the same on both sides. */
export interface Operation {
  readonly name: string;
  apply(side: Side): unknown;
}

/** What a strategy can do, as its manual states. One that isn't `fair` serves a key's waiters in any order. */
export interface Traits {
  readonly offers: readonly Capability[];
  readonly fair: boolean;
}

/** Chooses the next operation among those that the contract allows, going by the state of `memory()`'s side. */
export function nextOperation(random: Random, { requests }: Side, { offers, fair }: Traits): Operation {
  const key = random.chance(0.7) ? KEYS[0]! : KEYS[1]!;
  const process = random.integer(0, PROCESSES - 1);
  const where = (test: (request: Request) => boolean) =>
    requests.flatMap((each, number) => (each.request.key === key && test(each) ? [number] : []));
  const holders = where(({ state }) => state === 'holds');
  const waiters = where(({ state }) => state === 'waits');
  const owners = where(({ state, request }) => state === 'holds' && request.kind === 'exclusive');
  // The latest grants, whether or not they still stand.
  const granted = where(({ token }) => token !== undefined)
    .sort((a, b) => requests[a]!.token! - requests[b]!.token!)
    .slice(-2);

  const choices: Operation[] = [];
  const add = (weight: number, name: string, apply: Operation['apply']) =>
    choices.push(...Array<Operation>(weight).fill({ name: `${name} (${key}, process ${process})`, apply }));
  const addForOne = (
    weight: number,
    numbers: number[],
    name: string,
    apply: (request: Request, side: Side) => unknown,
  ) => {
    const number = random.pick(numbers);
    if (numbers.length > 0) add(weight, `${name} ${number}`, (side) => apply(side.requests[number]!, side));
  };

  const kinds: Pick<LockRequest, 'kind' | 'limit'>[] = [{ kind: 'exclusive', limit: 1 }];
  if (offers.includes('shared')) kinds.push({ kind: 'shared', limit: 1 });
  if (offers.includes('limit')) kinds.push({ kind: 'limited', limit: random.pick([2, 2, 3]) });
  const last = requests.findLast(({ request }) => request.key === key)?.request;
  const { kind, limit } = last && random.chance(0.35) ? last : random.pick(kinds);
  const queue = random.chance(0.75) && (fair || waiters.length === 0);
  const asks = `request ${requests.length}: ${kind} ${limit}, ${queue ? 'queueing' : 'trying once'}`;
  add(waiters.length < 4 ? 14 : 3, asks, (side) => side.ask(process, { key, kind, limit, queue, ttl: TTL }));
  addForOne(8, holders, 'release', (request) => request.release());
  addForOne(3, waiters, 'withdraw', (request) => request.release());
  addForOne(2, holders, 'renew', async (request) => {
    const { renewals } = request;
    request.ticket.renew();
    await until(() => request.renewals > renewals);
  });
  add(1, 'change a slot', async ({ backends }) => {
    let read: string | undefined;
    await backends[process]!.updateSlot(1, (stored) => `${(read = stored) ?? ''}${process}`);
    return read;
  });

  if (offers.includes('ticks')) {
    add(1, "change a job's record, and list them all", async ({ backends }) => {
      const { ticks } = backends[process]!;
      await ticks!.update(key, (stored) => `${stored ?? ''}${process}`);
      return [...(await ticks!.list())].sort();
    });
  }
  if (offers.includes('holdAtLeast')) {
    addForOne(1, owners, 'keep briefly, release and sit out', async (request) => {
      await request.keep(30);
      await request.release();
      await sleep(35);
    });
    // Only a revocation would free the key again.
    addForOne(offers.includes('revoke') ? 2 : 0, owners, 'keep', (request) => request.keep(TTL));
  }
  if (offers.includes('once')) {
    const tries = { key, kind: 'exclusive', limit: 1, queue: false, ttl: TTL } as const;
    add(4, `request ${requests.length}: the result or the lock`, (side) => side.ask(process, tries, true));
    const release = random.chance(0.5);
    addForOne(3, owners, `store${release ? ' and release' : ''} the result of`, async (request, side) => {
      const result = `"résult" ${side.requests.indexOf(request)}`;
      const outcome = await request.backend.results!.store(request.ticket, result, TTL, release);
      if (release) await request.release();
      return outcome;
    });
    addForOne(2, owners, 'read the result as', ({ backend, ticket }) => backend.results!.read(ticket));
    add(3, 'forget the result', ({ backends }) => backends[process]!.results!.forget(key));
    add(1, 'ask when the result ends', async ({ backends }) => {
      const expiry = await backends[process]!.results!.expiry(key);
      return expiry && Math.round((expiry.getTime() - Date.now()) / TTL);
    });
  }
  if (offers.includes('lease')) {
    // A lease has no holdAtLeast, so the contract doesn't say what becomes of a grant with both.
    const unkept = owners.filter((number) => !requests[number]!.kept);
    addForOne(4, unkept, 'make a lease of', async (request) => {
      const made = await request.backend.leases!.make(request.ticket, SECRET, TTL);
      await request.release();
      return made;
    });
    const ms = random.pick([0, 0, 30, TTL]);
    const [knowing, secret] = random.pick([
      ...Array(4).fill(['its', SECRET]),
      ['another', 'b'.repeat(64)],
      ['no', undefined],
    ]);
    addForOne(
      4,
      granted,
      `with ${knowing} secret, change to ${ms} ms the lease of`,
      async ({ token }, { backends }) => {
        const changed = await backends[process]!.leases!.change(key, token!, secret, ms);
        if (changed && ms === 30) await sleep(35);
        return changed;
      },
    );
  }
  if (offers.includes('revoke')) {
    const revoke = async (side: Side, token?: number) =>
      (await side.backends[process]!.operating!.revoke(key, token)).map((each) => side.numberOf(key, each)).sort();
    add(1, 'revoke all', (side) => revoke(side));
    addForOne(2, granted, 'revoke', ({ token }, side) => revoke(side, token));
  }
  if (offers.includes('list')) {
    add(2, 'list', async (side) => {
      const listed = await side.backends[process]!.operating!.list(key, 10);
      return listed.map((lock) => side.describe(lock.key, lock)).sort((a, b) => a.key.length - b.key.length);
    });
  }
  return random.pick(choices);
}
