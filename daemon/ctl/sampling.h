// The flags that generate and chat share, and their way into a request.
#pragma once

#include "common/flags.h"
#include "proto/deltad/v1/inference.pb-c.h"

enum {
    SAMPLING_FLAG_COUNT = 13
};

// A negative number leaves the choice to the server.
struct sampling {
    int64_t max_tokens;
    int64_t min_tokens;
    double temperature;
    double top_p;
    int64_t top_k;
    double min_p;
    double repetition_penalty;
    double presence_penalty;
    double frequency_penalty;
    int64_t seed;
    struct flag_list stop;
    bool ignore_eos;
    const char *context;

    ProtobufCBinaryData *stop_data;
};

// Sets the defaults, and writes flags that point into `sampling`.
void sampling_init(struct sampling *sampling, struct flag flags[SAMPLING_FLAG_COUNT]);

// Once, after parsing. The request borrows from `sampling`.
void sampling_apply(struct sampling *sampling, Deltad__V1__GenerateRequest *request);
void sampling_release(struct sampling *sampling);
