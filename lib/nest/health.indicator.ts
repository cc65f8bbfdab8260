import type { DiscoveryService } from '@nestjs/core';
import { duration, optionsOf, text, type Duration } from '../core/option-checks.js';
import type { Runtime } from '../core/runtime.js';

type Status = 'up' | 'down';

/** What a health check reports. It holds no address, key or error message, since health routes are often public. */
export type DistributedHealth = {
  /** `'up'` if all the rest is. */
  status: Status;
  /** Whether each strategy could grant a lock now, by its name in `strategies` or `'default'`. */
  strategies: Record<string, Status>;
  /** The strategies that are up, but whose waiters poll because no wake-up arrives. Missing if there are none. */
  polling?: string[];
  /** Missing under `snowflake: false`. */
  workerSlot?: { status: Status; datacenterId: number; workerId: number };
};

/** A health indicator for `@nestjs/terminus`, which covers each strategy's connection and the worker slot. */
export class DistributedHealthIndicator {
  private readonly runtime!: Runtime;
  private readonly discovery!: DiscoveryService;

  /** @internal */
  constructor(runtime: Runtime, discovery: DiscoveryService) {
    // Not #fields, which would break behind a Proxy; not enumerable, so that logging it doesn't print the application.
    Object.defineProperties(this, {
      runtime: { value: runtime, enumerable: false },
      discovery: { value: discovery, enumerable: false },
    });
  }

  /**
   * For `health.check([() => indicator.isHealthy('locks')])`. A server that hasn't answered within `timeout` (`'1s'` by
   * default) is down.
   */
  async isHealthy<Name extends string = 'distributed'>(
    name: Name = 'distributed' as Name,
    options: { timeout?: Duration } = {},
  ): Promise<Record<Name, DistributedHealth>> {
    text("isHealthy's name", name);
    const { timeout = '1s' } = optionsOf("isHealthy's options", options, ['timeout']);
    const health = await this.examine(duration("timeout in isHealthy's options", timeout, 1));
    const result = { [name]: health } as Record<Name, DistributedHealth>;
    if (health.status === 'up' || !this.terminusWantsAnError()) return result;
    throw Object.assign(new Error(`The health check ${name} failed.`), { isHealthCheckError: true, causes: result });
  }

  private async examine(timeout: number): Promise<DistributedHealth> {
    const { locker, ids } = this.runtime;
    let timer: NodeJS.Timeout | undefined;
    const late = new Promise<false>((resolve) => (timer = setTimeout(resolve, timeout, false)));
    const strategies = await Promise.all(
      [...locker.strategies].map(async ([name, strategy]) => {
        const ping = (): Promise<void> => strategy.ask('holder', 'health', (backend) => backend.ping(), timeout);
        const up = locker.state === 'open' && (await Promise.race([succeeds(ping()), late]));
        return [name, statusOf(up)] as const;
      }),
    );
    clearTimeout(timer);
    const polling = strategies
      .filter(([name, status]) => status === 'up' && locker.strategies.get(name)!.backend.polling)
      .map(([name]) => name);
    const { healthy, datacenterId, workerId } = ids.status();
    return {
      status: statusOf(healthy && strategies.every(([, status]) => status === 'up')),
      strategies: Object.fromEntries(strategies),
      ...(polling.length > 0 && { polling }),
      ...(workerId !== undefined && {
        workerSlot: { status: statusOf(healthy), datacenterId: datacenterId!, workerId },
      }),
    };
  }

  /**
   * Terminus 10 takes any result for a success, even one that says 'down', and terminus 12 takes any error for a crash.
   * `HealthIndicatorService` came with 11, which accepts both.
   */
  private terminusWantsAnError(): boolean {
    const names = new Set(this.discovery.getProviders().map(({ name }) => name));
    return names.has('HealthCheckExecutor') && !names.has('HealthIndicatorService');
  }
}

function statusOf(up: boolean): Status {
  return up ? 'up' : 'down';
}

function succeeds(work: Promise<void>): Promise<boolean> {
  return work.then(
    () => true,
    () => false,
  );
}
