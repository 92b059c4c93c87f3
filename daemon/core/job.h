// What the coordinator's core knows of a request, and what it reports of one.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/limits.h"

enum {
    TRANSPORT_NAME_BYTES = 32
};

// Log-probabilities are the model's own, before bias, penalties and temperature.
struct scored_token {
    int32_t id;
    float logprob;
    int32_t top_count;
    int32_t top_ids[LIMIT_TOP_LOGPROBS]; // Likeliest first.
    float top_logprobs[LIMIT_TOP_LOGPROBS];
};

// Of the first placement that produced a token, but for the counts and the bytes.
struct job_timings {
    int64_t queue_ns;
    int64_t prefill_ns;
    int64_t transfer_ns;
    int64_t decode_ns;
    int64_t first_token_ns; // From arrival.
    int64_t total_ns;
    uint64_t transfer_bytes;
    char transport[TRANSPORT_NAME_BYTES]; // Empty if nothing was moved.
    int32_t recoveries;
    int32_t migrations;
};
