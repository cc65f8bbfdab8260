export default {
  rootDir: '..',
  roots: ['<rootDir>/lib', '<rootDir>/sample', '<rootDir>/test'],
  testMatch: ['**/*.spec.ts'],
  testTimeout: 60_000,
  // Most tests spend their time waiting for a ttl or a server.
  maxWorkers: 4,
  // A worker takes a third of a second to free its heap, and all do so at once. Leaks are found by the environment.
  workerGracefulExitTimeout: 5000,
  extensionsToTreatAsEsm: ['.ts'],
  transform: { '\\.ts$': ['ts-jest', { useESM: true, tsconfig: '<rootDir>/test/tsconfig.json', diagnostics: false }] },
  moduleNameMapper: {
    '^nestjs-distributed$': '<rootDir>/lib/index.ts',
    '^nestjs-distributed/(.*)$': '<rootDir>/lib/$1',
    // Fastify's plug-ins require ESM-only versions, which jest can't do before Node 24. Express has CommonJS ones.
    '^(path-to-regexp|content-disposition)$': '<rootDir>/node_modules/$1',
    '^(\\.{1,2}/.*)\\.js$': ['$1.js', '$1.ts'],
  },
  testEnvironment: '<rootDir>/test/support/environment.mjs',
  globalSetup: '<rootDir>/test/support/global-setup.mjs',
  setupFilesAfterEnv: ['<rootDir>/test/support/jest-setup.ts'],
};
