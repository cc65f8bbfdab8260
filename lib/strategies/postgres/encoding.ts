import { randomBytes } from 'node:crypto';

const LONE_SURROGATE = /(\p{Surrogate})/u;
const ENCODED_SURROGATE = /(\xed[\xa0-\xbf][\x80-\xbf])/;

/** A byte that no key has. After a prefix, it sorts past all the keys that begin with that prefix. */
export const PAST_ALL = 'ff';

/** A number that no other process has, and that is far from the small ones that apps use for advisory locks. */
export function randomId(): number {
  return 2 ** 52 + Number(randomBytes(8).readBigUInt64BE() >> 12n);
}

/**
 * Text as the hex digits of its UTF-8, in which a lone surrogate gets three bytes of its own (WTF-8). PostgreSQL's `text`
 * refuses NUL and merges lone surrogates, and hex digits can't become SQL.
 */
export function toHex(text: string): string {
  if (!LONE_SURROGATE.test(text)) return Buffer.from(text).toString('hex');
  const bytesOf = (unit: number): number[] => [0xed, 0x80 | ((unit >> 6) & 0x3f), 0x80 | (unit & 0x3f)];
  const parts = text.split(LONE_SURROGATE);
  return parts
    .map((part, index) => (index % 2 ? Buffer.from(bytesOf(part.charCodeAt(0))) : Buffer.from(part)).toString('hex'))
    .join('');
}

export function fromHex(hex: string): string {
  const unitOf = (bytes: string): string =>
    String.fromCharCode(0xd000 | ((bytes.charCodeAt(1) & 0x3f) << 6) | (bytes.charCodeAt(2) & 0x3f));
  const parts = Buffer.from(hex, 'hex').toString('latin1').split(ENCODED_SURROGATE);
  return parts.map((part, index) => (index % 2 ? unitOf(part) : Buffer.from(part, 'latin1').toString())).join('');
}
