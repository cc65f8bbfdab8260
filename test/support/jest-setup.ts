import 'reflect-metadata';
import { afterAll, afterEach, beforeEach } from '@jest/globals';
import { cleanupScope } from './cleanup.js';

let cleanUpTest: () => Promise<void>;
beforeEach(() => void (cleanUpTest = cleanupScope()));
afterEach(() => cleanUpTest());
afterAll(cleanupScope());
