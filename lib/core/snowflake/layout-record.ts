export * from './layout-watch.js';
