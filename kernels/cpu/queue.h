// A CPU queue is a pool of threads. Unlike OpenMP's, they never spin and a loop never waits for a
// thread that took no part in it, so workers that share cores do not stall each other.
#pragma once

#include <stddef.h>

struct queue;

struct queue *cpu_queue_open(void);
void cpu_queue_close(struct queue *queue);

// Calls task(context, i) for every i below `count`, in any order and on any thread, and returns
// when all have. A task must not call this.
void cpu_parallel(struct queue *queue, size_t count, void (*task)(const void *context, size_t i),
                  const void *context);
