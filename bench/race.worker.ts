// One process of one contender. Each has its own, so that none pays for another's async hooks or garbage.
import type { LockKey } from 'nestjs-distributed';
import { serve } from '../test/fixtures/serve.js';
import { sleep } from '../test/support/time.js';
import { clientOf, ourApp, OURS, OURS_UNAWAITED, PEERS } from './contenders.js';
import { POSTGRES_PEERS } from './postgres-peers.js';
import { commandsSent } from './traffic.js';

export interface Lap {
  /** The locks that were taken and released within the time. */
  locks: number;
  /** From the start to the last of them, in milliseconds. Far from the server, the time left after it is not negligible. */
  ms?: number;
  /** The wait of every call that began within the time, in milliseconds, whether it got the lock or gave up. */
  waits: number[];
  gaveUp: number;
  /** The time spent on work under the lock, in milliseconds. */
  worked?: number;
  commands?: number;
  /** Processor time, in microseconds. */
  cpu?: number;
}

serve(async ({ name, fast, spec }) => {
  const locked = name.startsWith(OURS)
    ? (await ourApp(spec, { awaitRelease: name !== OURS_UNAWAITED })).locked
    : await (spec.kind === 'postgres'
        ? POSTGRES_PEERS[name]!(spec.options.url, fast)
        : PEERS[name]!(clientOf(spec), fast));
  return {
    /** One caller for each of `keys` takes its lock in a loop for `ms`, and holds it for `hold` ms. */
    async race(keys: LockKey[], ms: number, hold: number): Promise<Lap> {
      const lap: Lap = { locks: 0, waits: [], gaveUp: 0 };
      let worked = 0;
      const before = commandsSent();
      const cpuBefore = process.cpuUsage();
      const end = performance.now() + ms;
      const caller = async (key: LockKey) => {
        let askedAt = performance.now();
        const work = async () => {
          if (hold === 0) return;
          const enteredAt = performance.now();
          lap.waits.push(enteredAt - askedAt);
          await sleep(hold);
          worked += performance.now() - enteredAt;
        };
        while (askedAt < end) {
          try {
            await locked(key, work);
            if ((askedAt = performance.now()) > end) break;
            lap.locks++;
            lap.ms = askedAt - (end - ms);
          } catch {
            lap.gaveUp++;
            lap.waits.push(-askedAt + (askedAt = performance.now()));
          }
        }
      };
      await Promise.all(keys.map(caller));
      const { user, system } = process.cpuUsage(cpuBefore);
      return {
        ...lap,
        worked,
        cpu: user + system,
        commands: spec?.kind === 'redis' ? commandsSent() - before : undefined,
      };
    },
  };
});
