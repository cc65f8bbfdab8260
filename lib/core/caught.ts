/** What a caught value says, whether or not it is an `Error`. */
export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

/** Handles a failure that is reported elsewhere, or that nobody could act on. */
export function ignore(): void {}
