import { execFile } from 'node:child_process';
import { once } from 'node:events';
import { cpSync, symlinkSync, writeFileSync, mkdirSync, realpathSync } from 'node:fs';
import { createServer } from 'node:net';
import { join, resolve } from 'node:path';
import { inspect, promisify } from 'node:util';
import { beforeAll, describe, expect, it } from '@jest/globals';
import { zookeeper } from 'nestjs-distributed/zookeeper';
import { readOptions } from '../../lib/strategies/zookeeper/options.js';
import { onCleanup } from '../support/cleanup.js';
import { freePort } from '../support/ports.js';
import { scratchFolder } from '../support/program.js';
import { Proxy } from '../support/proxy.js';
import { until } from '../support/time.js';
import { ZooKeeperServer } from '../support/zookeeper-server.js';
import { connect, connectByProxy, hold, newKey, operator, Request, spyOn, wait } from './support.js';

let server: ZooKeeperServer;
beforeAll(async () => void (server = await ZooKeeperServer.start()));

const failure = (promise: Promise<unknown>) =>
  promise.then(
    () => Promise.reject(new Error('It did not fail')),
    (error) => error,
  );

describe('options', () => {
  it('reads settings as people type them', () => {
    const typed = { connect: ' zk1:2181, ZK2 ,[::1]:2182/shop/ ', sessionTimeout: ' 20 S', retry: { maxDelay: '20' } };
    expect(readOptions(typed)).toMatchObject({
      servers: [
        { host: 'zk1', port: 2181 },
        { host: 'ZK2', port: 2181 },
        { host: '::1', port: 2182 },
      ],
      chroot: '/shop',
      sessionTimeout: 20_000,
      minDelay: 20,
      maxDelay: 20,
    });
  });

  it.each<[any, RegExp]>([
    [undefined, /zookeeper\(\) must be an object/],
    [{}, /connect is undefined. Is its environment variable set/],
    [{ connect: ' ' }, /connect must be a string that isn't empty/],
    ...['zk:port', 'zk:0', 'zk:65536', 'zk1,,zk2', 'zk1;zk2', ':2181', '/shop', 'zk://zk1:2181', 'me:s3cret@zk1'].map(
      (connect): [any, RegExp] => [{ connect }, /connect must be servers .* such as 'zk1:2181/],
    ),
    [{ connect: 'zk/a//b' }, /chroot .* must be a ZooKeeper path/],
    [{ connect: 'zk', root: 'locks' }, /root must be a ZooKeeper path/],
    [{ connect: 'zk', root: '/a/../b' }, /root must be a ZooKeeper path/],
    [{ connect: 'zk', root: '/😀' }, /root must be a ZooKeeper path/],
    [{ connect: 'zk', sessionTimeout: 30 }, /sessionTimeout must be at least 500 ms .*'30s'/],
    [{ connect: 'zk', tls: true }, /Unknown option 'tls'/],
    [{ connect: 'zk', auth: 'me:s3cret' }, /auth must be { username, password }/],
    [{ connect: 'zk', auth: { username: 'me:s3cret' } }, /username must be .* no colon/],
    [{ connect: 'zk', auth: { username: 'me', password: undefined } }, /password must be .* variable set/],
    [{ connect: 'zk', auth: { username: 'me', pass: 's3cret' } }, /Unknown option 'pass'/],
    [{ connect: 'zk', retry: { minDelay: '2s', maxDelay: '1s' } }, /maxDelay must be at least minDelay/],
  ])('refuses %j', (options, message) => {
    expect(() => zookeeper(options)).toThrow(message);
    expect(() => zookeeper(options)).not.toThrow('s3cret');
  });
});

describe('start-up', () => {
  const silentPort = async () => {
    const proxy = await Proxy.start(server.port);
    proxy.drop();
    return proxy.port;
  };

  it.each([
    ['refuses connections', freePort],
    ['never answers', silentPort],
  ])('fails at the timeout, naming a server that %s', async (_, port) => {
    const address = `127.0.0.1:${await port()}`;
    const error = await failure(connect({ connect: address }, { signal: AbortSignal.timeout(300) }));
    expect(error).toMatchObject({ code: 'BACKEND_UNAVAILABLE', message: expect.stringContaining(address) });
  });

  it('finds the one server that works, also by its host name', async () => {
    const servers = `127.0.0.1:${await freePort()},127.0.0.1:${await silentPort()},localhost:${server.port}`;
    const backend = await connect({ connect: servers });
    expect((await hold(backend, newKey())).heard).toEqual(['held']);
  });

  it('waits for a server that starts late', async () => {
    const late = new ZooKeeperServer(await freePort());
    const [backend] = await Promise.all([connect({ connect: late.connect }), late.boot()]);
    await expect(backend.ping()).resolves.toBeUndefined();
  });

  it('backs off between attempts as configured, with jitter', async () => {
    const [port, attempts] = [await freePort(), [] as number[]];
    const rude = createServer((socket) => (attempts.push(performance.now()), socket.destroy()));
    await once(rude.listen(port, '127.0.0.1'), 'listening');
    onCleanup(() => rude.close());
    const stop = new AbortController();
    const retry = { minDelay: 100, maxDelay: 400 };
    const connecting = failure(connect({ connect: `127.0.0.1:${port}`, retry }, { signal: stop.signal }));
    await until(() => attempts.length >= 4);
    stop.abort();
    await connecting;
    for (const [index, least] of [50, 100, 200].entries()) {
      expect(attempts[index + 1]! - attempts[index]!).toBeGreaterThan(least - 2);
    }

    const { client } = await operator({ connect: server.connect, retry });
    const pauses = Array.from({ length: 50 }, () => client.backOff(2000));
    expect(pauses.every((pause) => pause >= 200 && pause <= 400)).toBe(true);
    expect(new Set(pauses).size).toBeGreaterThan(40);
  });

  /** Runs a program in a copy of the build that has no driver beside it, and gives what it prints. */
  async function printedBy(program: (connect: string) => string) {
    const folder = scratchFolder();
    cpSync('dist/esm', folder, { recursive: true });
    mkdirSync(join(folder, 'node_modules'));
    symlinkSync(realpathSync(resolve('node_modules/ms')), join(folder, 'node_modules/ms'));
    writeFileSync(join(folder, 'package.json'), '{ "type": "module" }');
    const connect = `import('./zookeeper.js')
      .then(({ zookeeper }) => zookeeper({ connect: '${server.connect}' }).connect({}))
      .catch((error) => console.log(error.message))`;
    writeFileSync(join(folder, 'main.js'), program(connect));
    return (await promisify(execFile)(process.execPath, [join(folder, 'main.js')])).stdout;
  }

  it('says what to install when the driver is missing', async () => {
    expect(await printedBy((connect) => connect)).toContain("Run 'npm install zookeeper@7'");
  });

  it('refuses to load the driver in a worker thread', async () => {
    const program = (connect: string) => `import { isMainThread, Worker } from 'node:worker_threads';
      if (isMainThread) new Worker(new URL(import.meta.url)); else ${connect}`;
    expect(await printedBy(program)).toContain('unsafe in a worker thread');
  });
});

describe('digest auth', () => {
  const auth = { username: 'shop', password: 's3cret: é' };
  const refusal = { code: 'BACKEND_UNAVAILABLE', message: expect.stringContaining('Check the auth option') };

  it('restricts every node that it creates, and logs in again after a disconnect', async () => {
    const proxy = await Proxy.start(server.port);
    const backend = await connect({ connect: `127.0.0.1:${proxy.port}/all`, auth });
    onCleanup(() => proxy.drop());
    const holder = await hold(backend, 'a');
    const waiter = await wait(await connect({ connect: `${server.connect}/all`, auth }), 'a');
    proxy.reset();
    await holder.ticket.keep(5000);
    await backend.updateSlot(1, () => 'record');
    await backend.ping();

    const [owner, stranger] = [
      await operator({ connect: server.connect, auth }),
      await operator({ connect: server.connect }),
    ];
    const paths = ['/all'];
    for (const path of paths) paths.push(...(await owner.list(path)).map((name) => `${path}/${name}`));
    expect(paths).toHaveLength(11);
    for (const path of paths) await expect(stranger.get(path)).rejects.toMatchObject(refusal);
    expect(waiter.heard).toEqual(['busy']);
  });

  it('restricts a path although the reply to its create was lost', async () => {
    const [{ backend, proxy }, stranger] = [
      await connectByProxy(server, { auth }),
      await operator({ connect: server.connect }),
    ];
    const key = newKey();
    spyOn(
      'create',
      (original, path, ...rest) => (path.endsWith(key) && proxy.drop('replies'), original(path, ...rest)),
    );
    const request = new Request(backend, key);
    await until(() => stranger.get(`/locks/${key}`));
    proxy.heal();
    await request.hears('held');
    await expect(stranger.get(`/locks/${key}`)).rejects.toMatchObject(refusal);
  });

  it.each([
    ['a wrong password', { ...auth, password: 'wr0ng' }],
    ['no login', undefined],
  ])('fails start-up with %s, and shows no password', async (_, other) => {
    await connect({ connect: `${server.connect}/private`, auth });
    const error = await failure(connect({ connect: `${server.connect}/private`, auth: other }));
    expect(error).toMatchObject(refusal);
    expect(inspect(error, { depth: 9, showHidden: true })).not.toMatch(/wr0ng|s3cret/);
  });

  it("reports a key that isn't open to it as a failure, not as contention, and keeps trying", async () => {
    const stranger = await connect({ connect: `${server.connect}/mixed` });
    const holder = await hold(await connect({ connect: `${server.connect}/mixed`, auth }), 'a');
    await until(() =>
      stranger.inspect('a').then(
        () => false,
        () => true,
      ),
    );
    const request = await new Request(stranger, 'a').hears('failed');
    expect(request.error).toMatchObject(refusal);
    await holder.release();
    expect((await request.hears('held')).heard).not.toContain('busy');
  });
});
