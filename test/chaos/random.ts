import { createHash } from 'node:crypto';

/** Choices that follow from a seed alone. */
export class Random {
  #draws = 0;

  constructor(private readonly seed: string) {}

  between(low: number, high: number) {
    const digest = createHash('sha1').update(`${this.seed}/${this.#draws++}`).digest();
    return low + (digest.readUInt32BE() / 2 ** 32) * (high - low);
  }

  chance(probability: number) {
    return this.between(0, 1) < probability;
  }

  pick<T>(choices: readonly T[]) {
    return choices[Math.floor(this.between(0, choices.length))]!;
  }

  shuffle<T>(items: readonly T[]) {
    return items
      .map((item) => ({ item, rank: this.between(0, 1) }))
      .sort((a, b) => a.rank - b.rank)
      .map(({ item }) => item);
  }
}
