import type { Violation } from './checker/findings.js';
import type { Event } from './history.js';

/** At most so many of the latest warnings are shown. */
const WARNINGS = 10;
/** How far back faults and warnings are shown, in milliseconds. */
const LEAD_UP = 5000;

/** A violation, with the faults before it and the doings of those involved. Times are seconds from the violation. */
export function timeline({ rule, message, at, calls = [] }: Violation, history: Event[]) {
  const faults = new Map(history.flatMap((event) => (event.type === 'fault' ? [[event.fault, event]] : [])));
  const involved = new Set(calls.map((call) => call.split('#')[0]));
  const lastFault = [...faults.values()].findLast((fault) => fault.at <= at)?.at ?? at;
  const leadsUp = (event: Event) => event.at >= lastFault - LEAD_UP && event.at <= at;
  const lastStalls = new Map(history.filter((it) => it.type === 'stall' && leadsUp(it)).map((it) => [it.by, it]));
  const lastSaid = new Map<string, Event>();

  function describe(event: Event) {
    if (event.type === 'fault') return leadsUp(event) && `fault ${event.fault} on ${event.target}: ${event.name}`;
    if (event.type === 'heal') return leadsUp(event) && `fault ${event.fault} is over`;
    if (event.type === 'log') {
      const relevant = involved.size === 0 || involved.has(event.by);
      return relevant && leadsUp(event) && event.at > at - LEAD_UP && !/maxHold/.test(event.message) && event.message;
    }
    if (event.type === 'stall') return lastStalls.get(event.by) === event && 'was last stalled by the machine';
    if (!('call' in event) || !calls.includes(`${event.by}#${event.call}`)) return undefined;
    if (event.type === 'ask') return `#${event.call} asks for ${event.keys.join(' and ')}, in the lane ${event.lane}`;
    if (event.type === 'lost') return `#${event.call} has lost its lock`;
    if (event.type === 'kept') return `#${event.call} is kept until ${((event.until - at) / 1000).toFixed(3)}`;
    if (event.type === 'enter') return `#${event.call} enters, ${event.kind}, with ${JSON.stringify(event.tokens)}`;
    if (event.type === 'settle')
      return `#${event.call} ends: ${event.outcome}${event.result ? `, with the result of ${event.result}` : ''}`;
    // Of a call's readings, the last of each sort.
    const said = `#${event.call} reads ${event.held === undefined ? '' : `held: ${event.held}, `}aborted: ${event.aborted}`;
    lastSaid.set(event.by + said, event);
    return said;
  }

  const lines = history
    .flatMap((event) => ((text) => (text ? [{ event, text }] : []))(describe(event)))
    .filter(({ event, text }) => event.type !== 'read' || lastSaid.get(event.by + text) === event)
    .filter(
      ({ event }, index, all) =>
        event.type !== 'log' || all.slice(index).filter((it) => it.event.type === 'log').length <= WARNINGS,
    )
    .map(({ event, text }) => `${((event.at - at) / 1000).toFixed(3).padStart(9)}  ${event.by.padEnd(7)} ${text}`);
  return [`the rule "${rule}" is broken. ${message}`, ...lines].join('\n');
}
