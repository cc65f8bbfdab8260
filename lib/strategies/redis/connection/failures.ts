import { BackendUnavailableError, InvalidOptionsError } from '../../../core/errors.js';
import { untilReady } from '../../shared/start-up.js';

/** What to do about a failure at start-up. */
export interface Remedy {
  readonly advice?: string;
  /** Waiting won't change the failure. */
  readonly final?: boolean;
  /** The failure says less than one that came before it, as with a reconnect that was cut short. */
  readonly vague?: boolean;
}

/** The `cause` of our errors. It stands in for ioredis's own, which carry command arguments, passwords among them. */
export class Failure extends Error {
  constructor(
    message: string,
    readonly remedy: Remedy = {},
  ) {
    super(message);
  }
}

export const NO_ANSWER: Remedy = { vague: true };
export const NO_TLS: Remedy = { advice: 'If that port has no TLS, use redis:// and leave tls out.' };
export const BAD_PASSWORD_FUNCTION: Remedy = { advice: 'It must give a string within ten seconds.' };
export const UNSERVED_HASH_SLOT: Remedy = {
  advice: 'Check that every hash slot has a master. A Cluster of one node also needs cluster-announce-ip.',
};
/** A server that says why it hangs up can be gone before we write, and then we never read its reason. */
export const HUNG_UP: Remedy = {
  advice:
    'If that port needs TLS, use rediss:// or tls: true. If it wants a client certificate, pass tls.cert and tls.key. ' +
    "If it has too many clients, raise the server's maxclients.",
};

const final = (advice: string): Remedy => ({ advice, final: true });
const MISSING_COMMANDS = final('Locks need those commands: turn them on again, or use another server.');

/** By the words of the server, the driver or the system. The first that fits counts. */
// prettier-ignore
const REMEDIES: readonly [RegExp, Remedy | string][] = [
  [/All sentinels.*(WRONGPASS|NOAUTH|NOPERM)/, final('Check sentinelUsername and sentinelPassword: the Sentinels have a login of their own.')],
  [/WRONGPASS|NOAUTH|invalid password/, final('Check the user name and password.')],
  [/NOPERM|ACL failure|can't (run this command|access)/, final('Give the user the rights that the manual lists.')],
  [/DB index is out of range|SELECT is not allowed/, final('Check the database number. Every server has database 0.')],
  [/MOVED \d/, final('This is a Cluster: pass an ioredis Cluster as client.')],
  [/CROSSSLOT/, final('This server reads hash tags in its own way, as Redis Enterprise does: take the braces out of keyPrefix and prefix.')],
  [/cluster support disabled/, final('This is no Cluster: pass its url, or an ioredis Redis as client.')],
  [/(unknown|unsupported) command .eval/i, final('Locks need EVAL and EVALSHA. If this is a Sentinel, pass it in sentinels, with a name.')],
  [/(unknown|unsupported) command .wait/i, final('This server cannot confirm writes: leave minReplicas out.')],
  [/Unknown \w+ command called from/, MISSING_COMMANDS],
  [/READONLY|MASTERDOWN/, 'This is a replica: give the address of its master.'],
  [/NOREPLICAS/, "Check the replicas, or lower the server's min-replicas-to-write."],
  [/\bOOM\b/, 'The server is full: free some memory, or raise its maxmemory.'],
  [/MISCONF/, 'Mend what keeps the server from saving. Its log says what that is.'],
  [/\bLOADING\b/, 'Raise connectTimeout, or start when it has loaded its data.'],
  [/\bBUSY\b/, 'Wait for that script, or end it with SCRIPT KILL.'],
  [/CLUSTERDOWN/, UNSERVED_HASH_SLOT],
  [/max number of clients/, "Raise the server's maxclients. An application opens two connections."],
  [/protected mode/, 'Give the server a password, and pass it here.'],
  [/No such master/, 'Check name, which is what the Sentinels call the master.'],
  [/alert (certificate required|bad certificate|unknown ca|handshake failure)/, 'The server wants a client certificate that it trusts: pass tls.cert and tls.key.'],
  [/does not match certificate/, 'Connect by a name that the certificate lists, or pass that name as tls.servername.'],
  [/certificate (has expired|is not yet valid)/, "Renew the server's certificate, or set this clock."],
  [/certificate/, 'Pass the certificate of its authority as tls.ca.'],
  [/wrong version number|before secure TLS/, NO_TLS],
  [/ECONNRESET|EPIPE/, { ...HUNG_UP, vague: true }],
  [/ENOTFOUND|EAI_AGAIN/, 'Check the host name. If it has only an IPv6 address, pass family: 6.'],
  [/ENOENT|EACCES/, 'Check the path of the socket, and that this process may open it.'],
  [/WRONGTYPE/, "Other data has one of this library's names: give the module a namespace."],
];

function remedyFor(words: string): Remedy | undefined {
  const remedy = REMEDIES.find(([pattern]) => pattern.test(words))?.[1];
  return typeof remedy === 'string' ? { advice: remedy } : remedy;
}

/** The error for a request that `cause` has failed: a `Failure`, an error of ioredis, or nothing for silence. */
export function unavailable(address: string, cause: unknown): BackendUnavailableError {
  const failure = cause instanceof Failure ? cause : failureIn(cause);
  return new BackendUnavailableError(`Redis at ${address} is unavailable: ${failure.message}.`, { cause: failure });
}

function failureIn(cause: unknown): Failure {
  const { message, code } = (cause ?? {}) as Partial<NodeJS.ErrnoException>;
  // A server that doesn't know a login command repeats its arguments.
  const words = (message || code)?.replace(/ and retry is disabled|, with args beginning.*|\.?\s*$/gs, '');
  return words ? new Failure(words, remedyFor(words)) : new Failure('no answer', NO_ANSWER);
}

/** The failure behind an error that `unavailable` has made. */
export function failureOf(error: unknown): Failure {
  const { cause } = error as Error;
  return cause instanceof Failure ? cause : failureIn(error);
}

/** The reply to the step `rehearse`: the commands that scripts may not run, and what the server said to the last of them. */
export type Rehearsal = 1 | [missing: string, words: string];

export function failureOfRehearsal([missing, words]: Exclude<Rehearsal, 1>): Failure {
  const failure = failureIn({ message: words });
  return new Failure(`scripts may not run ${missing}: ${failure.message}`, remedyFor(words) ?? MISSING_COMMANDS);
}

/** Whether the server answered with this error. Any other means that the connection has failed. */
export function isRefusal(error: unknown): boolean {
  return (error as Error | undefined)?.name === 'ReplyError';
}

/** Whether the server has answered that it doesn't have the script with that digest. */
export function isMissingScript(error: unknown): boolean {
  return isRefusal(error) && (error as Error).message.startsWith('NOSCRIPT');
}

/** Repeats `attempt` until it resolves. The connections replace themselves, so an attempt is cheap and the pauses are short. */
export function untilConnected(
  signal: AbortSignal,
  attempt: () => Promise<void>,
  remedyOf = (error: unknown): Remedy => failureOf(error).remedy,
): Promise<void> {
  const usual = 'Check its address and that it is running, or raise connectTimeout.';
  let problem: (Remedy & { message: string }) | undefined;
  return untilReady(signal, {
    attempt,
    longestPause: 10,
    silence: () => ({ message: 'Redis gave no answer.', advice: usual }),
    diagnose(error) {
      if (error instanceof InvalidOptionsError) throw error;
      const remedy = remedyOf(error);
      if (!remedy.vague || !problem?.advice) problem = { ...remedy, message: (error as Error).message };
      return { message: problem.message, advice: problem.advice ?? usual, final: problem.final };
    },
  });
}
