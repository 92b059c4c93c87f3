// deltad-worker's command line.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/status.h"
#include "proto/rpc.h"

enum quantization {
    QUANTIZATION_NONE,
    QUANTIZATION_FP8,
};

// A negative number stands for a default that depends on the device or the model.
struct worker_options {
    const char *model;
    const char *listen;
    const char *health;
    int role;   // Deltad__Worker__Role
    int device; // enum device_kind
    int64_t gpu;
    int quantization;       // enum quantization
    int cache_quantization; // enum quantization

    int64_t context_tokens;
    int64_t sequences;
    int64_t chunk_tokens;
    double step_ms;
    double memory_share;
    int64_t cache_bytes;
    int64_t host_cache_bytes;
    const char *state_dir;

    int transport; // enum net_transport
    const char *transport_interface;
    double transfer_seconds;
    struct rpc_tls tls;

    int64_t expert_ranks;
    int64_t stages;
    const char *group_leader;
    int64_t group_rank;
    double group_seconds;
    double silence_seconds;

    double grace_seconds;
    int log_level;
    int log_format;

    bool probe;
    bool synthetic_weights;
    bool no_prefix_caching;
    bool transport_staging;
    bool insecure_cluster;
    bool group_shares_gpu;
};

extern const char *const worker_roles[];
extern const char *const worker_transports[];

int32_t worker_group_size(const struct worker_options *options);

enum status worker_options_parse(int argc, char **argv, struct worker_options *options,
                                 struct error *error);
