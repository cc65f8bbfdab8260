import { memory } from 'nestjs-distributed';

export const strategy = memory();
