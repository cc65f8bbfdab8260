export type { ParsedSnowflake, SnowflakeBits } from './snowflake/layout.js';
export { ParseSnowflakePipe } from './snowflake/parse-snowflake.pipe.js';
export { snowflakePresets } from './snowflake/presets.js';
export type { SnowflakeOptions } from './snowflake/snowflake.options.js';
export { SnowflakeService } from './snowflake/snowflake.service.js';
