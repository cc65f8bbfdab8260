#!/usr/bin/env node
import { CommanderError } from 'commander';
import { ignore, messageOf } from '../core/caught.js';
import { EXIT, statusOf } from './exit-status.js';
import { note } from './output.js';
import { program } from './program.js';

// A reader that has left, such as `head`, is no reason to crash, least of all while a command runs under a lock.
for (const stream of [process.stdout, process.stderr]) stream.on('error', ignore);

void program
  .parseAsync()
  .catch((error: unknown) => {
    if (error instanceof CommanderError) {
      process.exitCode = error.exitCode === 0 ? EXIT.ok : EXIT.usage;
    } else {
      note(messageOf(error));
      process.exitCode = statusOf(error);
    }
  })
  // A --config module may have opened connections of its own, which would keep the process alive.
  .then(() => process.stdout.write('', () => process.stderr.write('', () => process.exit())));
