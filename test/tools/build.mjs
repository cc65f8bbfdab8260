// Builds the package into dist/, as ESM and CommonJS.
// With --tests it only transpiles, for child processes: lib/ into dist/esm, and test/, sample/ and bench/ into build/.
import { execFileSync } from 'node:child_process';
import { mkdirSync, readdirSync, readFileSync, rmSync, statSync, writeFileSync } from 'node:fs';
import { createRequire } from 'node:module';
import { dirname, join } from 'node:path';

const require = createRequire(import.meta.url);
const modified = (file) => statSync(file, { throwIfNoEntry: false })?.mtimeMs ?? 0;

function transpile(from, to) {
  for (const name of modified(from) ? readdirSync(from, { recursive: true }) : []) {
    if (!name.endsWith('.ts') || /\.(spec|d)\.ts$|node_modules/.test(name)) continue;
    const [source, target] = [join(from, name), join(to, name.replace(/ts$/, 'js'))];
    if (modified(target) > modified(source)) continue;
    const compilerOptions = { ...require('../../tsconfig.json').compilerOptions, module: 'esnext' };
    mkdirSync(dirname(target), { recursive: true });
    writeFileSync(
      target,
      require('typescript').transpileModule(readFileSync(source, 'utf8'), { compilerOptions }).outputText,
    );
  }
}

/** The suite starts these programs hundreds of times. As a bundle, Nest loads in a fifth of the time. */
function bundle(...fixtures) {
  const unusedByNest = ['mqtt', '@nats-io/*', 'amqp*', 'kafkajs', '@grpc/*', 'class-*', '@nestjs/websockets'];
  rmSync('build/test/bundles', { recursive: true, force: true });
  require('esbuild').buildSync({
    entryPoints: fixtures.map((name) => `build/test/fixtures/${name}.js`),
    outdir: 'build/test/bundles',
    bundle: true,
    splitting: true,
    format: 'esm',
    platform: 'node',
    tsconfigRaw: {},
    external: ['zookeeper', 'reflect-metadata', '@nestjs/platform-express', ...unusedByNest],
    // Splitting can change the order in which modules load, and Nest's decorators need reflect-metadata first.
    banner: {
      js: "import 'reflect-metadata'; import { createRequire as requireAt } from 'node:module'; const require = requireAt(import.meta.url);",
    },
    logLevel: 'error',
  });
}

if (process.argv.includes('--tests')) {
  transpile('lib', 'dist/esm');
  for (const folder of ['test', 'sample', 'bench']) transpile(folder, join('build', folder));
  bundle('app', 'crowd', 'id-issuer', 'instance', 'ticker');
} else {
  const tsc = (...flags) =>
    execFileSync(process.execPath, [require.resolve('typescript/bin/tsc'), '-p', 'lib', ...flags], {
      stdio: 'inherit',
    });
  rmSync('dist', { recursive: true, force: true });
  tsc();
  tsc('--outDir', 'dist/cjs', '--module', 'commonjs', '--moduleResolution', 'bundler', '--noCheck');
  writeFileSync('dist/cjs/package.json', '{ "type": "commonjs" }\n');
}
