import { unescape } from 'node:querystring';
import type { ConnectionOptions } from 'node:tls';
import { InvalidOptionsError } from '../../core/errors.js';
import { urlText } from '../shared/address.js';

/** A password, or a function that gives one for each new connection. */
export type Password = string | (() => string | Promise<string>);

/** Where one connection goes. `pg` forgets a password that is given beside a URL, so it is kept apart. */
export interface Endpoint {
  readonly config: Readonly<Record<string, unknown>>;
  readonly password: Password | undefined;
  /** The files that the URL names, by the TLS option that each stands for. Each new connection reads them. */
  readonly tlsFiles?: readonly (readonly [option: string, path: string])[];
}

/** The URL's parameters that name a file, by the TLS option that each stands for. */
const TLS_FILES = { ca: 'sslrootcert', cert: 'sslcert', key: 'sslkey' };
const TLS_PARAMETERS = ['ssl', 'sslmode', ...Object.values(TLS_FILES)];

/** The address in `url` or `listen`, and how the other options combine with it. */
export class PostgresUrl {
  readonly #href: string;
  readonly #url: URL;

  constructor(option: string, value: unknown) {
    const name = `${option} in postgres()`;
    const href = (this.#href = urlText(name, value));
    // A Unix socket's URL has no host before the path, but one in its query.
    const url = URL.parse(href.replace(/@\/(?=.*[?&]host=)/, '@socket/'));
    // A raw / ? or # in a password ends the host early, which puts the rest of it, and the @, into another part.
    if (
      !url ||
      !/^postgres(ql)?:$/.test(url.protocol) ||
      !(url.hostname || url.searchParams.get('host')) ||
      url.hostname.includes(',') ||
      /@/.test(url.pathname + url.hash + [...url.searchParams.keys()].join()) ||
      /%(?![\da-f]{2})/i.test(href)
    ) {
      throw new InvalidOptionsError(
        `${name} must look like postgres://user:password@host:5432/database, with one host, and with any / ? # or % in ` +
          'the password percent-encoded. The value is not shown, as it may hold a password.',
      );
    }
    // pg takes any other word for an object of TLS options, and then throws where nothing can catch it.
    if (!/^(true|1|0|no-verify)$/.test(url.searchParams.get('ssl') ?? '0'))
      throw new InvalidOptionsError(
        `${name} has a value for ssl that pg can't read. Write ssl=true or sslmode=disable.`,
      );
    this.#url = url;
  }

  /** Whether it has Prisma's parameter, which `pg` ignores. */
  get namesSchema(): boolean {
    return this.#url.searchParams.has('schema');
  }

  /** The first of the options that says something else than the URL. */
  conflictWith(options: Record<string, unknown>): string | undefined {
    const { hostname, port, pathname, username } = this.#url;
    const inUrl: Record<string, unknown> = {
      connectionString: this.#href,
      host: this.#part('host', hostname).replace(/^\[(.*)\]$/, '$1'),
      port: Number(this.#part('port', port) || 5432),
      database: unescape(pathname.slice(1)),
      user: this.#part('user', username),
      password: this.#password || options.password,
    };
    const name = Object.keys(inUrl).find((each) => options[each] !== undefined && options[each] !== inUrl[each]);
    return name ?? (this.#agreesWith(options.ssl) ? undefined : 'ssl');
  }

  /** Where the two agree on TLS, the URL's parameters move into the option `ssl`, which `pg` would otherwise drop. */
  endpoint(config: Record<string, unknown>, givenPassword: Password | undefined): Endpoint {
    const password = this.#password ? undefined : givenPassword;
    const { ssl } = config;
    // If a URL has a space, pg encodes all of it again, which garbles an escape such as %2F.
    const href = this.#href.replaceAll(' ', '%20');
    if (this.#tlsMode === undefined || !ssl || ssl === true || !this.#agreesWith(ssl))
      return { config: { ...config, connectionString: href }, password };

    const isTls = (parameter: string): boolean => TLS_PARAMETERS.includes(parameter.split('=')[0]!);
    const connectionString = href.replace(/(?<=\?).*/, (query) =>
      query
        .split('&')
        .filter((parameter) => !isTls(parameter))
        .join('&'),
    );
    const tls = { ...(this.#tlsMode === 'no-verify' && { rejectUnauthorized: false }), ...tlsOptionsOf(ssl) };
    return { config: { ...config, connectionString, ssl: tls }, password, tlsFiles: this.#tlsFiles };
  }

  get #password(): string {
    return this.#part('password', this.#url.password);
  }

  get #tlsFiles(): [string, string][] {
    const { searchParams } = this.#url;
    return Object.entries(TLS_FILES)
      .filter(([, parameter]) => searchParams.get(parameter))
      .map(([option, parameter]) => [option, searchParams.get(parameter)!]);
  }

  /** In the words of `sslmode`, or `undefined` if the URL says nothing about TLS. */
  get #tlsMode(): string | undefined {
    const { searchParams } = this.#url;
    const mode = searchParams.get('sslmode') ?? (this.#tlsFiles.length > 0 ? 'require' : searchParams.get('ssl'));
    return mode === '0' ? 'disable' : (mode ?? undefined);
  }

  #agreesWith(ssl: unknown): boolean {
    const mode = this.#tlsMode;
    if (mode === undefined || ssl === undefined) return true;
    if (mode === 'disable' || ssl === false) return mode === 'disable' && ssl === false;
    const tls = tlsOptionsOf(ssl);
    if (this.#tlsFiles.some(([option]) => option in tls)) return false;
    if (mode === 'no-verify') return !(tls.rejectUnauthorized ?? tls.ca);
    return !mode.startsWith('verify-') || tls.rejectUnauthorized !== false;
  }

  /** A parameter overrides the part of the same meaning. */
  #part(parameter: string, part: string): string {
    return this.#url.searchParams.get(parameter) || unescape(part);
  }
}

function tlsOptionsOf(ssl: unknown): ConnectionOptions {
  if (typeof ssl !== 'object') return ssl === 'no-verify' ? { rejectUnauthorized: false } : {};
  return ssl as ConnectionOptions;
}
