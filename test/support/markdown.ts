import { readFileSync } from 'node:fs';

const FENCE = /^( *)```(\w*).*\n([^]*?)^\1```$/gm;

/** A page's fenced blocks, each with the number of the line that opens it. */
export function blocksOf(page: string) {
  const text = readFileSync(page, 'utf8');
  return Array.from(text.matchAll(FENCE), ({ 2: language, 3: code, index }) => ({
    language: language!,
    code: code!,
    line: text.slice(0, index).split('\n').length,
  }));
}

const proseOf = (page: string) => readFileSync(page, 'utf8').replace(FENCE, '');

/** The targets of a page's links, inline and by reference. */
export function linksOf(page: string) {
  const links = proseOf(page)
    .replace(/`[^`\n]*`/g, '')
    .matchAll(/\]\(([^)\s]+)[^)]*\)|^\[[^\]]+\]: (\S+)/gm);
  return Array.from(links, ([, inline, reference]) => (inline ?? reference)!);
}

/** The anchors that GitHub gives a page's headings. */
export function anchorsOf(page: string) {
  return Array.from(proseOf(page).matchAll(/^#+ (.*)/gm), ([, title]) =>
    title!
      .toLowerCase()
      .replace(/[^\p{L}\p{N}_ -]/gu, '')
      .replaceAll(' ', '-'),
  );
}
