export interface Place<T> {
  readonly value: T;
  ahead: Place<T> | undefined;
  behind: Place<T> | undefined;
}

/**
 * A first-in, first-out queue that can be left from any place in constant time. It also stands in for a Set whose members
 * come and go with every call: V8 chains a Set's outgrown tables, which carries their members into the old generation.
 */
export class Line<T> {
  size = 0;
  #first: Place<T> | undefined;
  #last: Place<T> | undefined;

  get first(): T | undefined {
    return this.#first?.value;
  }

  join(value: T): Place<T> {
    const place: Place<T> = { value, ahead: this.#last, behind: undefined };
    if (this.#last) this.#last.behind = place;
    else this.#first = place;
    this.size++;
    return (this.#last = place);
  }

  /** Gives up a place, which must still be in this line. */
  leave(place: Place<T>): void {
    const { ahead, behind } = place;
    place.ahead = place.behind = undefined;
    if (ahead) ahead.behind = behind;
    else this.#first = behind;
    if (behind) behind.ahead = ahead;
    else this.#last = ahead;
    this.size--;
  }

  toArray(): T[] {
    const values: T[] = [];
    for (let place = this.#first; place; place = place.behind) values.push(place.value);
    return values;
  }
}
