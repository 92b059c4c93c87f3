// Finding, making and dropping snapshots. There are at most as many as slots, so look-ups scan.
#include <assert.h>
#include <math.h>
#include <stdlib.h>

#include "common/alloc.h"
#include "worker/core/state.h"

// A snapshot of this length outlasts one more turnover of the slots.
static const double TURNOVER_TOKENS = 256;

static bool is_ready(const struct snapshot *snapshot) {
    return snapshot->replicas[TIER_DEVICE].state == REPLICA_READY ||
           snapshot->replicas[TIER_HOST].state == REPLICA_READY;
}

// Every snapshot takes one slot, whatever it cost to compute, so by recency alone a minute of short
// requests would push out a million-token context. A longer one therefore counts as used later.
void snapshot_touch(struct scheduler *scheduler, struct snapshot *snapshot) {
    double turnovers = sqrt(snapshot->tokens / TURNOVER_TOKENS);
    snapshot->rank =
        (double)++scheduler->touches + turnovers * scheduler->config.sizes[TIER_DEVICE].slots;
    TAILQ_REMOVE(&scheduler->snapshots, snapshot, link);
    struct snapshot *next = TAILQ_FIRST(&scheduler->snapshots);
    while (next != NULL && next->rank <= snapshot->rank) {
        next = TAILQ_NEXT(next, link);
    }
    if (next == NULL) {
        TAILQ_INSERT_TAIL(&scheduler->snapshots, snapshot, link);
    } else {
        TAILQ_INSERT_BEFORE(next, snapshot, link);
    }
}

struct snapshot *snapshot_find(const struct scheduler *scheduler, const struct prefix_key *key) {
    struct snapshot *snapshot = NULL;
    TAILQ_FOREACH (snapshot, &scheduler->snapshots, link) {
        if (prefix_equal(&snapshot->key, key)) {
            break;
        }
    }
    return snapshot;
}

static bool is_prefix(const struct snapshot *snapshot, const struct seq *seq) {
    int32_t pages = snapshot->tokens / PAGE_TOKENS;
    if (!prefix_equal(&snapshot->page_keys[pages], &seq->page_keys[pages])) {
        return false;
    }
    int32_t tail[PAGE_TOKENS];
    int32_t count = snapshot->tokens % PAGE_TOKENS;
    seq_read(seq, pages * PAGE_TOKENS, count, tail);
    return memcmp(tail, snapshot->tail, count * sizeof *tail) == 0;
}

static bool is_public(const struct scheduler *scheduler, const struct snapshot *snapshot) {
    return scheduler->config.prefix_caching || snapshot->contexts > 0;
}

struct snapshot *snapshot_best(const struct scheduler *scheduler, const struct seq *seq,
                               bool filling) {
    int32_t most = seq_reusable(scheduler, seq);
    struct snapshot *best = NULL;
    struct snapshot *snapshot = NULL;
    TAILQ_FOREACH (snapshot, &scheduler->snapshots, link) {
        bool coming = filling && snapshot->replicas[TIER_DEVICE].state == REPLICA_FILLING;
        if (snapshot->tokens <= most && (best == NULL || snapshot->tokens > best->tokens) &&
            (coming || is_ready(snapshot)) && is_prefix(snapshot, seq) &&
            (is_public(scheduler, snapshot) || snapshot->run == seq->run->serial)) {
            best = snapshot;
        }
    }
    return best;
}

int32_t snapshot_shared_pages(const struct scheduler *scheduler, enum tier tier,
                              const struct prefix_key *keys, int32_t most,
                              const struct replica **holder) {
    int32_t best = 0;
    *holder = NULL;
    const struct snapshot *snapshot = NULL;
    TAILQ_FOREACH (snapshot, &scheduler->snapshots, link) {
        int32_t pages = MIN(most, snapshot->tokens / PAGE_TOKENS);
        if (snapshot->replicas[tier].state == REPLICA_READY && pages > best &&
            prefix_equal(&snapshot->page_keys[best + 1], &keys[best + 1])) {
            best = keys_common(snapshot->page_keys, keys, pages);
            *holder = &snapshot->replicas[tier];
        }
    }
    return best;
}

struct snapshot *snapshot_of(struct scheduler *scheduler, const struct seq *seq) {
    struct prefix_key key = seq_key(seq, seq->position);
    struct snapshot *snapshot = snapshot_find(scheduler, &key);
    if (snapshot == NULL) {
        int32_t pages = seq->position / PAGE_TOKENS;
        snapshot = alloc_array(1, sizeof *snapshot);
        snapshot->tokens = seq->position;
        snapshot->key = key;
        snapshot->page_keys = alloc_copy(seq->page_keys, pages + 1, sizeof *seq->page_keys);
        seq_read(seq, pages * PAGE_TOKENS, seq->position % PAGE_TOKENS, snapshot->tail);
        for (enum tier tier = 0; tier < TIER_COUNT; tier++) {
            snapshot->replicas[tier] = (struct replica){.snapshot = snapshot, .tier = tier};
        }
        TAILQ_INSERT_TAIL(&scheduler->snapshots, snapshot, link);
    }
    snapshot->run = seq->run->serial;
    snapshot_touch(scheduler, snapshot);
    return snapshot;
}

void snapshot_announce(const struct scheduler *scheduler, const struct snapshot *snapshot,
                       enum report_kind kind, uint64_t session) {
    struct cached_report cached = {
        .tokens = snapshot->tokens,
        .page_key = snapshot->page_keys[snapshot->tokens / PAGE_TOKENS],
        .key = snapshot->key,
    };
    scheduler_report(scheduler,
                     (struct report){.kind = kind, .to.session = session, .cached = &cached});
}

void snapshot_publish(const struct scheduler *scheduler, struct snapshot *snapshot) {
    bool usable = is_ready(snapshot) && is_public(scheduler, snapshot);
    if (usable != snapshot->announced) {
        snapshot->announced = usable;
        snapshot_announce(scheduler, snapshot, usable ? REPORT_CACHED : REPORT_EVICTED, 0);
    }
}

static void set_state(struct scheduler *scheduler, struct replica *replica,
                      enum replica_state state) {
    replica->state = state;
    snapshot_publish(scheduler, replica->snapshot);
}

static void apply(struct scheduler *scheduler, const struct replica *replica,
                  void (*change)(struct pool *pool, const int32_t *ids, int32_t count)) {
    struct tier_pools *pools = &scheduler->tiers[replica->tier];
    change(&pools->slots, &replica->slot, 1);
    change(&pools->pages, replica->pages, pages_for(replica->snapshot->tokens));
}

void replica_fill(struct scheduler *scheduler, struct replica *replica, int32_t slot,
                  const int32_t *pages) {
    assert(replica->state == REPLICA_ABSENT);
    replica->state = REPLICA_FILLING;
    replica->users = 1;
    replica->offloaded = false;
    replica->slot = slot;
    replica->pages = alloc_copy(pages, pages_for(replica->snapshot->tokens), sizeof *pages);
    apply(scheduler, replica, pool_hold);
}

void replica_set_ready(struct scheduler *scheduler, struct replica *replica, bool ready) {
    assert(replica->users > 0);
    set_state(scheduler, replica, ready ? REPLICA_READY : REPLICA_FILLING);
}

struct replica *replica_use(struct scheduler *scheduler, struct replica *replica) {
    assert(replica->state != REPLICA_ABSENT);
    if (replica->users++ == 0) {
        apply(scheduler, replica, pool_pin);
    }
    return replica;
}

void replica_leave(struct scheduler *scheduler, struct replica *replica) {
    if (replica == NULL || --replica->users > 0) {
        return;
    }
    apply(scheduler, replica, pool_unpin);
    if (replica->state != REPLICA_READY) {
        replica_evict(scheduler, replica);
    }
}

void replica_evict(struct scheduler *scheduler, struct replica *replica) {
    assert(replica->users == 0);
    apply(scheduler, replica, pool_pin);
    apply(scheduler, replica, pool_release);
    free(replica->pages);
    replica->pages = NULL;
    set_state(scheduler, replica, REPLICA_ABSENT);
    struct snapshot *snapshot = replica->snapshot;
    if (snapshot->replicas[TIER_DEVICE].state == REPLICA_ABSENT &&
        snapshot->replicas[TIER_HOST].state == REPLICA_ABSENT) {
        TAILQ_REMOVE(&scheduler->snapshots, snapshot, link);
        free(snapshot->page_keys);
        free(snapshot);
    }
}

struct place replica_place(const struct replica *replica, int32_t first_page) {
    return (struct place){
        .tier = replica->tier,
        .slot = replica->slot,
        .pages = replica->pages,
        .first_page = first_page,
        .tokens = replica->snapshot->tokens,
    };
}
