/** What to do about a problem at start-up. `final` means that waiting won't change it. */
export interface Remedy {
  readonly when: RegExp;
  readonly advice: string;
  readonly final?: true;
}

/** The first that fits counts. */
export const REMEDIES: readonly Remedy[] = [
  {
    when: /All sentinels.*(WRONGPASS|NOAUTH|NOPERM)/,
    advice: 'Check sentinelUsername and sentinelPassword: the Sentinels have a login of their own.',
    final: true,
  },
  { when: /WRONGPASS|NOAUTH|invalid password/, advice: 'Check the user name and password.', final: true },
  {
    when: /NOPERM|ACL failure|can't (run this command|access)/,
    advice: 'Give the user the rights that the manual lists.',
    final: true,
  },
  {
    when: /DB index is out of range|SELECT is not allowed/,
    advice: 'Check the database number. Every server has database 0.',
    final: true,
  },
  { when: /MOVED \d/, advice: 'This is a Cluster: pass an ioredis Cluster as client.', final: true },
  {
    when: /cluster support disabled/,
    advice: 'This is no Cluster: pass its url, or an ioredis Redis as client.',
    final: true,
  },
  {
    when: /(unknown|unsupported) command .eval/i,
    advice: 'Locks need EVAL and EVALSHA. If this is a Sentinel, pass it in sentinels, with a name.',
    final: true,
  },
  {
    when: /(unknown|unsupported) command .wait/i,
    advice: 'This server cannot confirm writes: leave minReplicas out.',
    final: true,
  },
  {
    when: /scripts may not run|Unknown \w+ command called from/,
    advice: 'Locks need those commands: turn them on again, or use another server.',
    final: true,
  },
  { when: /READONLY|MASTERDOWN/, advice: 'This is a replica: give the address of its master.' },
  { when: /minReplicas is/, advice: 'Check the replicas, or lower minReplicas.' },
  { when: /NOREPLICAS/, advice: "Check the replicas, or lower the server's min-replicas-to-write." },
  { when: /\bOOM\b/, advice: 'The server is full: free some memory, or raise its maxmemory.' },
  { when: /MISCONF/, advice: 'Mend what keeps the server from saving. Its log says what that is.' },
  { when: /\bLOADING\b/, advice: 'Raise connectTimeout, or start when it has loaded its data.' },
  { when: /\bBUSY\b/, advice: 'Wait for that script, or end it with SCRIPT KILL.' },
  {
    when: /CLUSTERDOWN|no node serves/,
    advice: 'Check that every slot has a master. A Cluster of one node also needs cluster-announce-ip.',
  },
  { when: /max number of clients/, advice: "Raise the server's maxclients. An application opens two connections." },
  { when: /protected mode/, advice: 'Give the server a password, and pass it here.' },
  { when: /No such master/, advice: 'Check name, which is what the Sentinels call the master.' },
  { when: /password function/, advice: 'It must give a string within ten seconds.' },
  {
    when: /alert (certificate required|bad certificate|unknown ca|handshake failure)/,
    advice: 'The server wants a client certificate that it trusts: pass tls.cert and tls.key.',
  },
  {
    when: /does not match certificate/,
    advice: 'Connect by a name that the certificate lists, or pass that name as tls.servername.',
  },
  { when: /certificate (has expired|is not yet valid)/, advice: "Renew the server's certificate, or set this clock." },
  { when: /certificate/, advice: 'Pass the certificate of its authority as tls.ca.' },
  {
    when: /TLS handshake|wrong version number|before secure TLS/,
    advice: 'If that port has no TLS, use redis:// and leave tls out.',
  },
  {
    // A server that says why it hangs up can be gone before we write, and then its reason is never read.
    when: /ECONNRESET|EPIPE|connection was closed/,
    advice:
      'If that port needs TLS, use rediss:// or tls: true. If it wants a client certificate, pass tls.cert and tls.key. ' +
      "If it has too many clients, raise the server's maxclients.",
  },
  { when: /ENOTFOUND|EAI_AGAIN/, advice: 'Check the host name. If it has only an IPv6 address, pass family: 6.' },
  { when: /ENOENT|EACCES/, advice: 'Check the path of the socket, and that this process may open it.' },
  { when: /WRONGTYPE/, advice: "Other data has one of this library's names: give the module a namespace." },
  { when: /^/, advice: 'Check its address and that it is running, or raise connectTimeout.' },
];
