import { Redis } from 'ioredis';

let sent = 0;
const { sendCommand } = Redis.prototype;
Redis.prototype.sendCommand = function (command, stream) {
  sent++;
  return sendCommand.call(this, command, stream);
};

/** How many commands this process has sent to Redis, on all its connections. */
export const commandsSent = () => sent;
