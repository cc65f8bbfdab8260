export { explain } from './layout.js';
