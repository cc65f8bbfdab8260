// `npm run bench` runs every part; `npm run bench -- one hot` runs those named.
import { availableParallelism, cpus } from 'node:os';
import { cleanupScope } from '../test/support/cleanup.js';
import { RedisServer } from '../test/support/redis-server.js';
import { commonKey } from './common-key.js';
import { comparison } from './comparison.js';
import { growthCosts, idleCosts } from './growth.js';
import { idRates } from './ids.js';
import { burst, overload } from './overload.js';
import { onPostgres } from './postgres.js';
import { againstRelease } from './release.js';
import { progress } from './report.js';
import { againstCurator, drawChart, hotKey, manyKeys, oneCaller, tenKeys } from './speed.js';
import { stampede } from './stampede.js';
import { printTargets } from './targets.js';
import { benchTelemetry } from './telemetry.js';
import { transactionCosts } from './transactions.js';

const PARTS: Record<string, () => Promise<unknown>> = {
  one: oneCaller,
  ten: tenKeys,
  many: manyKeys,
  hot: hotKey,
  zookeeper: againstCurator,
  postgres: onPostgres,
  'common-key': commonKey,
  strategies: comparison,
  release: againstRelease,
  overload: () => overload('lock'),
  'overload-once': () => overload('once'),
  'overload-leases': () => overload('lease'),
  burst,
  stampede,
  idle: idleCosts,
  growth: growthCosts,
  telemetry: async () => benchTelemetry((await RedisServer.start()).url),
  transactions: transactionCosts,
  ids: idRates,
};

const chosen = process.argv.length > 2 ? process.argv.slice(2) : Object.keys(PARTS);
const unknown = chosen.find((name) => !Object.hasOwn(PARTS, name));
if (unknown) {
  progress(`There is no part named ${unknown}. The parts are: ${Object.keys(PARTS).join(', ')}.`);
  process.exit(2);
}

const stopAll = cleanupScope();
for (const signal of ['SIGINT', 'SIGTERM']) process.once(signal, () => stopAll().finally(() => process.exit(1)));
console.log(`Node ${process.version} on ${availableParallelism()} cores of ${cpus()[0]?.model}`);
for (const name of chosen) await PARTS[name]!().finally(stopAll);
printTargets();
drawChart();
