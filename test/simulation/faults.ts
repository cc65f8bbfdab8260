import type { Fault } from '../chaos/fault.js';
import type { Excuse } from '../chaos/history.js';
import { CLOCK_OFFSETS, LEASE, REVOCABLE } from '../chaos/lanes.js';
import type { Machine } from './machine.js';
import type { Mishap } from './network.js';
import type { ModelServer } from './server.js';
import type { World } from './world.js';

/** What a fault aims at: one machine, or the server and with it the way of all the machines. */
export interface Target {
  readonly world: World;
  readonly server: ModelServer;
  readonly machine: Machine;
  readonly cutOff: readonly Machine[];
  /** Has one more instance start, issue ids for a moment, and close. */
  startNewcomer(): void;
}

export type SimulatedFault = Fault<Target>;

const trouble = (mishap: Mishap, excuses?: Excuse[]): SimulatedFault => ({
  name: mishap,
  family: 'network',
  excuses,
  async inject(ms, random, { world, cutOff }) {
    const spell = { mishap, share: random.pick([1, 1, 0.5, 0.2]), until: world.now + ms };
    for (const { network } of cutOff) network.troubles.add(spell);
    await world.sleep(ms);
    for (const { network } of cutOff) network.troubles.delete(spell);
  },
});

const pause = (name: string, excuses: Excuse[], length: (ms: number) => number, suspends = false): SimulatedFault => ({
  name,
  family: 'process',
  excuses,
  inject: (ms, random, { machine }) => machine.process.pause(random.integer(1, 60), length(ms), suspends),
});

const OUTAGES = (
  [
    'refuse connections',
    'lose requests',
    'lose replies',
    'hold requests back',
    'hold replies back',
    'deliver requests after their failure',
  ] as const
).map((mishap) => trouble(mishap));

/** The server stays healthy and in reach, so none of these excuses a refusal. */
export const EVERYDAY_FAULTS: SimulatedFault[] = [
  trouble('lose wake-ups', []),
  trouble('delay wake-ups', []),
  trouble('add latency', []),
  pause('pause briefly', ['delays'], (ms) => Math.ceil(ms / 8)),
  pause('pause', ['losses', 'delays'], (ms) => ms),
  {
    name: 'step the clock',
    family: 'clock',
    excuses: [],
    inject: async (_, random, { machine }) => (machine.process.clockOffset = random.pick(CLOCK_OFFSETS)),
  },
  {
    name: 'change the rate of the clock by up to 2%',
    family: 'clock',
    excuses: [],
    inject: async (_, random, { machine }) => machine.process.drift(random.pick([0.98, 0.98, 1, 1.02])),
  },
  {
    name: 'cancel the waiting calls',
    family: 'operator',
    excuses: [],
    inject: (_, __, { machine }) => machine.process.call(() => machine.workload.caller.cancel()),
  },
  {
    name: 'revoke locks',
    family: 'operator',
    excuses: [],
    inject: (_, random, { machine: { process, workload } }) =>
      process.call(() => {
        for (const key of [...REVOCABLE, 'leader'])
          if (random.chance(0.5)) workload.track(workload.caller.operate('revoke', key));
      }),
  },
  {
    name: 'make a burst of calls',
    family: 'load',
    excuses: [],
    inject: (_, random, { machine }) => machine.process.call(() => machine.workload.burst(random.integer(2, 8))),
  },
  {
    name: 'overload',
    family: 'load',
    // The excess may be refused, but no lock, lease or result may be lost.
    excuses: ['refusals', 'delays'],
    inject: (ms, _, { machine }) => machine.process.call(() => machine.workload.overload(Math.ceil(ms / 5), LEASE / 4)),
  },
];

export const SUSPEND = pause('suspend the machine', ['losses', 'delays'], (ms) => ms, true);

/** Those on one machine that are an outage to it. */
export const HARSH_FAULTS: SimulatedFault[] = [
  ...OUTAGES,
  {
    name: 'crash',
    family: 'process',
    inject: (_, __, { machine }) => (machine.process.kill(), machine.boot()),
  },
  {
    name: 'shut down and start again',
    family: 'process',
    inject: (_, __, { machine }) => machine.close().then(() => machine.boot()),
  },
];

/** No instance runs for a while. Each is killed, or shuts down. */
export const STOP_ALL: SimulatedFault = {
  name: 'stop every instance',
  family: 'process',
  async inject(ms, random, { world, cutOff }) {
    await Promise.all(cutOff.map((machine) => (random.chance(0.5) ? machine.process.kill() : machine.close())));
    await world.sleep(ms);
    await Promise.all(cutOff.map((machine) => machine.boot()));
  },
};

export const SERVER_FAULTS: SimulatedFault[] = [
  ...OUTAGES.map((fault) => ({ ...fault, family: 'server' as const })),
  {
    name: "step the server's time for ids",
    family: 'clock',
    excuses: [],
    inject: async (_, random, { server }) => (server.clockOffset = random.pick(CLOCK_OFFSETS)),
  },
];

const loss = (name: string, family: 'server' | 'failover', lose: SimulatedFault['inject']): SimulatedFault => ({
  name,
  family,
  waives: ['exclusion', 'ids'],
  withinGrace: true,
  async inject(ms, random, target) {
    await lose(ms, random, target);
    if (random.chance(0.5)) target.startNewcomer();
  },
});

export const LOSSES_OF_DATA: SimulatedFault[] = [
  loss('flush all data', 'server', async (_, __, { server }) => server.loseData('flush')),
  loss('restart without data', 'server', async (_, __, { server }) => server.loseData('restart')),
  loss('fail over to a replica that lags', 'failover', async (ms, _, { world, server }) => {
    const promote = server.replicate();
    await world.sleep(Math.ceil(ms / 8));
    promote();
  }),
];
