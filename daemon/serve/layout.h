// How many local workers there are, and where each runs. Pure.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/status.h"

// What `deltad-worker --probe` found. The host's CPU counts as one device.
struct devices {
    bool gpus;
    int32_t count;
    double memory_bytes; // Of the smallest.
};

struct pool_layout {
    int32_t replicas;
    int32_t ranks;       // Workers in each replica, numbered in a row.
    double weight_bytes; // Of the worker that has the most.
    bool pipelined;      // They split the layers, and not the experts.
};

// The prefill workers come first.
struct layout {
    struct pool_layout prefill;
    struct pool_layout decode;
};

// The deltad-worker flag that takes `ranks`.
static inline const char *pool_layout_flag(const struct pool_layout *pool) {
    return pool->pipelined ? "prefill-stages" : "expert-parallel";
}

int32_t layout_workers(const struct layout *layout);

// Fills in the replicas that are -1. Refuses workers that would not fit on a device together.
enum status layout_fit(struct layout *layout, const struct devices *devices, double memory_share,
                       struct error *error);

int32_t layout_device(const struct devices *devices, int32_t worker);

// How many workers, this one included, run on its device.
int32_t layout_sharers(const struct layout *layout, const struct devices *devices, int32_t worker);
