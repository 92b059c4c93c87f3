// Passes a step's residual stream from each stage of a pipeline to the next. It stays in float, so
// a pipeline does the arithmetic of one worker.
#pragma once

#include "worker/exec/traffic.h"

// Rank 0 schedules, so it holds the last layers, where tokens are drawn. Ranks 1, 2... hold the
// stages before it.
static inline int32_t relay_stage(int32_t rank, int32_t stages) {
    return (rank + stages - 1) % stages;
}

struct relay {
    struct traffic *traffic;
    int32_t rank;
    int32_t stages;
};

// Both come in order with the queue's other work.
void relay_receive(struct relay *relay, struct queue *queue, void *residual, size_t bytes);
void relay_send(struct relay *relay, struct queue *queue, void *residual, size_t bytes);
