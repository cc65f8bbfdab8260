import { checkKey, quote } from '../../core/lock/keys.js';
import { EXIT } from '../exit-status.js';
import { printJson, printLine, relativeTime } from '../output.js';
import { connected, inNamespace, targetOf, type CommonFlags, type Target } from '../target.js';

const noResult = (key: string, target: Target): string =>
  `No result is stored for ${quote(key)}${inNamespace(target)} One that was stored in a transaction is a row in the app's database.`;

/** It never shows the result itself, which is some user's data. */
export async function showResult(key: string, flags: CommonFlags): Promise<number> {
  checkKey(key);
  const target = await targetOf(flags);
  const expiresAt = await connected(target, ({ strategy }) => {
    strategy.require('once');
    return strategy.ask('new', key, (backend) => backend.results!.expiry(key));
  });
  if (flags.json) printJson({ key, stored: expiresAt !== undefined, expiresAt });
  else if (!expiresAt) printLine(noResult(key, target));
  else printLine(`A result is stored for ${quote(key)} until ${expiresAt.toJSON()} (${relativeTime(expiresAt)}).`);
  return EXIT.ok;
}

export async function forget(key: string, flags: CommonFlags): Promise<number> {
  checkKey(key);
  const target = await targetOf(flags);
  const forgotten = await connected(target, ({ locks }) => locks.forget(key));
  if (flags.json) printJson({ key, forgotten });
  else printLine(forgotten ? `Forgot the result of ${quote(key)}. The next call runs again.` : noResult(key, target));
  return EXIT.ok;
}
