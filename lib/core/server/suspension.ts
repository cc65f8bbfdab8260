import os from 'node:os';

// On Linux the monotonic clock stands still while the machine is suspended, and a lock's ttl on the server does not. The
// uptime counts that time, but is slow to read. So the wall clock, which is cheap but can step, only says when to read it.

/** A change between two clocks of less than this many milliseconds is noise. The margin of a ttl covers it. */
const NOISE = 25;
const REMEMBERED = 16;

/** When each of the latest suspensions was noticed, on the monotonic clock, and how long it was. */
let suspensions: { noticedAt: number; ms: number }[] = [];
let total = 0;
let lastReading = -Infinity;
let wallLead = NaN;
let uptimeLead = NaN;
/** Whether `uptimeLead` comes from an uptime in whole seconds, which is all that macOS gives. */
let roundedLead = false;

/** For how many milliseconds this machine has been suspended in all. `now` is a fresh reading of `performance.now()`. */
export function totalSuspension(now: number): number {
  if (!(Math.abs(Date.now() - now - wallLead) < NOISE)) measure();
  return total;
}

/** How much of that may have come after `moment`, a reading of `performance.now()`. */
export function suspensionSince(moment: number): number {
  let sum = 0;
  for (const { noticedAt, ms } of suspensions) if (noticedAt > moment) sum += ms;
  return sum;
}

function measure(): void {
  const before = performance.now();
  const [wall, uptime, now] = [Date.now(), os.uptime() * 1000, performance.now()];
  wallLead = wall - now;
  const gain = uptime - now - uptimeLead;
  const rounded = uptime % 1000 === 0;
  const noise = rounded && roundedLead ? NOISE + 1000 : NOISE;
  // Only a test's fake clock goes back.
  if (now < lastReading) suspensions = [];
  else if (gain > noise) {
    total += gain;
    suspensions.push({ noticedAt: now, ms: gain });
    if (suspensions.length > REMEMBERED) {
      const oldest = suspensions.shift()!;
      suspensions[0]!.ms += oldest.ms;
    }
  }
  // A pause between the readings leaves them in doubt, so they are taken again at the next call.
  if (now - before > NOISE) wallLead = NaN;
  if (gain > noise || (now - before <= NOISE && !(gain > -noise))) [uptimeLead, roundedLead] = [uptime - now, rounded];
  lastReading = now;
}
