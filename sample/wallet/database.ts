import { fenceSchema } from 'nestjs-distributed';
import { Column, Entity, PrimaryColumn, type DataSourceOptions } from 'typeorm';

export const FENCE_TABLE = 'wallet_sample.fence';
export const ACCOUNT_COUNT = 3;

@Entity({ schema: 'wallet_sample', name: 'accounts' })
export class Account {
  @PrimaryColumn('int')
  id!: number;

  @Column('int')
  balance!: number;
}

export const DATABASE: DataSourceOptions = { type: 'postgres', url: process.env.DATABASE_URL, entities: [Account] };

/** Makes the tables anew, in a schema of their own. */
export const RESET = `
  DROP SCHEMA IF EXISTS wallet_sample CASCADE;
  CREATE SCHEMA wallet_sample;
  CREATE TABLE wallet_sample.accounts (id int PRIMARY KEY, balance int NOT NULL);
  INSERT INTO wallet_sample.accounts SELECT generate_series(0, ${ACCOUNT_COUNT - 1}), 10000;
  ${fenceSchema('postgres', FENCE_TABLE)}`;
