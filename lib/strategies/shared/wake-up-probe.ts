import { randomBytes } from 'node:crypto';
import { afterSilence } from './real-time.js';

/** How long a message may take to arrive once the server has sent it, in milliseconds. */
export const DELIVERY_TIMEOUT = 1000;

const PREFIX = 'probe ';

/** Finds out whether wake-ups arrive. Only a message that arrives proves that, so the process sends itself one. */
export class WakeUpProbe {
  #test: { readonly message: string; arrived: boolean; onArrival?(): void; stopTimer?(): void } | undefined;

  /** Whether a test is waiting for its verdict. */
  get running(): boolean {
    return this.#test !== undefined;
  }

  /**
   * Begins a test, in place of one that is running. `send` publishes the message the way that wake-ups are published, and
   * `verdict` is called after it has resolved. This resolves once the message is sent, and rejects if `send` does. A test that
   * was cancelled has no verdict and never rejects.
   */
  async start<Reply>(
    send: (message: string) => Promise<Reply>,
    verdict: (arrived: boolean, reply: Reply) => void,
  ): Promise<void> {
    this.cancel();
    this.#test = { message: PREFIX + randomBytes(6).toString('base64url'), arrived: false };
    const test = this.#test;
    let reply: Reply;
    try {
      reply = await send(test.message);
    } catch (error) {
      if (this.#test !== test) return;
      this.cancel();
      throw error;
    }
    if (this.#test !== test) return;
    const end = (): void => {
      this.cancel();
      verdict(test.arrived, reply);
    };
    if (test.arrived) return end();
    test.onArrival = end;
    test.stopTimer = afterSilence(DELIVERY_TIMEOUT, end);
  }

  /** Give it every message that arrives. It returns true for that of a test, even an earlier one, which is no wake-up. */
  takes(message: string): boolean {
    if (message === this.#test?.message) {
      this.#test.arrived = true;
      this.#test.onArrival?.();
    }
    return message.startsWith(PREFIX);
  }

  cancel(): void {
    this.#test?.stopTimer?.();
    this.#test = undefined;
  }
}
