import { readFileSync } from 'node:fs';
import { blocksOf } from '../support/markdown.js';

export const firstBlock = (page: string, language: string) =>
  blocksOf(page).find((block) => block.language === language)?.code;

/** The README's application, moved to a strategy as its table says, and the arguments of npm that install the driver. */
export function readmeExample(strategy?: string, readme = 'README.md') {
  const source = firstBlock(readme, 'ts')!;
  if (!strategy) return { source, install: [] };
  const row = readFileSync(readme, 'utf8')
    .split('\n')
    .find((line) => line.startsWith('|') && line.includes(`import { ${strategy} }`))!;
  const [install, importLine, call] = Array.from(row.matchAll(/`([^`]+)`/g), ([, code]) => code!);
  return { source: `${importLine}\n${source.replace('forRoot()', call!)}`, install: install!.split(' ').slice(1) };
}
