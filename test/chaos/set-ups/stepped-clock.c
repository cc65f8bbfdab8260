// Preloaded into a server, this shifts its wall clock by the milliseconds in the file that CLOCK_OFFSET_FILE names.
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <time.h>

static volatile int64_t *offset;

__attribute__((constructor)) static void map_offset(void) {
  offset = mmap(NULL, sizeof *offset, PROT_READ, MAP_SHARED, open(getenv("CLOCK_OFFSET_FILE"), O_RDONLY), 0);
  if (offset == MAP_FAILED) abort();
}

int gettimeofday(struct timeval *restrict time, void *restrict zone) {
  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  int64_t micros = now.tv_sec * 1000000LL + now.tv_nsec / 1000 + (offset ? *offset * 1000 : 0);
  time->tv_sec = micros / 1000000;
  time->tv_usec = micros % 1000000;
  return 0;
}
