import { request, type IncomingHttpHeaders, type OutgoingHttpHeaders } from 'node:http';
import { buffer } from 'node:stream/consumers';
import { brotliDecompressSync, gunzipSync } from 'node:zlib';
import fastifyCompress from '@fastify/compress';
import type { INestApplication, NestApplicationOptions, Type } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { FastifyAdapter } from '@nestjs/platform-fastify';
// @ts-expect-error It has no types.
import compression from 'compression';

export type Platform = 'Express' | 'Fastify';

/** An application with its platform's usual compression. */
export async function createApp(platform: Platform, module: Type, options: NestApplicationOptions) {
  if (platform === 'Express') return (await NestFactory.create(module, options)).use(compression());
  const adapter = new FastifyAdapter();
  await adapter.register(fastifyCompress as any, { syncThreshold: 0 });
  return (await NestFactory.create(module, adapter, options)) as INestApplication;
}

export interface Sent {
  key?: string | string[];
  body?: unknown;
  method?: string;
  headers?: OutgoingHttpHeaders;
  signal?: AbortSignal;
}

export interface Answer {
  status: number;
  headers: IncomingHttpHeaders;
  /** Decompressed. */
  text: string;
  replayed: boolean;
}

/** One request on a connection of its own, by default a POST of JSON by the user ada. */
export function send(url: string, { key, body = {}, method = 'POST', headers, signal }: Sent = {}) {
  const all = { 'content-type': 'application/json', user: 'ada', ...(key !== undefined && { 'idempotency-key': key }) };
  return new Promise<Answer>((resolve, reject) => {
    request(url, { agent: false, method, signal, headers: { ...all, ...headers } }, (response) => {
      const { statusCode, headers } = response;
      const decode = { gzip: gunzipSync, br: brotliDecompressSync }[headers['content-encoding']!] ?? Buffer.from;
      const replayed = headers['idempotent-replayed'] === 'true';
      buffer(response)
        .then((bytes) => ({ status: statusCode!, headers, text: decode(bytes).toString('latin1'), replayed }))
        .then(resolve, reject);
    })
      .on('error', reject)
      .end(typeof body === 'string' ? body : JSON.stringify(body));
  });
}
