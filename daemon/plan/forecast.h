// What fits a fleet of GPUs, and how each layout of it would serve a workload. Pure.
#pragma once

#include "daemon/plan/cost.h"

struct scenario {
    struct replica replica; // Of one rank.
    int32_t gpus;
    double memory_share;
    int32_t prompt_tokens;
    int32_t output_tokens;
    int32_t concurrency; // Clients, each of which asks again as soon as it has its answer.
};

// Of one GPU, as a worker with default flags would divide it.
struct fit {
    double weight_bytes;
    double cache_bytes;
    int32_t context_tokens; // 0 if the model does not fit.
    int32_t sequences;      // Of the workload's length, at once.
};

// The largest group that is considered.
int32_t forecast_most_ranks(const struct scenario *scenario);

struct fit forecast_fit(const struct scenario *scenario, int32_t ranks);

enum family {
    FAMILY_REPLICAS, // Lone workers that do both jobs.
    FAMILY_SPLIT,    // Lone workers in two pools.
    FAMILY_STAGES,   // Pipelines in the prefill pool.
    FAMILY_GROUPS,   // Expert-parallel groups, in one pool or two.
    FAMILY_COUNT,
};

struct pool_shape {
    int32_t replicas;
    int32_t ranks;
    int32_t stages; // 0 if they are no pipelines.
};

struct forecast {
    struct pool_shape prefill;
    struct pool_shape decode;
    double first_token_s; // With no queue.
    double step_s;        // Between tokens, while no prompt is read beside them.
    double pause_s;       // The longest gap between tokens.
    double request_s;     // With all waiting.
    double tokens_per_s;  // Of output. 0 if no layout of the family fits.
};

// The family's layout with the most throughput.
struct forecast forecast_best(const struct scenario *scenario, enum family family);

// Whether `other` gains more over `simpler` than the predictions can be trusted to.
bool forecast_beats(const struct forecast *other, const struct forecast *simpler);
