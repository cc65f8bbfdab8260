import { createRequire } from 'node:module';
import { expect, test } from '@jest/globals';

// A name that is released can't be taken back, so adding one is a decision.
const CORE = `
  createDistributed CreateDistributedOptions Distributed DistributedLogger DistributedOptions Duration
  LockService Lock LockKey LockOptions LockDefaults LOCK_CHANNELS LockEvent
  OnceOptions OnceResult onceSchema OnceTransactionOptions TransactionOptions Lease LeaseOptions fenceSchema FenceDialect FenceOptions
  SnowflakeService SnowflakeOptions SnowflakeBits ParsedSnowflake snowflakePresets isSnowflake
  DistributedError DistributedErrorCode LockTimeoutError LockLostError BackendUnavailableError ShuttingDownError
  WorkerIdUnavailableError ClockMovedBackwardsError InvalidLockKeyError InvalidIdError InvalidOptionsError NotBoundError
  ResultNotStoredError KeyReusedError NotRevokedError
  memory Strategy StrategyContext Capability Backend LockRequest Ticket TicketObserver LockState LockHolder ListOptions RevokeOptions ListedLock
  Results Leases TickRecords Turns Operating RecordChange Finding`;
const EXPORTS = {
  'lib/core.ts': CORE,
  'lib/index.ts': `${CORE}
    DistributedModule DistributedHealthIndicator DistributedHealth WithLock Once WhileLeader LeaderOptions LockInterceptor
    ParseSnowflakePipe Idempotent IdempotentOptions OncePerTick OncePerTickOptions Tick`,
  'lib/redis.ts': 'redis RedisStrategyOptions redlock RedlockOptions RedisAddress RedisClient',
  'lib/zookeeper.ts': 'zookeeper ZooKeeperOptions',
  'lib/postgres.ts': 'postgres PostgresOptions postgresSchema',
  'lib/opentelemetry.ts': 'DistributedInstrumentation',
  'lib/testing/index.ts':
    'DistributedTestingModule DistributedTestKit DistributedTestOptions bindLocks strategyContract ContractCase',
};

const ts: typeof import('typescript') = createRequire(import.meta.url)('typescript');
// With only our own files, the compiler takes a fraction of the time.
const program = ts.createProgram(ts.sys.readDirectory('lib', ['.ts']), { noResolve: true, noLib: true, types: [] });
const checker = program.getTypeChecker();

test.each(Object.entries(EXPORTS))('%s exports these names and no others, each with a doc comment', (entry, names) => {
  const exported = checker.getExportsOfModule(checker.getSymbolAtLocation(program.getSourceFile(entry)!)!);
  expect(exported.map(({ name }) => name).toSorted()).toEqual(names.trim().split(/\s+/).toSorted());

  const undocumented = exported
    .map((symbol) => (symbol.flags & ts.SymbolFlags.Alias ? checker.getAliasedSymbol(symbol) : symbol))
    .filter((symbol) => symbol.getDocumentationComment(undefined).length === 0);
  expect(undocumented.map(({ name }) => name)).toEqual([]);
});
