import cluster from 'node:cluster';
import { Logger } from '@nestjs/common';
import { InvalidOptionsError } from '../core/errors.js';
import { show } from '../core/option-checks.js';
import type { Strategy } from '../core/strategy.js';
import { memory } from '../strategies/memory/memory.strategy.js';

/** Variables that a platform sets for the processes that it runs, and that a developer's shell doesn't have. */
const PLATFORMS = {
  KUBERNETES_SERVICE_HOST: 'Kubernetes',
  pm_id: 'PM2',
  NODE_APP_INSTANCE: 'a process manager',
  SUPERVISOR_PROCESS_NAME: 'Supervisor',
  NOMAD_ALLOC_ID: 'Nomad',
  ECS_CONTAINER_METADATA_URI: 'Amazon ECS',
  ECS_CONTAINER_METADATA_URI_V4: 'Amazon ECS',
  AWS_LAMBDA_FUNCTION_NAME: 'AWS Lambda',
  K_SERVICE: 'Cloud Run or Knative',
  CLOUD_RUN_JOB: 'Cloud Run',
  GAE_INSTANCE: 'App Engine',
  WEBSITE_INSTANCE_ID: 'Azure App Service',
  CONTAINER_APP_NAME: 'Azure Container Apps',
  CF_INSTANCE_GUID: 'Cloud Foundry',
  DYNO: 'Heroku',
  FLY_MACHINE_ID: 'Fly.io',
  RAILWAY_REPLICA_ID: 'Railway',
  RENDER_INSTANCE_ID: 'Render',
  VERCEL_REGION: 'Vercel',
};

const ADVICE = 'Pass one, such as redis({ url }), or memory() if there is only ever one process.';

/** The strategy of a module that names none: `memory()`, unless other instances may be running. */
export function implicitStrategy(): Strategy {
  const environment = process.env.NODE_ENV?.trim().toLowerCase();
  const sign = signOfOthers(environment);
  if (sign) {
    throw new InvalidOptionsError(
      `DistributedModule needs a strategy ${sign}. Without one, locks and ids hold within one process only. ${ADVICE}`,
    );
  }
  if (environment !== 'test') {
    new Logger('Distributed').warn(
      `DistributedModule has no strategy, so its locks and ids hold within this process only. ${ADVICE}`,
    );
  }
  return memory();
}

function signOfOthers(environment: string | undefined): string | undefined {
  const { env, pid, ppid } = process;
  if (cluster.isWorker) return 'in a worker of node:cluster';
  if (environment === 'development' || environment === 'test') return undefined;
  if (environment) return `where NODE_ENV is ${show(env.NODE_ENV)}`;
  const platform = Object.entries(PLATFORMS).find(([variable]) => env[variable]);
  if (platform) return `under ${platform[1]} (${platform[0]} is set, and NODE_ENV is not)`;
  // A desktop's terminals inherit these two, so they count only in the process that systemd started.
  if (env.SYSTEMD_EXEC_PID === `${pid}` || (env.INVOCATION_ID && ppid === 1)) return 'in a systemd service';
  return pid === 1 ? "in a container's main process" : undefined;
}
