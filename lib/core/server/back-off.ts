/**
 * The pause after so many failures in a row, in milliseconds. It doubles from `first` up to `longest`, and a random part of up
 * to half is taken off, so that a fleet doesn't come back all at once.
 */
export function backOff(failures: number, first: number, longest: number): number {
  return Math.min(longest, first * 2 ** (failures - 1)) * (0.5 + Math.random() / 2);
}
