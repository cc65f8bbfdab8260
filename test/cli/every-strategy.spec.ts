import { hostname } from 'node:os';
import { beforeAll, describe, expect, test } from '@jest/globals';
import { EVERY_STRATEGY } from '../support/every-strategy.js';
import { strategyOf, type StrategySpec } from '../support/strategy-spec.js';
import { until } from '../support/time.js';
import { application, cli, config, json } from './command.js';

function flagsFor(spec: StrategySpec) {
  if (spec.kind === 'zookeeper') return ['--url', `zookeeper://${spec.options.connect}`];
  if (spec.kind === 'redlock') return config(`{ strategy: redlock(${JSON.stringify(spec.options)}) }`);
  if (spec.kind !== 'cluster') return ['--url', spec.options.url];
  const client = `new (require('ioredis').Cluster)([{ host: '127.0.0.1', port: ${spec.ports[0]} }])`;
  return config(`{ strategy: redis({ client: ${client} }) }`);
}

describe.each(Object.keys(EVERY_STRATEGY))('on %s', (name) => {
  let app: Awaited<ReturnType<typeof application>>;
  let flags: string[];

  beforeAll(async () => {
    const { ports, specOn } = await EVERY_STRATEGY[name]!();
    flags = [...flagsFor(specOn(ports)), '--namespace', 'shop'];
    app = await application({ strategy: await strategyOf(specOn(ports)), namespace: 'shop', snowflake: {} });
  });

  test('locks shows who holds a key, and revoke passes it on after telling the holder', async () => {
    const lock = await app.locks.acquire('order:42');
    const next = app.locks.withLock('order:42', () => lock.signal.aborted, { wait: '1min' });
    await until(async () => (await app.locks.inspect('order:42')).waiting === 1);
    expect(await json(['locks', 'order:', ...flags])).toMatchObject([
      { key: 'order:42', holders: [{ host: hostname(), pid: process.pid, fencingToken: lock.fencingToken }] },
    ]);
    expect(await cli(['revoke', 'order:42', '--token', `${lock.fencingToken}`, ...flags])).toMatchObject({
      status: 0,
      stdout: "Revoked 'order:42' from 1 holder.\n",
    });
    expect(await next).toBe(true);
  });

  test("run shares its keys with the app, and exits with its command's status", async () => {
    const run = () => cli(['run', 'job', '--wait', '0', ...flags, '--', 'sh', '-c', 'echo ran; exit 3']);
    expect(await app.locks.withLock('job', run)).toMatchObject({ status: 75, stdout: '' });
    expect(await run()).toEqual({ status: 3, stdout: 'ran\n', stderr: '' });
  });

  test('check tries all that the strategy offers, finds no problem, and leaves no lock and no job', async () => {
    const findings: { status: string; check: string }[] = await json(['check', ...flags]);
    // The servers of the tests keep nothing on disk.
    expect(findings.filter(({ status, check }) => status !== 'ok' && check !== 'persistence')).toEqual([]);
    expect(findings).toContainEqual({
      check: 'rights',
      status: 'ok',
      message: expect.stringMatching(/^Tried lock, .*list, revoke.*ticks.*worker slots\.$/),
    });
    expect([await app.locks.list(), await json(['jobs', ...flags])]).toEqual([[], []]);
  });

  test('result tells until when a result is stored, and forget removes it', async () => {
    const result = () => cli(['result', 'pay:1', '--json', ...flags]);
    if (name.match(/zookeeper|redlock/i)) {
      expect(await result()).toMatchObject({ status: 64, stderr: expect.stringContaining("doesn't offer once") });
      return;
    }
    const pay = (answer: string) => app.locks.once('pay:1', () => answer, { keep: '1h' });
    await pay('first');
    const { expiresAt, ...rest } = JSON.parse((await result()).stdout);
    expect([rest, Math.round((Date.parse(expiresAt) - Date.now()) / 600_000)]).toEqual([
      { key: 'pay:1', stored: true },
      6,
    ]);
    expect(await json(['forget', 'pay:1', ...flags])).toEqual({ key: 'pay:1', forgotten: true });
    expect(await pay('second')).toBe('second');
  });

  test("workers shows the app's slot with its layout, and none for a command", async () => {
    expect(await json(['workers', ...flags])).toEqual([
      {
        slot: app.ids.datacenterId * 32 + app.ids.workerId,
        state: 'held',
        owner: expect.stringContaining(`/${process.pid}/`),
        expiresAt: expect.stringMatching(/Z$/),
        mark: expect.stringMatching(/Z$/),
        layout: { epoch: 1514736000000, bits: { timestamp: 41, datacenter: 5, worker: 5, sequence: 12 } },
      },
    ]);
  });
});
