import type { Integration } from '../integration.js';
import { adoptKnex } from './knex.js';
import { adoptMikroOrm } from './mikro-orm.js';
import { adoptTransactionHost } from './nestjs-cls.js';
import { adoptPrisma } from './prisma.js';
import { adoptSequelize } from './sequelize.js';
import { adoptTypeOrm } from './typeorm.js';

// Each asks for a string or a flag as well as for methods, since a mock has whatever method it is asked for.
const LIBRARIES = [adoptTypeOrm, adoptTransactionHost, adoptPrisma, adoptMikroOrm, adoptSequelize, adoptKnex];

/** Makes the transactions of the database libraries in the container frames of the call chain. */
export const transactions: Integration = {
  adopt(instance) {
    for (const adopt of LIBRARIES) adopt(instance);
  },
};
