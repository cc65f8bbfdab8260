export const percentile = (values: number[], share: number) =>
  values.toSorted((a, b) => a - b)[Math.ceil(values.length * share) - 1] ?? NaN;

export const median = (values: number[]) => percentile(values, 0.5);

export const figure = (value: number) =>
  Number.isNaN(value) ? '' : value.toLocaleString('en', { maximumSignificantDigits: 3 });

/** Progress goes to standard error, so that standard output is a Markdown report. */
export const progress = (line: string) => console.error(line);

export function printTable(title: string, head: string[], rows: string[][]) {
  const lines = [head, head.map(() => '---'), ...rows].map((cells) => `| ${cells.join(' | ')} |`);
  console.log(`\n### ${title}\n\n${lines.join('\n')}\n`);
}
