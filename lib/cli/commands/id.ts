import { invalid } from '../../core/option-checks.js';
import { explain } from '../../core/snowflake/explain.js';
import { snowflakeSettings, type SnowflakeOptions } from '../../core/snowflake/snowflake.options.js';
import { EXIT } from '../exit-status.js';
import { print, printJson } from '../output.js';
import { loadConfig, type CommonFlags } from '../target.js';

export async function explainIds(
  written: readonly string[],
  flags: CommonFlags & { epoch?: string; bits?: string },
): Promise<number> {
  const configured = flags.config === undefined ? undefined : (await loadConfig(flags.config)).snowflake;
  const { epoch, bits }: SnowflakeOptions = configured || {};
  const { layout } = snowflakeSettings({
    epoch: flags.epoch ?? epoch,
    bits: flags.bits === undefined ? bits : bitsOf(flags.bits),
  });
  const ids = written.map((id) => layout.read(id.trim()));
  if (flags.json) printJson(ids.map((id) => ({ id: `${id}`, ...layout.decompose(id) })));
  else print(ids.map((id) => explain(layout, id)).join('\n\n'));
  return EXIT.ok;
}

function bitsOf(written: string): Record<string, string | undefined> {
  const [timestamp, datacenter, worker, sequence, ...rest] = written.split('/');
  if (sequence !== undefined && rest.length === 0) return { timestamp, datacenter, worker, sequence };
  throw invalid('--bits', written, 'the widths of timestamp, datacenter, worker and sequence, such as 41/5/5/12');
}
