#include "worker/net/pull.h"

#include <stdlib.h>

#include "common/alloc.h"
#include "common/arith.h"
#include "common/clock.h"

struct pull *pull_create(const uint8_t *offer, size_t offer_bytes) {
    struct pull *pull = alloc_array(1, sizeof(*pull));
    pull->started_ns = clock_now_ns();
    pull->result.transport = "none";
    pull->offer_data = alloc_copy(offer, offer_bytes, 1);
    offer_parse(pull->offer_data, offer_bytes, &pull->offer, &pull->result.error);
    return pull;
}

bool pull_has_more(const struct pull *pull) {
    return pull->result.error.status == STATUS_OK && pull->next_segment < pull->segment_count;
}

struct segment pull_take(struct pull *pull, uint64_t max_bytes) {
    struct segment *rest = &pull->segments[pull->next_segment];
    struct segment taken = *rest;
    taken.from.bytes = MIN(rest->from.bytes, max_bytes);
    rest->from.offset += taken.from.bytes;
    rest->to_offset += taken.from.bytes;
    rest->from.bytes -= taken.from.bytes;
    if (rest->from.bytes == 0) {
        pull->next_segment++;
    }
    return taken;
}

void pull_fail(struct pull *pull, const struct error *error) {
    if (pull->result.error.status == STATUS_OK) {
        pull->result.error = *error;
    }
}

void pull_finish(struct pull *pull) {
    if (pull->done != NULL) {
        pull->result.elapsed_ns = clock_now_ns() - pull->started_ns;
        pull->done(pull->context, pull->id, &pull->result);
    }
    free(pull->segments);
    free(pull->offer_data);
    free(pull);
}
