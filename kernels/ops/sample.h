// Drawing tokens and scoring them. A lane holds one sequence's sampling state on the device.
#pragma once

#include <stdint.h>

enum {
    MAX_TOP_LOGPROBS = 20,
    SCORE_ONLY = -1,
    PADDING_JOB = -2,
};

// Applied in this order: bias, penalties, temperature, min-p, top-k, top-p.
struct sampling {
    uint64_t seed;
    float temperature;        // 0 takes the largest, ties going to the lower id.
    float top_p;              // 1 is off.
    float min_p;              // 0 is off.
    int32_t top_k;            // 0 is off.
    float repetition_penalty; // 1 is off. It counts the prompt too; the next two do not.
    float presence_penalty;
    float frequency_penalty;
    int32_t min_position; // Before this position, tokens marked TOKEN_STOPS are never drawn.
};

// What a lane knows of one token of the vocabulary.
struct token_state {
    float bias;
    uint32_t marks; // The times it was drawn, under the flags below.
};

#define TOKEN_IN_PROMPT 0x80000000U
#define TOKEN_STOPS 0x40000000U
#define TOKEN_COUNT_MASK 0x3fffffffU

struct sample_job {
    struct sampling sampling;
    int32_t lane;     // Or SCORE_ONLY, or PADDING_JOB, which touches nothing.
    int32_t token;    // The one that SCORE_ONLY scores.
    int32_t position; // Of the token to draw. The noise depends on this and the seed alone.
    int32_t top_count;
};

// Log-probabilities are the model's own, before bias, penalties and temperature.
struct sample_result {
    int32_t token;
    int32_t finite; // 0 if a logit was NaN or infinite; `token` is then in range but means nothing.
    float logprob;
    int32_t top_tokens[MAX_TOP_LOGPROBS]; // Likeliest first.
    float top_logprobs[MAX_TOP_LOGPROBS];
};

// A drawn token is also counted in token_states and left in lane_tokens. No two jobs share a lane.
struct sample_args {
    int32_t job_count;
    int32_t vocab;
    const struct sample_job *jobs;
    const float *logits;              // [job_count][vocab]
    struct token_state *token_states; // [lane][vocab]
    int32_t *lane_tokens;             // [lane]
    struct sample_result *results;    // [job_count]
};
