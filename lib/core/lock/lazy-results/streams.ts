import { finished, type Readable } from 'node:stream';
import type { Consumption } from './consumption.js';

/** By its shape, since a stream of the `readable-stream` package, such as one of `archiver`, is no instance of Node's class. */
export function isReadable(value: unknown): value is Readable {
  const stream = value as Partial<Readable> | undefined;
  return (
    typeof stream?.read === 'function' && typeof stream.pipe === 'function' && stream.readableFlowing !== undefined
  );
}

/** The stream of a Nest `StreamableFile`, without importing Nest. */
export function streamOfFile(value: { getStream?: unknown; getHeaders?: unknown }): Readable | undefined {
  if (typeof value.getStream !== 'function' || typeof value.getHeaders !== 'function') return undefined;
  const stream: unknown = value.getStream();
  return isReadable(stream) ? stream : undefined;
}

/** The stream keeps its identity and its class. Every way of consuming it goes through `read`. */
export function lockReadable(stream: Readable, consumption: Consumption): Readable {
  const read = stream.read.bind(stream);
  // This also listens for errors, so that failing a stream which nobody reads doesn't crash the process.
  const ended = new Promise((resolve) => finished(stream, { writable: false }, resolve));
  let starved = false;
  stream.read = (size) => {
    if (consumption.failure) return null;
    const chunk: unknown = consumption.run(() => read(size));
    // With a size of 0 the stream only fills its own buffer.
    if (size === 0) return chunk;
    starved = chunk === null;
    consumption.asked();
    return chunk;
  };
  consumption.begin(
    () =>
      stream.readableFlowing === true ||
      (starved && stream.readableLength === 0 && stream.listenerCount('readable') > 0),
    (error) => (stream.destroy(error), ended),
  );
  void ended.then(() => consumption.end());
  return stream;
}

export function lockedWebStream(stream: ReadableStream, consumption: Consumption): ReadableStream {
  const reader = stream.getReader();
  let reading = false;
  let cancelled = false;
  return new ReadableStream(
    {
      start: (controller) =>
        consumption.begin(
          () => reading,
          (error) => (controller.error(error), reader.cancel(error)),
        ),
      async pull(controller) {
        if (consumption.failure) return;
        reading = true;
        const outcome = await consumption
          .run(() => reader.read())
          .catch(async (error: unknown) => {
            await consumption.end();
            throw error;
          });
        reading = false;
        if (consumption.failure || cancelled) return;
        consumption.asked();
        if (!outcome.done) return controller.enqueue(outcome.value);
        await consumption.end();
        controller.close();
      },
      cancel(reason) {
        cancelled = true;
        return consumption.run(() => reader.cancel(reason)).finally(() => consumption.end());
      },
    },
    // It reads only when its consumer does.
    { highWaterMark: 0 },
  );
}
