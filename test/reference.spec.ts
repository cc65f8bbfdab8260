import { readFileSync } from 'node:fs';
import { createRequire } from 'node:module';
import { expect, test } from '@jest/globals';

const ts: typeof import('typescript') = createRequire(import.meta.url)('typescript');
// With only our own files, the compiler takes a fraction of the time.
const program = ts.createProgram(ts.sys.readDirectory('lib', ['.ts']), {
  noResolve: true,
  types: [],
  lib: ['lib.es5.d.ts'],
});
const checker = program.getTypeChecker();

/** The pages that list the members of each entry point's exports. */
const PAGES = {
  'lib/index.ts': ['reference'],
  'lib/redis.ts': ['redis', 'redlock'],
  'lib/postgres.ts': ['postgres'],
  'lib/zookeeper.ts': ['zookeeper'],
  'lib/opentelemetry.ts': ['operating'],
  'lib/testing/index.ts': ['reference'],
};
/** The strategy contract, which its doc comments define, and what only Nest, OpenTelemetry or we ourselves call. */
const NOT_FOR_USERS =
  /^(Strategy|StrategyContext|Backend|LockRequest|Ticket|TicketObserver|Results|Leases|TickRecords|Turns|Operating|Finding|RedisClient|LockInterceptor|DistributedInstrumentation)\.|^ParseSnowflakePipe\.transform$/;

/** The words that a page sets as code. */
const codeIn = (...pages: string[]) =>
  new Set(
    pages
      .flatMap((page) => readFileSync(`docs/${page}.md`, 'utf8').match(/`[^`\n]+`/g)!)
      .flatMap((code) => code.split(/\W+/)),
  );

const exportsOf = (entry: string) =>
  checker
    .getExportsOfModule(checker.getSymbolAtLocation(program.getSourceFile(entry)!)!)
    .map((symbol) => (symbol.flags & ts.SymbolFlags.Alias ? checker.getAliasedSymbol(symbol) : symbol));

const membersOf = (entry: string) =>
  exportsOf(entry)
    .filter(({ flags }) => flags & (ts.SymbolFlags.Class | ts.SymbolFlags.Interface | ts.SymbolFlags.TypeAlias))
    .flatMap((owner) =>
      checker
        .getPropertiesOfType(checker.getDeclaredTypeOfSymbol(owner))
        .filter(
          ({ name, declarations: [declaration] = [] }) => /^[a-z]/.test(name) && declaration && isPublic(declaration),
        )
        .map((member) => ({ member, title: `${owner.name}.${member.name}` })),
    )
    .filter(({ title }) => !NOT_FOR_USERS.test(title));

function isPublic(declaration: import('typescript').Declaration) {
  const hidden = ts.getCombinedModifierFlags(declaration) & ts.ModifierFlags.NonPublicAccessibilityModifier;
  const internal = ts.getJSDocTags(declaration).some(({ tagName }) => tagName.text === 'internal');
  return declaration.getSourceFile().fileName.startsWith('lib/') && !hidden && !internal;
}

test.each(Object.entries(PAGES))(
  'the manual lists each export of %s, and each of their options and members',
  (entry, pages) => {
    const [inReference, inPages] = [codeIn('reference'), codeIn(...pages)];
    expect(
      exportsOf(entry)
        .map(({ name }) => name)
        .filter((name) => !inReference.has(name)),
    ).toEqual([]);
    expect(
      membersOf(entry)
        .filter(({ member }) => !inPages.has(member.name))
        .map(({ title }) => title),
    ).toEqual([]);
  },
);

test('the editor explains each option and each method', () => {
  const explained = Object.keys(PAGES)
    .flatMap(membersOf)
    .filter(({ title }) => /^\w+(Options|Service|Kit)\.|^Lock\./.test(title));
  expect(explained.length).toBeGreaterThan(100);
  const bare = explained.filter(({ member }) => member.getDocumentationComment(checker).length === 0);
  expect(bare.map(({ title }) => title)).toEqual([]);
});

test('the reference lists each error code', () => {
  const codes = readFileSync('lib/core/errors.ts', 'utf8').match(/(?<=readonly code = ')\w+/g)!;
  expect(codes.filter((code) => !codeIn('reference').has(code))).toEqual([]);
});
