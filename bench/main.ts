// `npm run bench` runs every part; `npm run bench -- one hot` runs those named.
import { availableParallelism, cpus } from 'node:os';
import { cleanupScope } from '../test/support/cleanup.js';
import { commonKey } from './common-key.js';
import { comparison } from './comparison.js';
import { idRates } from './ids.js';
import { burst, overload } from './overload.js';
import { againstRelease, graceCost } from './release.js';
import { progress } from './report.js';
import { hotKey, manyKeys, oneCaller, onPostgres } from './speed.js';
import { stampede } from './stampede.js';
import { printTargets } from './targets.js';
import { transactionCosts } from './transactions.js';

const PARTS: Record<string, () => Promise<unknown>> = {
  one: oneCaller,
  many: manyKeys,
  hot: hotKey,
  postgres: onPostgres,
  'common-key': commonKey,
  strategies: comparison,
  release: againstRelease,
  grace: graceCost,
  overload: () => overload('lock'),
  'overload-once': () => overload('once'),
  'overload-leases': () => overload('lease'),
  burst,
  stampede,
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
for (const name of chosen) {
  const start = performance.now();
  try {
    await PARTS[name]!().finally(stopAll);
  } catch (error) {
    // The other parts are still worth having.
    console.error(`The part ${name} failed:`, error);
    process.exitCode = 1;
  }
  progress(`The part ${name} took ${Math.round((performance.now() - start) / 1000)} s.`);
}
printTargets();
