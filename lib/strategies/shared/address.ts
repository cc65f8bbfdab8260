import { InvalidOptionsError } from '../../core/errors.js';
import { flag, text } from '../../core/option-checks.js';

export function isBlank(value: unknown): boolean {
  return value === undefined || value === null || value === '';
}

/** Reads a URL, for the caller to parse. */
export function urlText(name: string, value: unknown): string {
  const written = text(name, value);
  if (/^["'`]/.test(written)) {
    throw new InvalidOptionsError(
      `${name} begins with a quotation mark. Take the quotes off where it is set: docker --env-file, for one, keeps them.`,
    );
  }
  return written;
}

/** Turns Node's TLS options, as the environment gives them, into what Node takes. Blank ones are left out. */
export function readTlsOptions(name: string, given: { key?: unknown }): object {
  // pg makes `key` a hidden property of the object that the app's own pool was given, so a spread would lose it.
  const entries = Object.entries<unknown>({ ...given, key: given.key });
  const tls = Object.fromEntries(entries.filter(([, each]) => !isBlank(each)));
  // To Node, 'false' is true.
  if (typeof tls.rejectUnauthorized === 'string')
    tls.rejectUnauthorized = flag(`rejectUnauthorized of ${name}`, tls.rejectUnauthorized);
  // Where the server's certificate isn't checked, any `ca` works.
  for (const part of tls.rejectUnauthorized === false ? ['cert', 'key'] : ['ca', 'cert', 'key'])
    if (typeof tls[part] === 'string') tls[part] = pemOf(`${part} of ${name}`, tls[part]);
  return tls;
}

/** An environment variable often has `\n` in place of each line break. */
function pemOf(name: string, value: string): string {
  if (value.includes('-----BEGIN')) return value.replaceAll('\\n', '\n');
  throw new InvalidOptionsError(`${name} must be the content of a PEM file. For a path, pass readFileSync(path).`);
}
