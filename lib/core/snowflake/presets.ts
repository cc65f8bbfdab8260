export { snowflakePresets } from './layout.js';
