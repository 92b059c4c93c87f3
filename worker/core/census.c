// Counts of what the scheduler holds: the load that it reports, and an audit of its pools.
#include <stdlib.h>

#include "common/alloc.h"
#include "worker/core/state.h"

static void count_seq(const struct scheduler *scheduler, const struct seq *seq,
                      struct scheduler_load *load) {
    load->running += seq->stage == STAGE_RECEIVING || seq->stage == STAGE_RUNNING;
    load->waiting += seq->stage == STAGE_WAITING;
    load->held += seq->stage == STAGE_HELD;
    bool follower = !seq->started && seq->id != seq->run->first_id;
    if (seq->goal != GOAL_RUN || seq->run->awaiting || follower) {
        return;
    }
    int32_t done = seq->stage == STAGE_RUNNING ? seq->consumed : seq->source.tokens;
    int32_t left = seq->token_count - done;
    if (left > SHORT_TAIL_TOKENS) {
        load->backlog_tokens += left;
        load->backlog_ns += (int64_t)(pace_work(&scheduler->pace, done, left) *
                                      scheduler->pace.token_ns / scheduler->config.stages);
    }
}

struct scheduler_load scheduler_load(const struct scheduler *scheduler, int64_t now_ns) {
    const struct tier_pools *device = &scheduler->tiers[TIER_DEVICE];
    const struct tier_pools *host = &scheduler->tiers[TIER_HOST];
    struct scheduler_load load = {
        .used = {device->slots.pinned_count, device->pages.pinned_count},
        .host_used = {host->slots.size - host->slots.free_count,
                      host->pages.size - host->pages.free_count},
        .pauses = scheduler->pauses,
    };
    if (scheduler->steps_launched > scheduler->steps_finished) {
        const struct step *step =
            &scheduler->steps[scheduler->steps_finished % SCHEDULER_MAX_DEPTH];
        load.step_age_ns = now_ns - MAX(step->launched_ns, scheduler->step_finished_ns);
    }
    const struct seq *seq = NULL;
    TAILQ_FOREACH (seq, &scheduler->seqs, link) {
        count_seq(scheduler, seq, &load);
    }
    const struct kept *kept = NULL;
    TAILQ_FOREACH (kept, &scheduler->kept, link) {
        load.kept++;
    }
    const struct loan *loan = NULL;
    TAILQ_FOREACH (loan, &scheduler->loans, link) {
        load.jobs++;
    }
    const struct copy *copy = NULL;
    TAILQ_FOREACH (copy, &scheduler->copies, link) {
        load.jobs++;
    }
    return load;
}

static void recount(struct pool_entry *entries, const int32_t *ids, int32_t count, bool pinned) {
    for (int32_t i = 0; i < count; i++) {
        entries[ids[i]].references++;
        entries[ids[i]].pins += pinned;
    }
}

static bool agrees(const struct pool *pool, const struct pool_entry *entries) {
    int32_t free_count = 0;
    int32_t pinned_count = 0;
    for (int32_t id = 0; id < pool->size; id++) {
        free_count += entries[id].references == 0;
        pinned_count += entries[id].pins > 0;
    }
    return free_count == pool->free_count && pinned_count == pool->pinned_count &&
           memcmp(entries, pool->entries, pool->size * sizeof *entries) == 0;
}

static bool audit_tier(const struct scheduler *scheduler, enum tier tier) {
    const struct tier_pools *pools = &scheduler->tiers[tier];
    struct pool_entry *slots = alloc_array(pools->slots.size, sizeof *slots);
    struct pool_entry *pages = alloc_array(pools->pages.size, sizeof *pages);
    const struct snapshot *snapshot = NULL;
    TAILQ_FOREACH (snapshot, &scheduler->snapshots, link) {
        const struct replica *replica = &snapshot->replicas[tier];
        if (replica->state != REPLICA_ABSENT) {
            recount(slots, &replica->slot, 1, replica->users > 0);
            recount(pages, replica->pages, pages_for(snapshot->tokens), replica->users > 0);
        }
    }
    const struct seq *seq = NULL;
    TAILQ_FOREACH (seq, &scheduler->seqs, link) {
        if (tier == TIER_DEVICE && (seq->stage == STAGE_RECEIVING || seq->stage == STAGE_RUNNING)) {
            recount(slots, &seq->slot, 1, true);
            recount(pages, seq->pages, seq->page_count, true);
        }
    }
    const struct loan *loan = NULL;
    TAILQ_FOREACH (loan, &scheduler->loans, link) {
        if (tier == TIER_DEVICE && loan->pages != NULL) {
            recount(pages, loan->pages, loan->pin.tokens / PAGE_TOKENS, true);
        }
    }
    bool sound = agrees(&pools->slots, slots) && agrees(&pools->pages, pages);
    free(slots);
    free(pages);
    return sound;
}

bool scheduler_audit(const struct scheduler *scheduler) {
    return audit_tier(scheduler, TIER_DEVICE) && audit_tier(scheduler, TIER_HOST);
}
