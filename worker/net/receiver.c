#include "worker/net/receiver.h"

#include <stdlib.h>

#include "common/alloc.h"
#include "common/arith.h"
#include "common/clock.h"
#include "common/log.h"

enum {
    WINDOW_LARGEST_GETS = 8,
    WINDOW_CHUNKS = 4, // A frozen source must not hold all of our staging.
};

struct source {
    LIST_ENTRY(source) others;
    struct link link;
    struct pull_list pulls;
    int64_t heard_ns; // When a read last ended, or the window stopped being empty.
    uint64_t bytes_in_flight;
    int32_t read_count;
    struct read reads[LINK_MAX_READS];
};

static bool has_failed(const struct source *source) {
    return source->link.error.status != STATUS_OK;
}

void receiver_init(struct receiver *receiver, struct fabric *fabric) {
    receiver->fabric = fabric;
    LIST_INIT(&receiver->sources);
    read_listen(fabric, receiver->chunks);
}

static struct source *find_source(const struct receiver *receiver, uint64_t peer_id) {
    struct source *source;
    LIST_FOREACH(source, &receiver->sources, others) {
        if (source->link.peer_id == peer_id && !has_failed(source)) {
            return source;
        }
    }
    return NULL;
}

static struct source *add_source(struct receiver *receiver, const struct identity *peer) {
    struct source *source = alloc_array(1, sizeof(*source));
    TAILQ_INIT(&source->pulls);
    LIST_INSERT_HEAD(&receiver->sources, source, others);
    link_open(&source->link, receiver->fabric, peer);
    if (has_failed(source)) {
        log_warning("%s", source->link.error.message);
    } else {
        log_info("linked to a source worker by %s%s", source->link.transport,
                 source->link.staged ? ", staged through pinned host memory" : "");
    }
    return source;
}

// The link's keys and addresses came from an earlier offer, so a later one may not differ.
static bool matches_link(const struct identity *peer, const struct link *link) {
    for (int i = 0; i < REGION_COUNT; i++) {
        if (peer->regions[i].base != link->remote[i].base ||
            peer->regions[i].bytes != link->remote[i].bytes) {
            return false;
        }
    }
    return true;
}

static void plan_warm_up(struct pull *pull) {
    pull->segments = alloc_array(NET_MAX_POOLS, sizeof(*pull->segments));
    for (uint64_t pool = 0; pool < NET_MAX_POOLS; pool++) {
        uint64_t bytes = MIN(pull->offer.source.regions[pool].bytes, (uint64_t)SCRATCH_BYTES);
        if (bytes > 0) {
            pull->segments[pull->segment_count++] =
                (struct segment){.from = {pool, 0, bytes}, .to_pool = REGION_SCRATCH};
        }
    }
}

void receiver_add(struct receiver *receiver, struct pull *pull) {
    if (pull->result.error.status != STATUS_OK) {
        pull_finish(pull);
        return;
    }
    const struct identity *peer = &pull->offer.source;
    struct source *source = find_source(receiver, peer->id);
    if (source == NULL) {
        source = add_source(receiver, peer);
        if (pull->done == NULL) {
            plan_warm_up(pull);
        }
    } else if (!matches_link(peer, &source->link)) {
        error_set(&pull->result.error, STATUS_INVALID_ARGUMENT,
                  "the peer's offer describes other pools than it did before");
    }
    pull->result.transport = source->link.transport;
    pull->result.staged = source->link.staged;
    TAILQ_INSERT_TAIL(&source->pulls, pull, order);
}

void receiver_cancel(struct receiver *receiver, uint64_t pull_id) {
    struct source *source;
    LIST_FOREACH(source, &receiver->sources, others) {
        struct pull *pull;
        TAILQ_FOREACH (pull, &source->pulls, order) {
            if (pull->id == pull_id && pull->done != NULL && pull_has_more(pull)) {
                error_set(&pull->result.error, STATUS_CANCELLED, "the pull was cancelled");
            }
        }
    }
}

void receiver_fail(struct receiver *receiver, const struct error *cause) {
    struct source *source;
    LIST_FOREACH(source, &receiver->sources, others) {
        if (!has_failed(source)) {
            source->link.error = *cause;
        }
    }
}

static bool window_has_room(const struct source *source) {
    if (source->link.staged) {
        return source->read_count < WINDOW_CHUNKS;
    }
    return source->read_count < source->link.max_reads &&
           source->bytes_in_flight < WINDOW_LARGEST_GETS * source->link.max_get_bytes;
}

// Pulls take turns, so that a short prompt does not wait behind a long one.
static struct pull *next_turn(struct source *source) {
    struct pull *pull;
    TAILQ_FOREACH (pull, &source->pulls, order) {
        if (pull_has_more(pull)) {
            TAILQ_REMOVE(&source->pulls, pull, order);
            TAILQ_INSERT_TAIL(&source->pulls, pull, order);
            return pull;
        }
    }
    return NULL;
}

static bool start_reads(struct receiver *receiver, struct source *source, int64_t now_ns) {
    bool started = false;
    while (!has_failed(source) && window_has_room(source)) {
        struct pull *pull = next_turn(source);
        struct read *read = &source->reads[source->read_count];
        if (pull == NULL || !read_start(read, &source->link, pull, receiver->chunks)) {
            break;
        }
        if (source->read_count++ == 0) {
            source->heard_ns = now_ns;
        }
        source->bytes_in_flight += read->bytes;
        pull->reads_in_flight++;
        started = true;
    }
    return started;
}

static bool advance_reads(struct source *source, int64_t now_ns) {
    int32_t kept = 0;
    for (int32_t i = 0; i < source->read_count; i++) {
        struct read *read = &source->reads[i];
        if (!read_advance(read, &source->link, now_ns)) {
            source->reads[kept++] = *read;
            continue;
        }
        if (has_failed(source)) {
            pull_fail(read->pull, &source->link.error);
        } else {
            read->pull->result.bytes += read->bytes;
        }
        read->pull->reads_in_flight--;
        source->bytes_in_flight -= read->bytes;
        source->heard_ns = now_ns;
    }
    bool ended = kept < source->read_count;
    source->read_count = kept;
    return ended;
}

static void finish_pulls(struct source *source) {
    struct pull *next;
    for (struct pull *pull = TAILQ_FIRST(&source->pulls); pull != NULL; pull = next) {
        next = TAILQ_NEXT(pull, order);
        if (has_failed(source) && pull_has_more(pull)) {
            pull_fail(pull, &source->link.error);
        }
        if (pull->reads_in_flight == 0 && !pull_has_more(pull)) {
            TAILQ_REMOVE(&source->pulls, pull, order);
            pull_finish(pull);
        }
    }
}

// Closing ends the gets in flight. UCX has been seen to leave a request pending even so; with its
// lanes gone nothing can write for it, and after a further wait it is dropped.
static bool close_source(struct source *source, int64_t now_ns) {
    struct link *link = &source->link;
    bool closed = link_close(link, now_ns);
    bool overdue = now_ns - link->closed_ns > link->fabric->config.stall_ns;
    for (int32_t i = 0; overdue && i < source->read_count; i++) {
        read_abandon(&source->reads[i]);
    }
    return (closed || overdue) && TAILQ_EMPTY(&source->pulls);
}

static bool advance_source(struct receiver *receiver, struct source *source) {
    int64_t now_ns = clock_now_ns();
    int64_t stall_ns = receiver->fabric->config.stall_ns;
    bool moved = advance_reads(source, now_ns);
    if (source->read_count > 0 && now_ns - source->heard_ns > stall_ns && !has_failed(source)) {
        error_set(&source->link.error, STATUS_DEADLINE_EXCEEDED,
                  "the source worker delivered nothing for %.1f s", (double)stall_ns / NS_PER_S);
    }
    moved |= start_reads(receiver, source, now_ns);
    finish_pulls(source);
    if (has_failed(source) && close_source(source, now_ns)) {
        LIST_REMOVE(source, others);
        link_release(&source->link);
        free(source);
    }
    return moved;
}

bool receiver_advance(struct receiver *receiver) {
    bool moved = false;
    struct source *next;
    for (struct source *source = LIST_FIRST(&receiver->sources); source != NULL; source = next) {
        next = LIST_NEXT(source, others);
        moved |= advance_source(receiver, source);
    }
    return moved;
}

bool receiver_is_busy(const struct receiver *receiver) {
    const struct source *source;
    LIST_FOREACH(source, &receiver->sources, others) {
        if (has_failed(source) || !TAILQ_EMPTY(&source->pulls)) {
            return true;
        }
    }
    return false;
}
