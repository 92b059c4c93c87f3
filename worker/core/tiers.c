// Eviction, and the copies that move snapshots between the device and host memory.
#include <assert.h>
#include <stdlib.h>

#include "common/alloc.h"
#include "worker/core/state.h"

enum {
    WRITE_BACK_SHARE = 8 // Copying starts when less than this fraction of a pool is free.
};

static bool is_available(const struct tier_pools *pools, struct tier_size need) {
    return pool_available(&pools->slots) >= need.slots &&
           pool_available(&pools->pages) >= need.pages;
}

// The lowest ranked replica that stands between the tier and `need`, or NULL.
static struct replica *victim(const struct scheduler *scheduler, enum tier tier,
                              struct tier_size need) {
    const struct tier_pools *pools = &scheduler->tiers[tier];
    bool for_slot = pools->slots.free_count < need.slots;
    if (!for_slot && pools->pages.free_count >= need.pages) {
        return NULL;
    }
    struct snapshot *snapshot = NULL;
    TAILQ_FOREACH (snapshot, &scheduler->snapshots, link) {
        struct replica *replica = &snapshot->replicas[tier];
        if (replica->state != REPLICA_READY || replica->users > 0) {
            continue;
        }
        if (for_slot) {
            return replica;
        }
        for (int32_t page = pages_for(snapshot->tokens) - 1; page >= 0; page--) {
            if (pools->pages.entries[replica->pages[page]].pins == 0) {
                return replica;
            }
        }
    }
    return NULL;
}

uint64_t copy_create(struct scheduler *scheduler, struct replica *from, struct replica *to) {
    struct copy *copy = alloc_array(1, sizeof *copy);
    *copy = (struct copy){.job = ++scheduler->last_serial, .from = from, .to = to};
    TAILQ_INSERT_TAIL(&scheduler->copies, copy, link);
    return copy->job;
}

static bool make_host_room(struct scheduler *scheduler, struct tier_size need) {
    if (!is_available(&scheduler->tiers[TIER_HOST], need)) {
        return false;
    }
    struct replica *replica = NULL;
    while ((replica = victim(scheduler, TIER_HOST, need)) != NULL) {
        replica_evict(scheduler, replica);
    }
    return true;
}

// A copy in the making. It holds the pages that the target's tier has already.
struct copy_draft {
    struct replica *from;
    struct replica *to;
    int32_t *pages;
    int32_t shared;
    struct tier_size need;
};

static struct copy_draft draft_open(struct scheduler *scheduler, struct replica *from,
                                    enum tier tier) {
    struct snapshot *snapshot = from->snapshot;
    struct copy_draft draft = {
        .from = replica_use(scheduler, from),
        .to = &snapshot->replicas[tier],
        .pages = alloc_array(pages_for(snapshot->tokens), sizeof *draft.pages),
    };
    const struct replica *holder = NULL;
    draft.shared = snapshot_shared_pages(scheduler, tier, snapshot->page_keys,
                                         snapshot->tokens / PAGE_TOKENS, &holder);
    if (holder != NULL) {
        memcpy(draft.pages, holder->pages, draft.shared * sizeof *draft.pages);
    }
    pool_hold(&scheduler->tiers[tier].pages, draft.pages, draft.shared);
    draft.need = (struct tier_size){1, pages_for(snapshot->tokens) - draft.shared};
    return draft;
}

static bool draft_close(struct scheduler *scheduler, struct copy_draft *draft, bool has_room) {
    struct tier_pools *pools = &scheduler->tiers[draft->to->tier];
    int32_t held = draft->shared;
    if (has_room) {
        int32_t slot = pool_take(&pools->slots);
        while (held < draft->shared + draft->need.pages) {
            draft->pages[held++] = pool_take(&pools->pages);
        }
        replica_fill(scheduler, draft->to, slot, draft->pages);
        pool_release(&pools->slots, &slot, 1);
        scheduler_act(scheduler, (struct action){
                                     .kind = ACTION_COPY,
                                     .job = copy_create(scheduler, draft->from, draft->to),
                                     .from = replica_place(draft->from, draft->shared),
                                     .place = replica_place(draft->to, draft->shared),
                                 });
    } else {
        replica_leave(scheduler, draft->from);
    }
    pool_release(&pools->pages, draft->pages, held);
    free(draft->pages);
    return has_room;
}

bool tiers_offloading(const struct scheduler *scheduler) {
    const struct copy *copy = NULL;
    TAILQ_FOREACH (copy, &scheduler->copies, link) {
        if (copy->to != NULL && copy->to->tier == TIER_HOST) {
            break;
        }
    }
    return copy != NULL;
}

static bool is_wanted(const struct scheduler *scheduler, const struct snapshot *snapshot) {
    if (scheduler->config.prefix_caching) {
        return true;
    }
    const struct seq *seq = NULL;
    TAILQ_FOREACH (seq, &scheduler->seqs, link) {
        if (seq->run->serial == snapshot->run) {
            break;
        }
    }
    return seq != NULL;
}

// One at a time, and once for each stay on the device, so that a failing copy cannot block it.
// Returns whether the replica is worth waiting for.
static bool offload(struct scheduler *scheduler, struct replica *replica) {
    const struct snapshot *snapshot = replica->snapshot;
    struct tier_size host = scheduler->config.sizes[TIER_HOST];
    if (replica->offloaded || snapshot->replicas[TIER_HOST].state != REPLICA_ABSENT ||
        host.slots == 0 || host.pages < pages_for(snapshot->tokens) ||
        !is_wanted(scheduler, snapshot)) {
        return false;
    }
    if (tiers_offloading(scheduler)) {
        return true;
    }
    replica->offloaded = true;
    struct copy_draft draft = draft_open(scheduler, replica, TIER_HOST);
    return draft_close(scheduler, &draft, make_host_room(scheduler, draft.need));
}

bool tiers_make_room(struct scheduler *scheduler, struct tier_size need, bool patient) {
    if (!is_available(&scheduler->tiers[TIER_DEVICE], need)) {
        return false;
    }
    struct replica *replica = NULL;
    while ((replica = victim(scheduler, TIER_DEVICE, need)) != NULL) {
        if (patient && offload(scheduler, replica)) {
            return false;
        }
        replica_evict(scheduler, replica);
    }
    return true;
}

bool tiers_reload(struct scheduler *scheduler, struct snapshot *snapshot, struct tier_size extra) {
    struct copy_draft draft = draft_open(scheduler, &snapshot->replicas[TIER_HOST], TIER_DEVICE);
    struct tier_size need = {draft.need.slots + extra.slots, draft.need.pages + extra.pages};
    snapshot_touch(scheduler, snapshot);
    return draft_close(scheduler, &draft, tiers_make_room(scheduler, need, true));
}

void tiers_write_back(struct scheduler *scheduler) {
    struct tier_size size = scheduler->config.sizes[TIER_DEVICE];
    const struct tier_pools *pools = &scheduler->tiers[TIER_DEVICE];
    bool roomy = pools->slots.free_count >= size.slots / WRITE_BACK_SHARE &&
                 pools->pages.free_count >= size.pages / WRITE_BACK_SHARE;
    if (roomy || scheduler->config.sizes[TIER_HOST].slots == 0) {
        return;
    }
    int32_t ahead = CEIL_DIV(size.slots, WRITE_BACK_SHARE);
    struct snapshot *snapshot = NULL;
    TAILQ_FOREACH (snapshot, &scheduler->snapshots, link) {
        struct replica *replica = &snapshot->replicas[TIER_DEVICE];
        if (replica->state == REPLICA_READY && replica->users == 0 &&
            (offload(scheduler, replica) || --ahead == 0)) {
            return;
        }
    }
}

static struct copy *copy_take(struct scheduler *scheduler, uint64_t job) {
    struct copy *copy = NULL;
    TAILQ_FOREACH (copy, &scheduler->copies, link) {
        if (copy->job == job) {
            break;
        }
    }
    assert(copy != NULL);
    TAILQ_REMOVE(&scheduler->copies, copy, link);
    return copy;
}

void scheduler_copied(struct scheduler *scheduler, uint64_t job, bool whole) {
    struct copy *copy = copy_take(scheduler, job);
    replica_set_ready(scheduler, copy->to, whole);
    if (!whole && copy->from->tier == TIER_HOST) {
        replica_set_ready(scheduler, copy->from, false); // Whoever wanted it computes it again.
    }
    replica_leave(scheduler, copy->to);
    replica_leave(scheduler, copy->from);
    free(copy);
}

void scheduler_saved(struct scheduler *scheduler, uint64_t job) {
    struct copy *copy = copy_take(scheduler, job);
    replica_leave(scheduler, copy->from);
    free(copy);
}
