// From vLLM's request to ours.
#pragma once

#include "daemon/api/request.h"
#include "proto/vllm/engine.pb-c.h"

// `spec` points into the message, and into these arrays.
struct vllm_spec {
    struct request_spec spec;
    bool logprobs;
    struct text_span *stops;
    int32_t *bias_ids;
    float *bias_values;
};

// Release it whether or not this succeeds.
enum status vllm_spec_read(const Vllm__Grpc__Engine__GenerateRequest *request,
                           struct vllm_spec *read, struct error *error);
void vllm_spec_release(struct vllm_spec *read);
