// Kept contexts: named snapshots that stay on the device until they are dropped, expire, or stand
// in the way of an answer that has begun.
#include <stdlib.h>

#include "common/alloc.h"
#include "worker/core/state.h"

// What contexts may take of the device's pools. The rest keeps the worker serving.
static const double KEPT_SLOT_SHARE = 0.5;
static const double KEPT_PAGE_SHARE = 0.75;

static struct kept *find(const struct scheduler *scheduler, struct kept_name name) {
    struct kept *kept = NULL;
    TAILQ_FOREACH (kept, &scheduler->kept, link) {
        const struct kept_name *own = &kept->run->request.keep;
        if (prefix_equal(&own->owner, &name.owner) && strcmp(own->name, name.name) == 0) {
            break;
        }
    }
    return kept;
}

static struct kept_report describe(const struct scheduler *scheduler, const struct kept *kept) {
    const struct run_request *request = &kept->run->request;
    bool expires = kept->expires_ns != SCHEDULER_NEVER;
    return (struct kept_report){
        .name = request->keep,
        .tokens = request->prompt,
        .token_count = request->prompt_tokens,
        .salt = request->salt,
        .snapshot_tokens = kept->replica->snapshot->tokens,
        .remaining_ns = expires ? MAX(kept->expires_ns - scheduler->now_ns, 1) : 0,
        .stamp = request->keep_stamp,
    };
}

static void announce(const struct scheduler *scheduler, const struct kept *kept,
                     enum report_kind kind, uint64_t session) {
    struct kept_report report = describe(scheduler, kept);
    scheduler_report(scheduler,
                     (struct report){.kind = kind, .to.session = session, .kept = &report});
}

static void announce_buried(const struct scheduler *scheduler, const struct tombstones *list,
                            uint64_t session) {
    if (list->count > 0) {
        scheduler_report(
            scheduler,
            (struct report){.kind = REPORT_BURIED, .to.session = session, .tombstones = list});
    }
}

void kept_introduce(const struct scheduler *scheduler, uint64_t session) {
    announce_buried(scheduler, &scheduler->tombstones, session);
    const struct kept *kept = NULL;
    TAILQ_FOREACH (kept, &scheduler->kept, link) {
        announce(scheduler, kept, REPORT_KEPT, session);
    }
}

static bool is_covered(const struct run_request *request, const struct tombstones *list) {
    uint64_t key = tombstones_key(request->keep.owner.bytes, request->keep.name);
    return tombstones_cover(list, key, request->keep_stamp);
}

static void discard(struct scheduler *scheduler, struct kept *kept) {
    TAILQ_REMOVE(&scheduler->kept, kept, link);
    kept->replica->snapshot->contexts--;
    snapshot_publish(scheduler, kept->replica->snapshot);
    replica_leave(scheduler, kept->replica);
    run_release(kept->run);
    free(kept);
}

static void let_go(struct scheduler *scheduler, struct kept *kept, enum report_kind why) {
    announce(scheduler, kept, why, 0);
    discard(scheduler, kept);
}

// Counts the slot and the pages that are not marked yet, and marks them.
static void tally(const struct replica *replica, bool *slots, bool *pages, struct tier_size *sum) {
    sum->slots += !slots[replica->slot];
    slots[replica->slot] = true;
    for (int32_t i = 0; i < pages_for(replica->snapshot->tokens); i++) {
        sum->pages += !pages[replica->pages[i]];
        pages[replica->pages[i]] = true;
    }
}

static struct tier_size footprint(const struct scheduler *scheduler, const struct kept *replaced,
                                  const struct replica *replica) {
    struct tier_size size = scheduler->config.sizes[TIER_DEVICE];
    bool *slots = alloc_array(size.slots, sizeof *slots);
    bool *pages = alloc_array(size.pages, sizeof *pages);
    struct tier_size sum = {0};
    tally(replica, slots, pages, &sum);
    const struct kept *kept = NULL;
    TAILQ_FOREACH (kept, &scheduler->kept, link) {
        if (kept != replaced) {
            tally(kept->replica, slots, pages, &sum);
        }
    }
    free(slots);
    free(pages);
    return sum;
}

enum status kept_check(const struct scheduler *scheduler, const struct run_request *request,
                       const struct replica *replica, struct error *error) {
    if (is_covered(request, &scheduler->tombstones)) {
        return error_set(error, STATUS_ABORTED, "the context was deleted while it was being made");
    }
    struct tier_size size = scheduler->config.sizes[TIER_DEVICE];
    struct tier_size most = {
        .slots = MIN((int32_t)(size.slots * KEPT_SLOT_SHARE), size.slots - 2),
        .pages = (int32_t)(size.pages * KEPT_PAGE_SHARE),
    };
    struct tier_size sum = {1, pages_for(request->prompt_tokens - 1)};
    if (replica != NULL) {
        sum = footprint(scheduler, find(scheduler, request->keep), replica);
    }
    if (sum.slots > most.slots || sum.pages > most.pages) {
        return error_set(error, STATUS_RESOURCE_EXHAUSTED,
                         "a worker keeps at most %d contexts, of %lld tokens in all; delete some, "
                         "or give it more cache memory",
                         most.slots, (long long)most.pages * PAGE_TOKENS);
    }
    return STATUS_OK;
}

void kept_add(struct scheduler *scheduler, struct run *run, struct replica *replica) {
    struct kept *kept = alloc_array(1, sizeof *kept);
    int64_t keep_ns = run->request.keep_ns;
    *kept = (struct kept){
        .run = run,
        .replica = replica_use(scheduler, replica),
        .expires_ns = keep_ns == 0 ? SCHEDULER_NEVER : scheduler->now_ns + keep_ns,
    };
    run->users++;
    replica->snapshot->contexts++;
    snapshot_publish(scheduler, replica->snapshot);
    struct kept *replaced = find(scheduler, run->request.keep);
    if (replaced != NULL) {
        // A second attempt at the same context must not look like its deletion.
        if (replaced->replica != replica) {
            announce(scheduler, replaced, REPORT_DROPPED, 0);
        }
        discard(scheduler, replaced);
    }
    TAILQ_INSERT_TAIL(&scheduler->kept, kept, link);
    announce(scheduler, kept, REPORT_KEPT, 0);
}

bool kept_displace(struct scheduler *scheduler) {
    struct kept *shortest = TAILQ_FIRST(&scheduler->kept);
    if (shortest == NULL) {
        return false;
    }
    struct kept *kept = NULL;
    TAILQ_FOREACH (kept, &scheduler->kept, link) {
        if (kept->replica->snapshot->tokens < shortest->replica->snapshot->tokens) {
            shortest = kept;
        }
    }
    let_go(scheduler, shortest, REPORT_DISPLACED);
    return true;
}

bool scheduler_drop(struct scheduler *scheduler, struct kept_name name) {
    struct kept *kept = find(scheduler, name);
    if (kept == NULL) {
        return false;
    }
    let_go(scheduler, kept, REPORT_DROPPED);
    return true;
}

bool scheduler_bury(struct scheduler *scheduler, const struct tombstones *told) {
    struct tombstones gained = tombstones_merge(&scheduler->tombstones, told);
    announce_buried(scheduler, &gained, 0);
    tombstones_release(&gained);
    bool dropped = false;
    struct kept *next = NULL;
    for (struct kept *kept = TAILQ_FIRST(&scheduler->kept); kept != NULL; kept = next) {
        next = TAILQ_NEXT(kept, link);
        if (is_covered(&kept->run->request, told)) {
            let_go(scheduler, kept, REPORT_DROPPED);
            dropped = true;
        }
    }
    return dropped;
}

bool scheduler_save(struct scheduler *scheduler, struct kept_name name) {
    struct kept *kept = find(scheduler, name);
    if (kept == NULL) {
        return false;
    }
    struct kept_report report = describe(scheduler, kept);
    uint64_t job = copy_create(scheduler, replica_use(scheduler, kept->replica), NULL);
    scheduler_act(scheduler, (struct action){.kind = ACTION_SAVE,
                                             .job = job,
                                             .place = replica_place(kept->replica, 0),
                                             .kept = &report});
    return true;
}

int64_t kept_advance(struct scheduler *scheduler) {
    int64_t next_ns = SCHEDULER_NEVER;
    struct kept *next = NULL;
    for (struct kept *kept = TAILQ_FIRST(&scheduler->kept); kept != NULL; kept = next) {
        next = TAILQ_NEXT(kept, link);
        if (kept->expires_ns <= scheduler->now_ns) {
            let_go(scheduler, kept, REPORT_DROPPED);
        } else {
            next_ns = MIN(next_ns, kept->expires_ns);
        }
    }
    return next_ns;
}
