import { Command, CommanderError, Option } from 'commander';
import { InvalidOptionsError } from '../core/errors.js';
import { VERSION } from '../core/version.js';
import { check } from './commands/check.js';
import { explainIds } from './commands/id.js';
import { showJobs } from './commands/jobs.js';
import { revoke, showLocks } from './commands/locks.js';
import { forget, showResult } from './commands/results.js';
import { run } from './commands/run.js';
import { printSql } from './commands/sql.js';
import { showWorkers } from './commands/workers.js';
import { EXIT, statusOf } from './exit-status.js';
import { messageOf, note } from './output.js';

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

/** Runs one command line, and resolves to its exit status. */
export async function main(argv: readonly string[]): Promise<number> {
  let status: number = EXIT.ok;
  try {
    await programOf(argv, (result) => (status = result)).parseAsync(argv, { from: 'user' });
    return status;
  } catch (error) {
    if (error instanceof CommanderError) return error.exitCode === 0 ? EXIT.ok : EXIT.usage;
    note(messageOf(error));
    return statusOf(error);
  }
}

function programOf(argv: readonly string[], onStatus: (status: number) => void): Command {
  const program = new Command(NAME)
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

  function add(name: keyof typeof EXAMPLES, description: string, act: (command: Command) => Promise<number>): Command {
    const command = program.command(name).description(description).addHelpText('after', examples(EXAMPLES[name]));
    return command.action(async () => onStatus(await act(command)));
  }

  add('locks', 'who holds what, and how many wait; the most contended first', (line) =>
    showLocks(line.args[0], line.optsWithGlobals()),
  )
    .argument('[prefix]', 'only keys that begin with this text')
    .option('--limit <count>', 'how many keys to show at most (default: 1000)');
  add('revoke', 'take a key from its holders, who are told first', (line) =>
    revoke(line.args[0]!, line.optsWithGlobals()),
  )
    .argument('<key>')
    .option('--token <token>', 'only the holder with this token, as locks shows it');
  add('result', 'whether once has a result for a key, and until when', (line) =>
    showResult(line.args[0]!, line.optsWithGlobals()),
  ).argument('<key>');
  add('forget', "remove a key's result, so that the next call runs again", (line) =>
    forget(line.args[0]!, line.optsWithGlobals()),
  ).argument('<key>');
  add('run', 'run a command under a lock, with no shell', (line) => {
    const [key, ...command] = line.args;
    // Without the --, the command's own flags would be taken for ours.
    if (!argv.includes('--') || command.length >= argv.length - argv.indexOf('--') || command[0] === '') {
      throw new InvalidOptionsError(`Put -- between the key and the command, as in: ${NAME} ${EXAMPLES.run[0]}`);
    }
    return run(key!, command, line.optsWithGlobals());
  })
    .usage('<key> [options] -- <command...>')
    .argument('<key>')
    .argument('<command...>')
    .option('--wait <duration>', 'how long to wait for the key, such as 0, 10min or Infinity (default: 10s)')
    .option('--ttl <duration>', 'how long the key stays taken if this process dies (default: 30s)')
    .addHelpText('after', STATUSES);
  add('jobs', "each scheduled job's last tick, and who is running it now", (line) => showJobs(line.optsWithGlobals()));
  add('workers', 'the worker slots of ids: owner, expiry, mark and layout', (line) =>
    showWorkers(line.optsWithGlobals()),
  );
  add('id', 'explain ids, with no server', (line) => explainIds(line.args, line.optsWithGlobals()))
    .argument('[id...]', 'with none, or with -, they are read from standard input')
    .option('--epoch <time>', 'the epoch, as a date or in Unix milliseconds')
    .option('--bits <widths>', 'the bits of timestamp/datacenter/worker/sequence (default: 41/5/5/12)');
  add('check', 'try what the strategy relies on, and say how to mend what fails', (line) =>
    check(line.optsWithGlobals()),
  );
  add('sql', 'print the PostgreSQL schema or the fence table', (line) =>
    printSql(line.args[0] ?? 'postgres', line.optsWithGlobals()),
  )
    .argument('[what]', 'postgres (the default) or fence')
    .option('--schema <name>', 'for postgres: the name of the schema')
    .option('--dialect <dialect>', 'for fence: postgres (the default) or mysql')
    .option('--table <name>', 'for fence: the name of the table');
  return program;
}
