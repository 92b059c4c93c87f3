// What the coordinator's core knows of a request, and what it reports of one.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/limits.h"
#include "common/prefix.h"

enum {
    TRANSPORT_NAME_BYTES = 32,
    WORKER_NAME_BYTES = 128,
    OWNER_BYTES = 32,
};

struct context_name {
    uint8_t owner[OWNER_BYTES];
    char text[LIMIT_NAME_BYTES + 1];
};

// Every value is explicit and valid.
struct job_sampling {
    float temperature;
    float top_p;
    float min_p;
    int32_t top_k;
    float repetition_penalty;
    float presence_penalty;
    float frequency_penalty;
    const int32_t *bias_ids;
    const float *bias_values;
    int32_t bias_count;
    const int32_t *stop_ids; // All that end a choice, the model's own included.
    int32_t stop_count;
    int32_t max_tokens;
    int32_t min_tokens;
    int32_t top_logprobs;
    int32_t prompt_top_logprobs;
};

struct job_spec {
    char request_id[LIMIT_NAME_BYTES + 1];
    const int32_t *prompt;
    int32_t prompt_tokens;
    struct prefix_key salt;
    const struct prefix_key *chain; // The prompt's prefix_chain, or NULL to have it worked out.
    int32_t choice_count;
    uint64_t seed; // Of the first choice. The others' seeds derive from it.
    struct job_sampling sampling;
    bool score_prompt;
    struct context_name keep; // If it has text, the prompt becomes this context. Nothing is drawn.
    int64_t keep_ns;          // 0 is for ever.
    uint64_t keep_stamp;      // The Unix time in nanoseconds; see common/tombstones.h.
};

// Log-probabilities are the model's own, before bias, penalties and temperature.
struct scored_token {
    int32_t id;
    float logprob;
    int32_t top_count;
    int32_t top_ids[LIMIT_TOP_LOGPROBS]; // Likeliest first.
    float top_logprobs[LIMIT_TOP_LOGPROBS];
};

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

struct job_report {
    struct job_timings timings;
    int32_t cached_tokens;
    char prefill_worker[WORKER_NAME_BYTES];
    char decode_worker[WORKER_NAME_BYTES];
};
