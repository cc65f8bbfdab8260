import { expect, test } from '@jest/globals';
import { expectHarmlessBurst } from '../strategies/burst.js';
import { Child } from '../support/child.js';
import { EVERY_STRATEGY } from '../support/every-strategy.js';

test.each(Object.keys(EVERY_STRATEGY))(
  'on %s, 20,000 patient calls at once on free keys are all served',
  async (name) => {
    const { ports, specOn } = await EVERY_STRATEGY[name]!();
    const child = await Child.start('crowd', { strategy: specOn(ports) });
    expect(await child.call('onFreeKeys', 20_000, '2 min')).toEqual({
      calls: { served: 20_000 },
      bystander: { held: true, served: 1 },
    });
    expect(await child.call('giveUpTogether', 99_000)).toEqual({
      calls: { cancelled: 99_000, served: 1 },
      bystander: { held: true, served: 1 },
    });
  },
);

test.each(Object.keys(EVERY_STRATEGY))(
  'on %s, of 50,000 hasty calls at once the excess is refused as overload, and bystanders are unharmed',
  async (name) => {
    await expectHarmlessBurst(await EVERY_STRATEGY[name]!(), 50_000);
  },
);
