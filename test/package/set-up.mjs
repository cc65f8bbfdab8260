// Makes what all the files share, in a folder outside the checkout: the tarball, and Node 24 where it can be had.
import { execFileSync, spawnSync } from 'node:child_process';
import { mkdtempSync, readdirSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';

export default function setUp() {
  const folder = mkdtempSync(join(tmpdir(), 'nestjs-distributed-'));
  process.on('exit', () => rmSync(folder, { recursive: true, force: true }));

  execFileSync('npm', ['pack', '--loglevel=error', '--pack-destination', folder], { stdio: 'inherit' });
  process.env.PACKAGE_TARBALL = join(folder, readdirSync(folder)[0]);

  const prefix = join(folder, 'node-24');
  const { status, error, stderr } = spawnSync('micromamba', [
    'create',
    '-y',
    '-p',
    prefix,
    '-c',
    'conda-forge',
    'nodejs=24',
  ]);
  if (status === 0) process.env.PACKAGE_NODE_24 = prefix;
  else {
    const why = error ? 'micromamba is not on the PATH' : `micromamba failed:\n${stderr}`;
    process.on('exit', () =>
      console.warn(`\nOnly Node ${process.version} was tested. Node 24 could not be had: ${why}`),
    );
  }
}
