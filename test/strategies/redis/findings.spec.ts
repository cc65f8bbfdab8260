import { beforeAll, expect, test } from '@jest/globals';
import { checkServers, replicas } from '../../../lib/strategies/redis/findings.js';
import type { App } from '../../../lib/testing/contract-stage.js';
import type { RedisServer } from '../../support/redis-server.js';
import { until } from '../../support/time.js';
import { appAt, hangUp } from './connection/support.js';
import { appOn, startNodes } from './redlock/support.js';

let nodes: RedisServer[];
beforeAll(async () => void (nodes = await startNodes(3)));

const findingsOf = async (app: App, name: string) =>
  (await app.backend.operating!.check()).filter(({ check, status }) => check === name && status !== 'ok');

test.each([
  ['redis', () => appAt({ url: nodes[0]!.url })],
  ['redlock', () => appOn(nodes)],
])('check on %s has what start-up warns about or refuses, until each remedy is followed', async (_, start) => {
  const { admin } = nodes[0]!;
  await admin.acl('SETUSER', 'default', '-subscribe');
  const app = await start();
  await admin.config('SET', 'maxmemory-policy', 'allkeys-lru', 'maxmemory', '100mb');
  const [[polling], [eviction]] = [await findingsOf(app, 'polling'), await findingsOf(app, 'eviction')];
  expect(polling).toMatchObject({ status: 'warning', remedy: expect.stringContaining('allow SUBSCRIBE') });
  expect(eviction).toMatchObject({ status: 'problem', remedy: expect.stringContaining('noeviction') });
  expect(app.logs).toEqual([`${polling!.message} ${polling!.remedy}`]);

  await admin.config('SET', 'maxmemory-policy', 'noeviction');
  await admin.acl('SETUSER', 'default', '+subscribe');
  await hangUp(nodes[0]!);
  await until(async () => (await findingsOf(app, 'polling')).length === 0);
  expect(await findingsOf(app, 'eviction')).toEqual([]);
});

test('what a hosted server leaves out of INFO is unknown', async () => {
  const client = { info: async () => 'role:master\r\nused_memory:1000\r\n', config: async () => [] };
  const findings = await checkServers([{ commands: { client }, listener: {} } as any], (name, facts) => [
    replicas(name, facts, false),
  ]);
  expect(findings.map(({ check, status }) => `${check} ${status}`)).toEqual([
    'eviction unknown',
    'memory unknown',
    'replicas unknown',
  ]);
});

test('check on redlock names a node that is down, and one that has no vote', async () => {
  const app = await appOn(nodes);
  expect(await findingsOf(app, 'nodes')).toEqual([]);
  await nodes[1]!.admin.flushall();
  await nodes[2]!.kill();
  await until(() => app.backend.ping().then(() => false, Boolean));
  expect((await findingsOf(app, 'nodes')).map(({ message }) => message)).toEqual([
    expect.stringMatching(`:${nodes[2]!.port} is unavailable`),
    expect.stringMatching(`:${nodes[1]!.port} .*has no vote`),
  ]);
});
