import { Idempotent, Once, WithLock, type LockOptions, type LockService } from 'nestjs-distributed';
import { of, type Observable } from 'rxjs';

type Order = { sku: string };
const shared = { ttl: '5s', shared: true } satisfies LockOptions;
const annotated: LockOptions = { ttl: '5s' };

export class Uses {
  protected readonly tenant = 'acme';

  @WithLock('stock:{0.sku}', shared)
  async template(_order: Order, _optional?: number): Promise<void> {}

  @WithLock('key', annotated)
  async annotatedOptions(): Promise<number> {
    return 1;
  }

  @WithLock((order) => order.sku)
  async inferred(_order: Order, _more: number): Promise<void> {}

  @WithLock(function (order: Order) {
    return [this.tenant, order.sku];
  })
  async withThis(_order: Order): Promise<void> {}

  @WithLock(function (this: Uses, order: Order) {
    return this.tenant + order.sku;
  })
  protected async withDeclaredThis(_order: Order): Promise<void> {}

  @WithLock('key')
  async generic<T>(value: T): Promise<T> {
    return value;
  }

  @WithLock('key')
  async stream(): Promise<Observable<number>> {
    return of(1);
  }

  @WithLock('key', { onBusy: 'skip' })
  async skipped(): Promise<void> {}

  @WithLock('key', { onBusy: 'skip' })
  async skippedWithValue(): Promise<number | undefined> {
    return 1;
  }

  // @ts-expect-error The method is synchronous.
  @WithLock('key')
  synchronous(): number {
    return 1;
  }

  // @ts-expect-error The method is synchronous.
  @WithLock('key')
  synchronousVoid(): void {}

  // @ts-expect-error A stream is declared as a promise of one.
  @WithLock('key')
  bareStream(): Observable<number> {
    return of(1);
  }

  // @ts-expect-error A skipped call has no number to give.
  @WithLock('key', { onBusy: 'skip' })
  async cannotSkip(): Promise<number> {
    return 1;
  }

  // @ts-expect-error The key's parameter is not the method's.
  @WithLock((id: number) => `${id}`)
  async wrongParameter(_order: Order): Promise<void> {}

  @WithLock('key')
  async *generator(): AsyncGenerator<number> {
    yield 1;
  }

  @Once('order:{0.sku}', { keep: '1h', fingerprint: (order) => order.sku })
  async once(_order: Order): Promise<void> {}

  // @ts-expect-error The method is synchronous.
  @Once('key', { keep: '1h' })
  onceSynchronous(): number {
    return 1;
  }

  // @ts-expect-error It needs keep.
  @Once('key', {})
  async onceForEver(): Promise<void> {}

  @Idempotent({ keep: '24h', scope: (request) => request.user.id })
  route(): void {}

  // @ts-expect-error It needs scope.
  @Idempotent({ keep: '24h' })
  routeForAnyone(): void {}

  // @ts-expect-error No such option.
  @WithLock('key', { tll: 5 })
  async misspelt(): Promise<void> {}
}

export async function results(locks: LockService): Promise<number[]> {
  const last: number = await locks.once('key', async () => of(1), { keep: '1h', classes: [Date] });
  return [last, ...(await locks.once('key', () => [1], { keep: '1h' }))];
}

export async function service(locks: LockService): Promise<number[]> {
  await using lock = await locks.acquire('key');
  const sure: number = await locks.withLock('key', async () => 1, { ttl: '5s' });
  // @ts-expect-error It may be skipped.
  const unsure: number = await locks.withLock('key', async () => 1, { onBusy: 'skip' });
  return [sure, unsure, lock.fencingToken, await locks.withLock('key', () => 1, annotated)];
}
