import { quote } from '../../core/lock/keys.js';
import { print, printJson, relativeTime } from '../output.js';
import { inNamespace, type CommonFlags, type Connection, type Target } from '../target.js';

const noResult = (key: string, target: Target): string =>
  `No result is stored for ${quote(key)}${inNamespace(target)} One that was stored in a transaction is a row in the app's database.`;

/** It never shows the result itself, which is some user's data. */
export async function showResult({ strategy, target }: Connection, flags: CommonFlags, key: string): Promise<void> {
  strategy.require('once');
  const expiresAt = await strategy.ask('new', key, (backend) => backend.results!.expiry(key));
  if (flags.json) printJson({ key, stored: expiresAt !== undefined, expiresAt });
  else if (!expiresAt) print(noResult(key, target));
  else print(`A result is stored for ${quote(key)} until ${expiresAt.toJSON()} (${relativeTime(expiresAt)}).`);
}

export async function forget({ locks, target }: Connection, flags: CommonFlags, key: string): Promise<void> {
  const forgotten = await locks.forget(key);
  if (flags.json) printJson({ key, forgotten });
  else print(forgotten ? `Forgot the result of ${quote(key)}. The next call runs again.` : noResult(key, target));
}
