import { expect, test } from '@jest/globals';
import { createDistributed, memory, type Strategy } from 'nestjs-distributed';
import { recordingLogger } from '../../support/app.js';
import { block, sleep } from '../../support/time.js';

test('a pause of our own process, longer than their timeouts, fails neither the start-up nor the handing back', async () => {
  const server = memory();
  let pause = 0;
  const strategy: Strategy = {
    ...server,
    async connect(context) {
      const backend = await server.connect(context);
      const updateSlot = backend.updateSlot.bind(backend);
      backend.updateSlot = async (slot, change) => {
        await sleep(1);
        block(pause);
        pause = 0;
        await sleep(5); // The timers that are overdue run before the answer is read.
        return updateSlot(slot, change);
      };
      return backend;
    },
  };
  const logger = recordingLogger();
  pause = 700;
  const { close } = await createDistributed({ strategy, logger, connectTimeout: 300, snowflake: { workerId: 0 } });
  pause = 1400;
  await close();
  await (await createDistributed({ strategy, logger, snowflake: { workerId: 0 } })).close();
  expect(logger.lines).toEqual([expect.stringContaining('Issuing ids'), expect.stringContaining('Issuing ids')]);
});
