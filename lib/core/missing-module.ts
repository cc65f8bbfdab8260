import { NotBoundError } from './errors.js';

export const IMPORT_THE_MODULE =
  'add DistributedModule.forRoot() to the imports of the root module or, in a test, ' +
  "DistributedTestingModule from 'nestjs-distributed/testing' to those of Test.createTestingModule";

/** For a service made with `new`, or listed in `providers`, as Nest's own message for a missing module suggests. */
export function madeByHand(service: string): NotBoundError {
  return new NotBoundError(
    `${service} can't be made with new or listed in providers. To inject it, ${IMPORT_THE_MODULE}.`,
  );
}
