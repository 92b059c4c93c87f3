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
    double weight_bytes;
};

struct layout {
    int32_t prefill; // Workers 0 to prefill - 1; the decode workers follow.
    int32_t decode;
};

// Fills in the sizes that are -1. Refuses workers that would not fit on a device together.
enum status layout_fit(struct layout *layout, const struct devices *devices, double memory_share,
                       struct error *error);

int32_t layout_device(const struct devices *devices, int32_t worker);

// How many workers, this one included, run on its device.
int32_t layout_sharers(const struct layout *layout, const struct devices *devices, int32_t worker);
