// Predicts how long a replica's steps take, from kernel times measured on an H200.
#pragma once

#include "worker/model/layout.h"

enum {
    COST_MOST_WORKERS = 8 // In a replica.
};

struct gpu {
    double memory_bytes;
    double memory_speed; // An H200's is 1. Arithmetic is as fast on all of them.
};

extern const struct gpu cost_h100;
extern const struct gpu cost_h200;

// A worker, or a group of them that splits the routed experts, or a pipeline that splits the
// layers.
struct replica {
    const struct model_config *config;
    const struct state_layout *layout;
    struct gpu gpu;
    double link_bytes_per_s; // What one GPU sends, and receives, at once.
    bool fp8_experts;
    int32_t ranks;
    int32_t stages; // 0 if it is no pipeline.
    struct layer_run stage_layers[COST_MOST_WORKERS];
};

// What each of `busy_ranks` does; the others only serve their experts. Counts may be means.
struct step_work {
    double busy_ranks;
    double rows;
    double row_tokens; // 1 for decode rows.
    double depth;      // The tokens that each row has read before.
};

// One layer's operation, without the projections around it.
double cost_kda_s(const struct replica *replica, struct step_work work);
double cost_mla_s(const struct replica *replica, struct step_work work);
double cost_moe_s(const struct replica *replica, struct step_work work);

// Of a pipeline, its slowest stage's share.
double cost_step_s(const struct replica *replica, struct step_work work);

struct prefill_cost {
    double busy_s;    // Until the replica can take as much again.
    double latency_s; // Until the last step has left the last stage.
};

// `work`'s rows are whole prompts, cut into steps of about `budget_s` as a worker would cut them.
struct prefill_cost cost_prefill(const struct replica *replica, struct step_work work,
                                 double budget_s);
