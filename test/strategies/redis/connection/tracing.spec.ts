import { beforeAll, expect, test } from '@jest/globals';
import { Child } from '../../../support/child.js';
import { startNodes } from '../redlock/support.js';

let app: Child;
beforeAll(async () => {
  app = await Child.start('traced-redis', { urls: (await startNodes(3)).map(({ url }) => url) });
});

test.each(['client', 'url', 'redlock'])(
  "with %s, no key or result is in the driver's spans, and the app's own spans are whole",
  async (form) => {
    const { spans, published, inRequest } = await app.call('run', form, 'hunter2');
    expect(JSON.stringify([spans, published])).not.toContain('hunter2');
    expect(inRequest).toEqual(['get inside', 'eval return ARGV[1] 0 own']);
    expect(published).toEqual(expect.arrayContaining(['get inside', 'eval return ARGV[1] 0 own', 'evalsha']));
  },
);
