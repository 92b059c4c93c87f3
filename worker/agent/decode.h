// Checks commands, and turns them into the scheduler's terms. Results point into the message.
#pragma once

#include "proto/worker.pb-c.h"
#include "worker/core/scheduler.h"

// On success, release `request` with decode_run_free.
enum status decode_run(const Deltad__Worker__Run *run, const Deltad__Worker__Hello *limits,
                       struct run_request *request, struct error *error);
void decode_run_free(struct run_request *request);

enum status decode_tokens(const int32_t *tokens, size_t count, int32_t vocab, struct error *error);

// A source that makes no sense is no source.
struct run_source decode_source(const Deltad__Worker__Source *source);

enum status decode_name(const Deltad__Worker__ContextName *context, struct kept_name *name,
                        struct error *error);

int64_t decode_lifetime_ns(uint64_t keep_ms);

enum status decode_pin(const Deltad__Worker__Pin *pin, const Deltad__Worker__Hello *limits,
                       struct pin_request *request, struct error *error);
