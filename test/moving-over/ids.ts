/** Has two generators issue ids turn by turn, through at least 20 milliseconds, and counts those that both gave. */
export function repeatsBetween(one: () => bigint, other: () => bigint) {
  const [ones, others] = [new Set<bigint>(), [] as bigint[]];
  for (const end = performance.now() + 20; others.length < 50_000 || performance.now() < end;) {
    ones.add(one());
    others.push(other());
  }
  return others.filter((id) => ones.has(id)).length;
}
