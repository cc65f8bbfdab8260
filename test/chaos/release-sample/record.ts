// Records the sample of the release from git history: node build/test/chaos/release-sample/record.js
// The samples of earlier formats stay as they are.
import { writeFileSync } from 'node:fs';
import { Child } from '../../support/child.js';
import { cleanupScope } from '../../support/cleanup.js';
import { buildRelease, copyOfPackage, RELEASE } from '../builds.js';
import { DATABASES, inTransaction } from './fence-table.js';
import { sampleFile, STORES } from './stores.js';

const FORMAT = 2;

async function record(file: string, read: (writer: Child) => Promise<string>) {
  const cleanUp = cleanupScope();
  try {
    const writer = await Child.start(copyOfPackage(buildRelease()).fixture('sample-writer'));
    writeFileSync(sampleFile(FORMAT, file), await read(writer));
  } finally {
    await cleanUp();
  }
}

await record('postgres.sql', (writer) => writer.call('postgresSchema'));

for (const [name, start] of Object.entries(STORES)) {
  await record(`${name}.json`, async (writer) => {
    const { spec, dump } = await start();
    const facts = await writer.call('write', spec);
    const sample = { release: RELEASE, recordedAt: Date.now(), ...facts, stored: await dump() };
    const host = new RegExp(`(?<=["/])${facts.host}(?=["/\\\\])`, 'g');
    return JSON.stringify(sample, undefined, 2).replaceAll(host, 'web-1');
  });
}

await record('fence.json', async (writer) => {
  const tables: Record<string, unknown> = {};
  for (const [dialect, start] of Object.entries(DATABASES)) {
    const url = await start();
    const schema = await writer.call('fence', url, dialect);
    const [row] = await inTransaction(url, (run) => run('SELECT * FROM distributed_fence'));
    tables[dialect] = { schema, row: { ...row, used_at: row.used_at.toISOString().slice(0, 19) } };
  }
  return JSON.stringify(tables, undefined, 2);
});
