import type { Event } from '../history.js';
import type { Violation } from './findings.js';

export const ACCOUNTS = [1, 2, 3, 4];
export const OPENING_BALANCE = 1000;

/** Each transfer is booked once at most, each receipt is the ledger's, and each balance follows from the ledger. No fault waives this. */
export function* checkMoney(history: Event[]): Iterable<Violation> {
  const books = history.find((event) => event.type === 'books');
  if (!books) return;
  const broken = (message: string, at = books.at): Violation => ({ rule: 'money', at, message });
  const receipts = new Map<number, string>();
  const expected = new Map(ACCOUNTS.map((account) => [account, OPENING_BALANCE]));
  for (const { id, payer, payee, amount, receipt } of books.transfers) {
    if (receipts.has(id)) yield broken(`The transfer ${id} was booked by ${receipts.get(id)} and again by ${receipt}.`);
    else receipts.set(id, receipt);
    expected.set(payer, expected.get(payer)! - amount).set(payee, expected.get(payee)! + amount);
  }
  for (const { id, balance } of books.accounts) {
    if (balance !== expected.get(id))
      yield broken(`The account ${id} has ${balance}, and by the ledger ${expected.get(id)}.`);
  }
  for (const event of history) {
    if (event.type !== 'paid' || event.receipt === receipts.get(event.id)) continue;
    const booked = receipts.get(event.id) ?? 'none';
    yield broken(
      `${event.by} got the receipt ${event.receipt} for the transfer ${event.id}, but the ledger has ${booked}.`,
      event.at,
    );
  }
}
