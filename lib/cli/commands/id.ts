import { text } from 'node:stream/consumers';
import { messageOf } from '../../core/caught.js';
import { InvalidOptionsError } from '../../core/errors.js';
import { invalid } from '../../core/option-checks.js';
import { explain } from '../../core/snowflake/layout.js';
import { snowflakeSettings, type SnowflakeOptions } from '../../core/snowflake/snowflake.options.js';
import { EXIT } from '../exit-status.js';
import { note, print, printJson } from '../output.js';
import { loadConfig, type CommonFlags } from '../target.js';

/** One id with a comma after every three digits, and not a list of small ones. */
const GROUPED_DIGITS = /(?<![\d,])\d{1,3}(,\d{3}){3,}(?!\d)/g;

type Flags = CommonFlags & { epoch?: string; bits?: string };

/** Explains each id that it can, and names the others on standard error. */
export async function explainIds(flags: Flags, written: readonly string[]): Promise<number> {
  const configured = flags.config === undefined ? undefined : (await loadConfig(flags.config)).snowflake;
  const { epoch, bits }: SnowflakeOptions = configured || {};
  const { layout } = snowflakeSettings({
    epoch: flags.epoch ?? epoch,
    bits: flags.bits === undefined ? bits : bitsOf(flags.bits),
  });
  const words = await wordsOf(written);
  const ids = words.flatMap((word) => {
    try {
      return layout.read(word);
    } catch (error) {
      note(messageOf(error));
      return [];
    }
  });
  if (flags.json) printJson(ids.map((id) => ({ id: `${id}`, ...layout.decompose(id) })));
  else if (ids.length > 0) print(ids.map((id) => explain(layout, id)).join('\n\n'));
  return ids.length === words.length ? EXIT.ok : EXIT.usage;
}

/** Takes ids as they are pasted from JSON, CSV, SQL or a spreadsheet. */
async function wordsOf(written: readonly string[]): Promise<string[]> {
  const sources = written.length === 0 && !process.stdin.isTTY ? ['-'] : written;
  const piped = sources.includes('-') ? await text(process.stdin) : '';
  const words = sources
    .map((source) => (source === '-' ? piped : source))
    .join(' ')
    .replace(GROUPED_DIGITS, (id) => id.replaceAll(',', ''))
    .match(/[^\s,;"'`[\]()]+/g);
  if (words) return words;
  throw new InvalidOptionsError('Which ids? Give them as arguments, or on standard input.');
}

function bitsOf(written: string): Record<string, string | undefined> {
  const [timestamp, datacenter, worker, sequence, ...rest] = written.split('/');
  if (sequence !== undefined && rest.length === 0) return { timestamp, datacenter, worker, sequence };
  throw invalid('--bits', written, 'the widths of timestamp, datacenter, worker and sequence, such as 41/5/5/12');
}
