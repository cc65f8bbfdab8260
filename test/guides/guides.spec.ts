import { mkdirSync, mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { createRequire } from 'node:module';
import { resolve } from 'node:path';
import { blocksOf } from '../support/markdown.js';
import { guideCases } from './follow.js';

const require = createRequire(import.meta.url);
const compilerOptions = { ...require('../../tsconfig.json').compilerOptions, module: 'esnext' };

rmSync('build/guides', { recursive: true, force: true });
mkdirSync('build/guides', { recursive: true });

/** Inside the checkout, which has every package that a guide names. */
async function build(files: Record<string, string>) {
  const folder = mkdtempSync(resolve('build/guides/app-'));
  for (const [name, source] of Object.entries(files)) {
    const { outputText } = require('typescript').transpileModule(source, { compilerOptions });
    writeFileSync(`${folder}/${name.replace(/ts$/, 'js')}`, outputText);
  }
  return `${folder}/main.js`;
}

guideCases(build);

// This guide's examples are files of tests, which join those above.
for (const { code } of blocksOf('docs/guides/testing.md')) await import(await build({ 'main.ts': code }));
