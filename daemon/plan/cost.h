// Predicts how long a replica's steps take, from kernel times measured on an H200.
#pragma once

#include "worker/model/layout.h"

struct gpu {
    double memory_bytes;
    double memory_speed; // An H200's is 1. Arithmetic is as fast on all of them.
};

extern const struct gpu cost_h100;
extern const struct gpu cost_h200;

// A worker, or a group of them that splits the routed experts.
struct replica {
    const struct model_config *config;
    const struct state_layout *layout;
    struct gpu gpu;
    double link_bytes_per_s; // What one GPU sends, and receives, at once.
    bool fp8_experts;
    int32_t ranks;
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

// What a rank sends for one of its tokens in one MoE layer, there and back.
double cost_exchange_bytes(const struct replica *replica, struct step_work work);

double cost_step_s(const struct replica *replica, struct step_work work);

// The prefill step that starts at `work.depth`, cut to about `budget_s` as a worker would cut it.
struct step_work cost_chunk(const struct replica *replica, struct step_work work, double budget_s);

// All the steps of `work`, whose rows are whole prompts.
double cost_prefill_s(const struct replica *replica, struct step_work work, double budget_s);
