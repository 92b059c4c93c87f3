// Sends requests of set lengths with random token prompts, and times them at the client.
#pragma once

#include "daemon/ctl/client.h"
#include "daemon/ctl/samples.h"
#include "proto/deltad/v1/inference.pb-c.h"

struct load {
    int64_t requests;
    int64_t concurrency; // The most that are open at once.
    double rate;         // Poisson arrivals a second. With 0, each starts as soon as it may.
    int64_t prompt_tokens;
    int64_t output_tokens;
    double temperature;
    uint32_t vocab_size;
    unsigned short *random_state; // For erand48; it goes on, so that no two runs share a prompt.
};

enum measure {
    MEASURE_FIRST_TOKEN,    // From the request's arrival, so time waiting for a place counts.
    MEASURE_PER_TOKEN,      // Each request's mean, after its first token.
    MEASURE_BETWEEN_TOKENS, // Every gap between replies that carry tokens.
    MEASURE_REQUEST,
    MEASURE_QUEUE, // These three are the server's own.
    MEASURE_PREFILL,
    MEASURE_TRANSFER,
    MEASURE_COUNT,
};

// Only requests that got their whole answer count, but for the gaps.
struct load_result {
    int64_t completed;
    int64_t failed;
    struct error first_failure;
    double seconds;
    int64_t cached_tokens;
    int64_t transfer_bytes;
    char transport[32]; // Of the last transfer.
    struct samples milliseconds[MEASURE_COUNT];
};

// Release the information with client_release.
enum status load_get_model(struct client *client, Deltad__V1__ModelInfo **model,
                           struct error *error);

void load_seed(unsigned short random_state[3], uint64_t seed);
void load_run(struct client *client, const struct load *load, struct load_result *result);
void load_release(struct load_result *result);
