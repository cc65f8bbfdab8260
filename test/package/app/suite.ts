import { checks } from './checks.js';

for (const [name, run] of Object.entries(checks)) it(name, () => run(), 60_000);
