// An executor's exchanges with the other ranks of its group, counted and timed.
#pragma once

#include "worker/group/exchange.h"

struct traffic {
    struct exchange *exchange; // NULL outside a group.
    const struct ops *ops;
    struct stopwatch *stopwatch; // In device memory: the wait, beyond the work that overlaps it.
    uint64_t sent_bytes;         // Enqueued since its owner last cleared it.
};

// As exchange_start and exchange_finish.
void traffic_start(struct traffic *traffic, struct queue *queue, const struct transfer *transfers,
                   size_t count);
void traffic_finish(struct traffic *traffic, struct queue *queue);
