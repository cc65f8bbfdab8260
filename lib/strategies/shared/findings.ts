import type { Finding } from '../../core/strategy.js';

/** Makes the findings of one check. */
export const findingsOf =
  (check: string) =>
  (status: Finding['status'], message: string, remedy?: string): Finding => ({ check, status, message, remedy });
