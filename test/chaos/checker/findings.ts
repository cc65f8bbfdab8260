export type Rule =
  // Never two holders:
  | 'exclusion'
  | 'losses'
  | 'tokens'
  | 'ids'
  | 'results'
  | 'jobs'
  | 'money'
  | 'unawaited calls'
  // Never a false refusal, and no harm to a bystander:
  | 'free keys'
  | 'outages'
  | 'ticks'
  | 'bystanders'
  | 'progress'
  | 'leftovers'
  | 'crashes';

export interface Violation {
  readonly rule: Rule;
  readonly at: number;
  readonly message: string;
  /** The calls that it is about, each as `<application>#<number>`. */
  readonly calls?: string[];
  /** Set if it happened only in a way that the manual allows for under a fault of that time. */
  readonly waived?: boolean;
}
