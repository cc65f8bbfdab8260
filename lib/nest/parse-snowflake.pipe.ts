import { BadRequestException, Inject, Injectable, Optional, type PipeTransform } from '@nestjs/common';
import { InvalidIdError } from '../core/errors.js';
import { flag, optionsOf } from '../core/option-checks.js';
import { readSnowflake } from '../core/snowflake/layout.js';
import { SnowflakeService } from '../core/snowflake/snowflake.service.js';

type Parsed<IsOptional> = IsOptional extends true ? string | null | undefined : string;

/**
 * Passes an id on as a decimal string, and answers 400 for anything else. Given as a class, it checks against the
 * application's layout; made with `new`, against 63 bits. With `{ optional: true }`, `undefined` and `null` pass too.
 */
@Injectable()
export class ParseSnowflakePipe<IsOptional extends boolean = false> implements PipeTransform<
  unknown,
  Parsed<IsOptional>
> {
  private readonly ids: SnowflakeService | undefined;
  private readonly optional: boolean = false;

  constructor(@Optional() @Inject(SnowflakeService) given: SnowflakeService | { optional?: IsOptional } = {}) {
    if (isService(given)) {
      this.ids = given;
      return;
    }
    const { optional = false } = optionsOf("ParseSnowflakePipe's options", given, ['optional']);
    this.optional = flag("optional in ParseSnowflakePipe's options", optional);
  }

  transform(value: unknown): Parsed<IsOptional> {
    if (this.optional && (value === undefined || value === null)) return value as Parsed<IsOptional>;
    try {
      const id = readSnowflake(value);
      this.ids?.parse(id);
      // Without leading zeros, so that one id can't name two locks or cache entries.
      return id.toString();
    } catch (error) {
      if (!(error instanceof InvalidIdError)) throw error;
      const message = 'Validation failed (a Snowflake id is expected, as a string of decimal digits)';
      throw new BadRequestException(
        { statusCode: 400, error: 'Bad Request', code: error.code, message },
        { cause: error },
      );
    }
  }
}

/** Not by `instanceof`, since a test may provide a mock. */
function isService(value: unknown): value is SnowflakeService {
  return typeof (value as Partial<SnowflakeService> | null)?.parse === 'function';
}
