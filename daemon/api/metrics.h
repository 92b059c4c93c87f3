// What this coordinator has counted. Gauges come from the workers when they are asked for.
#pragma once

#include "daemon/api/request.h"
#include "daemon/core/messages.h"

enum {
    HISTOGRAM_BOUNDS = 24,
    MOST_TRANSPORTS = 16,
};

struct histogram {
    uint64_t counts[HISTOGRAM_BOUNDS + 1];
    double sum_s;
};

struct metrics {
    uint64_t prompt_tokens;
    uint64_t cached_tokens;
    uint64_t generation_tokens;
    uint64_t finishes[FINISH_TOOL_CALLS + 1];
    uint64_t failed_requests;
    uint64_t cancelled_requests;
    struct histogram first_token;
    struct histogram per_token;
    struct histogram whole_request;

    struct {
        char name[TRANSPORT_NAME_BYTES];
        uint64_t bytes;
    } transports[MOST_TRANSPORTS];
    size_t transport_count;
    struct histogram transfer;
    uint64_t transfer_failures;
    uint64_t digest_failures;
};

void metrics_count_first_token(struct metrics *metrics, int64_t wait_ns);
void metrics_count_request(struct metrics *metrics, const struct request_summary *summary,
                           int32_t choice_count);
void metrics_count_transfer(struct metrics *metrics, const struct transfer_report *transfer);
