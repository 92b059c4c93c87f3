// One call of net_pull or net_prepare, from its arguments to its one completion.
#pragma once

#include <sys/queue.h>

#include "worker/net/offer.h"

struct pull {
    TAILQ_ENTRY(pull) order;
    uint64_t id;
    net_done_fn *done; // NULL for a warm-up, which only a new link runs.
    void *context;
    int64_t started_ns;

    uint8_t *offer_data;
    struct offer offer;
    struct segment *segments;
    size_t segment_count;

    size_t next_segment;     // The segments are used up from the front.
    int32_t reads_in_flight; // While there are any, the targets may still be written.
    struct net_result result;
};

TAILQ_HEAD(pull_list, pull);

// Any thread. A refusal is left in the result.
struct pull *pull_create(const uint8_t *offer, size_t offer_bytes);

bool pull_has_more(const struct pull *pull);

// Cuts up to `max_bytes` off the front of what remains.
struct segment pull_take(struct pull *pull, uint64_t max_bytes);

// Records the first failure. No read starts after it.
void pull_fail(struct pull *pull, const struct error *error);

// Runs the completion and frees the pull.
void pull_finish(struct pull *pull);
