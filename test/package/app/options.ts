/** Further options for `NestFactory.create`. A test may replace this file. */
export const options = {};
