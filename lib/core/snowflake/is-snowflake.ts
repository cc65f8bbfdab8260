export { isSnowflake } from './layout.js';
