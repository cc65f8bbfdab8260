import { createHash } from 'node:crypto';
import { inspect } from 'node:util';
import { beforeAll, describe, expect, it } from '@jest/globals';
import type { AclEntry } from '../../../lib/strategies/zookeeper/client/driver.js';
import { readAcls } from '../../../lib/strategies/zookeeper/client/read-acls.js';
import { onCleanup } from '../../support/cleanup.js';
import { Proxy } from '../../support/proxy.js';
import { until } from '../../support/time.js';
import { ZooKeeperServer } from '../../support/zookeeper-server.js';
import { connect, connectByProxy, failure, hold, newKey, operator, Request, spyOn, wait } from './support.js';

let server: ZooKeeperServer;
beforeAll(async () => void (server = await ZooKeeperServer.start()));

const auth = { username: 'shop', password: 's3cret: é' };
const refusal = { code: 'BACKEND_UNAVAILABLE', message: expect.stringContaining('Check the auth option') };

describe('digest auth', () => {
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
    proxy.drop('replies');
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

describe('under a root that an administrator made', () => {
  const [READ, CREATE, ALL] = [1, 4, 31];
  const boss = { username: 'boss', password: 'b0ss' };
  const login = ({ username, password }: typeof auth) => `${username}:${password}`;
  const digest = (user: typeof auth, perm = ALL): AclEntry => {
    const hash = createHash('sha1').update(login(user)).digest('base64');
    return { perm, scheme: 'digest', auth: `${user.username}:${hash}` };
  };
  const world = (perm: number): AclEntry => ({ perm, scheme: 'world', auth: 'anyone' });

  async function make(path: string, acl: AclEntry[]) {
    const admin = await operator({ connect: server.connect, auth: boss });
    await admin.ensure(path);
    expect(await admin.session.call((to, reply) => to.restrict(path, acl, reply))).toEqual([0]);
    return admin;
  }

  async function aclOf(path: string) {
    const address = { host: '127.0.0.1', port: server.port };
    return (await readAcls(address, login(boss), [path], AbortSignal.timeout(30_000)))[0];
  }

  it("gives its nodes the root's ACL, so that the administrator gets in and a stranger deletes nothing", async () => {
    const admin = await make('/team', [digest(boss), digest(auth), world(READ)]);
    const backend = await connect({ connect: `${server.connect}/team`, auth });
    await (await hold(backend, 'a')).ticket.keep(60_000);
    await backend.updateSlot(1, () => 'record');
    await backend.ping();
    const paths = ['/team'];
    for (const path of paths) paths.push(...(await admin.list(path)).map((name) => `${path}/${name}`));
    expect(paths).toHaveLength(10);
    const stranger = await operator({ connect: server.connect });
    for (const path of paths.slice(1)) {
      expect(await aclOf(path)).toEqual([digest(auth), digest(boss)]);
      await expect(stranger.delete(path)).rejects.toMatchObject(refusal);
    }
  });

  it('passes on an ACL by address, which needs no login', async () => {
    const address = { scheme: 'ip', auth: '127.0.0.1' };
    await make('/by-address', [digest(boss), { ...address, perm: READ | CREATE }, world(READ)]);
    const holder = await hold(await connect({ connect: server.connect, root: '/by-address' }), 'a');
    expect(await aclOf('/by-address/a')).toEqual([{ ...address, perm: ALL }, world(READ)]);
    await holder.release();
  });

  it('puts no node under a path that is still open, also if its maker died before restricting it', async () => {
    const admin = await make('/strict', [digest(boss), digest(auth)]);
    await admin.create('/strict/abandoned', 'nestjs-distributed');
    await admin.create('/strict/chosen', '');
    const backend = await connect({ connect: server.connect, root: '/strict', auth });
    const sent: string[] = [];
    spyOn(
      'create',
      (original, path, ...rest) => (sent.push(`create ${path.split('_c_')[0]}`), original(path, ...rest)),
    );
    spyOn('restrict', (original, path, ...rest) => (sent.push(`restrict ${path}`), original(path, ...rest)));
    for (const key of ['fresh', 'abandoned']) {
      sent.length = 0;
      await hold(backend, key);
      expect(sent.slice(0, 3)).toEqual([`create /strict/${key}`, `restrict /strict/${key}`, `create /strict/${key}/`]);
    }
    await hold(backend, 'chosen');
    expect(await aclOf('/strict/chosen')).toEqual([world(ALL)]);
  });

  it('uses a path that was made for it, though it may create none', async () => {
    const admin = await make('/fixed/job', [digest(auth)]);
    await admin.session.call((to, reply) => to.restrict('/fixed', [digest(boss), digest(auth, READ)], reply));
    const backend = await connect({ connect: server.connect, root: '/fixed', auth });
    expect((await hold(backend, 'job')).heard).toEqual(['held']);
    expect((await new Request(backend, 'other').hears('failed')).error).toMatchObject(refusal);
  });

  it('keeps worker ids and holds under its root if it may create nothing else, and says so', async () => {
    await make('/closed/ours', [digest(auth)]);
    const admin = await make('/closed', [digest(boss)]);
    const options = { connect: `${server.connect}/closed`, root: '/ours', auth };
    const first = await connect(options);
    await first.updateSlot(1, () => 'record');
    await (await hold(first, 'a')).ticket.keep(60_000);
    expect(first.logs).toEqual([expect.stringContaining('Worker ids are kept in /closed/ours/%nestjs-distributed')]);
    expect((await first.operating!.list('', 10)).map(({ key }) => key)).toEqual(['a']);

    // Ids would repeat if later instances went to the usual place.
    await admin.ensure('/closed/nestjs-distributed');
    const seen: unknown[] = [];
    await (await connect(options)).updateSlot(1, (stored) => void seen.push(stored));
    expect(seen).toEqual(['record']);
  });
});
