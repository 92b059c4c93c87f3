// Divides cache memory between state slots and pages.
#pragma once

#include "worker/core/scheduler.h"
#include "worker/model/layout.h"

enum {
    SIZING_GPU_LANES = 256, // The defaults of --max-num-seqs and --max-num-batched-tokens.
    SIZING_GPU_CHUNK_TOKENS = 8192,
    // The CUDA context, recorded steps and UCX's buffers, which nothing else counts.
    SIZING_UNCOUNTED_BYTES = 3 << 29,
};

struct capacity {
    struct tier_size size;
    int32_t lanes;
    int32_t context_tokens;
};

// What `wanted`, whose size is ignored, can make good use of.
uint64_t sizing_ample_bytes(const struct state_layout *layout, struct capacity wanted);

// One sequence of the longest length always fits. To that end the lanes may be cut, and so may the
// context, unless `context_fixed`.
enum status sizing_device(const struct state_layout *layout, uint64_t bytes, bool context_fixed,
                          struct capacity *capacity, struct error *error);

// Nothing if a snapshot would not fit.
struct tier_size sizing_host(const struct state_layout *layout, uint64_t bytes,
                             int32_t context_tokens);

uint64_t sizing_bytes(const struct state_layout *layout, struct tier_size size);

uint64_t sizing_host_default_bytes(uint64_t host_memory_bytes);
