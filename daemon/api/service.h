// What every front shares. Functions are called on the loop's thread unless they say otherwise,
// and callbacks run there, never from inside the function that asked for them.
#pragma once

#include "daemon/text/tokenizer.h"

enum {
    TENANT_BYTES = 32
};

struct event_base;
struct service;

// Stands for an API key. All zeros where the server needs none.
struct tenant {
    uint8_t id[TENANT_BYTES];
};

enum access {
    ACCESS_INFERENCE,
    ACCESS_ADMIN,
};

struct service_info {
    const char *model_name;
    int32_t max_model_len; // Prompt and answer together.
    bool synthetic_weights;
    int64_t started_unix_s;
};

// Summed over the workers in service.
struct service_load {
    int32_t running; // Sequences.
    int32_t waiting;
    int32_t max_running;
    int64_t used_tokens; // Of the latent cache.
    int64_t total_tokens;
    double cache_usage; // The fuller of pages and state slots, from 0 to 1.
};

struct event_base *service_base(const struct service *service);
const struct tokenizer *service_tokenizer(const struct service *service); // From any thread.
struct service_info service_info(const struct service *service);
struct service_load service_load(const struct service *service);

// STATUS_UNAVAILABLE, with the cause, unless a request can be served now.
enum status service_check_ready(const struct service *service, struct error *error);

// STATUS_NOT_FOUND unless `name` is empty or the served model's.
enum status service_check_model(const struct service *service, struct text_span name,
                                struct error *error);

// `authorization` is the header's value, or NULL.
enum status service_authenticate(const struct service *service, const char *authorization,
                                 enum access access, struct tenant *tenant, struct error *error);

// Appends the whole cluster's metrics in Prometheus's text format.
void service_write_metrics(const struct service *service, struct text_buffer *text);

// Runs `work` on the tokenizer pool, or at once if its input is small, and later `done` on the
// loop. It cannot be cancelled. Refuses, calling neither, when too many bytes wait already.
enum status service_offload(struct service *service, size_t input_bytes,
                            void (*work)(void *argument), void (*done)(void *argument),
                            void *argument, struct error *error);
