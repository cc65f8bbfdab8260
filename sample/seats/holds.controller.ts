import { BadRequestException, Body, Controller, Delete, HttpCode, Post, Put } from '@nestjs/common';
import type { Lease } from 'nestjs-distributed';
import { HoldsService } from './holds.service.js';

/** The buyer keeps the leases. Each has a random secret, so nobody else can extend or end them. */
@Controller('holds')
export class HoldsController {
  constructor(private readonly holds: HoldsService) {}

  @Post()
  hold(@Body() seats: unknown): Promise<Lease[]> {
    return this.holds.hold(listOf(seats, (seat: string) => typeof seat === 'string' && /^[A-Z]\d{1,3}$/.test(seat)));
  }

  @Put()
  extend(@Body() leases: unknown): Promise<Lease[]> {
    return this.holds.extend(listOf(leases, isForSeat));
  }

  @Delete()
  @HttpCode(204)
  giveUp(@Body() leases: unknown): Promise<void> {
    return this.holds.giveUp(listOf(leases, isForSeat));
  }
}

const isForSeat = (lease: Lease): boolean => String(lease?.key).startsWith('seat:');

function listOf<T>(body: unknown, fits: (item: T) => boolean): T[] {
  if (Array.isArray(body) && body.length <= 10 && body.every(fits)) return body;
  throw new BadRequestException('Send a JSON array of up to ten seats, such as ["A1"], or of the leases that you got.');
}
