import { BadRequestException, Inject, Injectable, Optional, type PipeTransform } from '@nestjs/common';
import { InvalidIdError } from '../errors.js';
import { Layout } from './layout.js';
import { DEFAULTS } from './presets.js';
import { SnowflakeService } from './snowflake.service.js';

const ANY_63_BITS = new Layout(DEFAULTS.epoch, DEFAULTS.bits);

/**
 * Passes an id on as a decimal string, and answers 400 for anything else. Given as a class, it checks against the
 * application's layout; made with `new`, against 63 bits.
 */
@Injectable()
export class ParseSnowflakePipe implements PipeTransform<unknown, string> {
  constructor(@Optional() @Inject(SnowflakeService) private readonly ids?: SnowflakeService) {}

  transform(value: unknown): string {
    try {
      const id = ANY_63_BITS.read(value);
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
