export { predictableIds } from './ids.js';
