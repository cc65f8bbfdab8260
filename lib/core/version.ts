/** As in package.json, which the ESM and CommonJS builds have no common way to read. */
export const VERSION = '0.3.0';
