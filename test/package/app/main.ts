import { checks } from './checks.js';
import { report } from './support.js';

void report(checks);
