import { Argument, Command, Option } from 'commander';
import { InvalidOptionsError } from '../core/errors.js';
import { checkKey } from '../core/lock/keys.js';
import { DEFAULT_LIMIT, MAX_LIMIT } from '../core/operating.js';
import { integer } from '../core/option-checks.js';
import { VERSION } from '../core/version.js';
import { check } from './commands/check.js';
import { explainIds } from './commands/id.js';
import { showJobs } from './commands/jobs.js';
import { revoke, showLocks } from './commands/locks.js';
import { forget, showResult } from './commands/results.js';
import { run } from './commands/run.js';
import { printSql } from './commands/sql.js';
import { showWorkers } from './commands/workers.js';
import { EXIT } from './exit-status.js';
import { note } from './output.js';
import { connected, targetOf, type CommonFlags, type Connection } from './target.js';

const NAME = 'nestjs-distributed';

const EXAMPLES = {
  locks: ['locks --url redis://localhost:6379 --namespace shop', 'locks order: --json'],
  revoke: ['revoke order:42 --token 1798351200000000'],
  result: ['result payment:42'],
  forget: ['forget payment:42'],
  run: ['run migrations --wait 10min -- npx typeorm migration:run'],
  jobs: ['jobs --namespace shop'],
  workers: ['workers --config dist/distributed.config.js'],
  id: ['id 1189545502311006208', 'id 175928847299117063 --epoch 2015-01-01', 'id --json < ids.txt'],
  check: ['check --url postgres://app@localhost/shop'],
  sql: ['sql --schema locks', 'sql fence --dialect mysql'],
};

const STATUSES = `
Exit status:
  ${EXIT.ok}   done
  ${EXIT.failed}   check or workers found a problem, or the key could not be revoked
  ${EXIT.usage}  a wrong flag, argument, URL or config
  ${EXIT.unavailable}  the server could not be reached, or refused
  ${EXIT.lost}  run: the lock was lost, and the command was ended
  ${EXIT.busy}  run: the key is busy, and the command was not run
  Otherwise run exits with the status of its command.`;

const examples = (lines: readonly string[]): string =>
  `\nExamples:\n${lines.map((line) => `  ${NAME} ${line}`).join('\n')}`;

export const program = new Command(NAME)
  .description("Shows and mends an application's distributed locks and worker slots.")
  .version(VERSION)
  .option(
    '--url <url>',
    'the server: redis://, rediss://, valkey://, postgres:// or zookeeper:// (default: $DISTRIBUTED_URL)',
  )
  .addOption(new Option('--config <file>', "a module whose default export is the app's options").conflicts('url'))
  .option('--namespace <name>', "the app's namespace")
  .option('--strategy <name>', 'one of the named strategies of --config')
  .option('--json', 'print JSON')
  .addHelpText('after', `${examples(Object.values(EXAMPLES).flat())}\n${STATUSES}`)
  .configureHelp({ showGlobalOptions: true })
  // The value of an unknown flag may be a password.
  .configureOutput({
    outputError: (text) => note(text.replace(/^error: /, '').replace(/(unknown option '(?:--[^=']*|-\w)).*'/, "$1'")),
  })
  .exitOverride();

/** What a command does with its flags and its arguments. It resolves to its exit status, or to nothing for 0. */
type Action<Flags, Args extends unknown[]> = (flags: Flags, ...args: Args) => Promise<number | void>;

function add<Flags extends CommonFlags, Args extends unknown[]>(
  name: keyof typeof EXAMPLES,
  description: string,
  action: Action<Flags, Args>,
): Command {
  const command = program.command(name).description(description).addHelpText('after', examples(EXAMPLES[name]));
  return command.action(async () => {
    process.exitCode = (await action(command.optsWithGlobals<Flags>(), ...(command.processedArgs as Args))) ?? EXIT.ok;
  });
}

/** Gives `work` a connection to the server that the flags name. */
function onServer<Flags extends CommonFlags, Args extends unknown[]>(
  work: (connection: Connection, flags: Flags, ...args: Args) => Promise<number | void>,
): Action<Flags, Args> {
  return async (flags, ...args) => connected(await targetOf(flags), (connection) => work(connection, flags, ...args));
}

const limitOf = (value: string): number => integer('--limit', value, 1, MAX_LIMIT);
const tokenOf = (value: string): number => integer('--token', value, 0, Number.MAX_SAFE_INTEGER);
const KEY = new Argument('<key>').argParser(checkKey);

/** Without the --, the command's own flags would be taken for ours. */
function requireDashes({ args: [, ...words] }: Command): void {
  const dashes = process.argv.indexOf('--');
  if (dashes < 0 || words.length >= process.argv.length - dashes || words[0] === '')
    throw new InvalidOptionsError(`Put -- between the key and the command, as in: ${NAME} ${EXAMPLES.run[0]}`);
}

add('locks', 'who holds what, and how many wait; the most contended first', onServer(showLocks))
  .argument('[prefix]', 'only keys that begin with this text')
  .option('--limit <count>', 'how many keys to show at most', limitOf, DEFAULT_LIMIT);
add('revoke', 'take a key from its holders, who are told first', onServer(revoke))
  .addArgument(KEY)
  .option('--token <token>', 'only the holder with this token, as locks shows it', tokenOf);
add('result', 'whether once has a result for a key, and until when', onServer(showResult)).addArgument(KEY);
add('forget', "remove a key's result, so that the next call runs again", onServer(forget)).addArgument(KEY);
add('run', 'run a command under a lock, with no shell', run)
  .usage('<key> [options] -- <command...>')
  .addArgument(KEY)
  .argument('<command...>')
  .option('--wait <duration>', 'how long to wait for the key, such as 0, 10min or Infinity (default: 10s)')
  .option('--ttl <duration>', 'how long the key stays taken if this process dies (default: 30s)')
  .hook('preAction', requireDashes)
  .addHelpText('after', STATUSES);
add('jobs', "each scheduled job's last tick, and who is running it now", onServer(showJobs));
add('workers', 'the worker slots of ids: owner, expiry, mark and layout', onServer(showWorkers));
add('id', 'explain ids, with no server', explainIds)
  .argument('[id...]', 'with none, or with -, they are read from standard input')
  .option('--epoch <time>', 'the epoch, as a date or in Unix milliseconds')
  .option('--bits <widths>', 'the bits of timestamp/datacenter/worker/sequence (default: 41/5/5/12)');
add('check', 'try what the strategy relies on, and say how to mend what fails', check);
add('sql', 'print the PostgreSQL schema or the fence table', printSql)
  .argument('[what]', 'postgres (the default) or fence')
  .option('--schema <name>', 'for postgres: the name of the schema')
  .option('--dialect <dialect>', 'for fence: postgres (the default) or mysql')
  .option('--table <name>', 'for fence: the name of the table');
