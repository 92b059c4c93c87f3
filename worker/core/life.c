// How a sequence starts, stops and gives its memory back.
#include <assert.h>

#include "worker/core/state.h"

void seq_start(struct scheduler *scheduler, struct seq *seq, int32_t position) {
    seq->position = position;
    seq->consumed = position;
    seq->served_ns = scheduler->now_ns;
    seq_set_source(seq, (struct run_source){0});
    if (!seq->started) {
        seq->started = true;
        seq->started_ns = scheduler->now_ns;
        seq_report(scheduler, seq, (struct report){.kind = REPORT_STARTED, .tokens = position});
    }
    if (position == seq_last_position(scheduler, seq)) {
        seq_complete(scheduler, seq);
    }
}

void seq_finish(struct scheduler *scheduler, struct seq *seq, enum seq_finish finish) {
    seq_report(scheduler, seq, (struct report){.kind = REPORT_ENDED, .finish = finish});
    seq->goal = GOAL_END;
}

void seq_fail(struct scheduler *scheduler, struct seq *seq, const struct error *error) {
    seq_report(scheduler, seq, (struct report){.kind = REPORT_ENDED, .error = error});
    seq->goal = GOAL_END;
}

void seq_complete(struct scheduler *scheduler, struct seq *seq) {
    if (!seq->run->request.hold) {
        seq_finish(scheduler, seq, SEQ_LENGTH);
    } else if (seq->goal != GOAL_END) {
        seq->goal = GOAL_HOLD;
    }
}

struct replica *seq_checkpoint(struct scheduler *scheduler, struct seq *seq) {
    assert(seq->base == NULL);
    if (!tiers_make_room(scheduler, (struct tier_size){.slots = 1}, false)) {
        return NULL;
    }
    struct replica *replica = &snapshot_of(scheduler, seq)->replicas[TIER_DEVICE];
    if (replica->state != REPLICA_ABSENT) {
        return NULL;
    }
    struct pool *slots = &scheduler->tiers[TIER_DEVICE].slots;
    replica_fill(scheduler, replica, seq->slot, seq->pages);
    pool_release(slots, &seq->slot, 1);
    seq->slot = pool_take(slots);
    seq->base = replica;
    return replica;
}

// Leaves its state behind as a snapshot. False if another of the same is still being filled.
static bool freeze(struct scheduler *scheduler, struct seq *seq) {
    bool has_state = seq->stage == STAGE_RUNNING && seq->base == NULL && seq->position > 0;
    bool worth_caching = scheduler->config.prefix_caching && seq->position >= CACHE_LEAST_TOKENS;
    if (!has_state || seq->spoilt || (seq->goal == GOAL_END && !worth_caching)) {
        return true;
    }
    struct replica *replica = &snapshot_of(scheduler, seq)->replicas[TIER_DEVICE];
    if (replica->state == REPLICA_ABSENT) {
        replica_fill(scheduler, replica, seq->slot, seq->pages);
        replica_set_ready(scheduler, replica, true);
        replica_leave(scheduler, replica);
    }
    return replica->state == REPLICA_READY;
}

static void release(struct scheduler *scheduler, struct seq *seq) {
    if (seq->stage == STAGE_RECEIVING || seq->stage == STAGE_RUNNING) {
        struct tier_pools *pools = &scheduler->tiers[TIER_DEVICE];
        pool_release(&scheduler->lanes, &seq->lane, 1);
        pool_release(&pools->slots, &seq->slot, 1);
        pool_release(&pools->pages, seq->pages, seq->page_count);
    }
    replica_leave(scheduler, seq->base);
    seq->base = NULL;
    seq->page_count = 0;
    seq->stage = STAGE_WAITING;
}

static void keep(struct scheduler *scheduler, struct seq *seq) {
    struct error error;
    if (kept_check(scheduler, &seq->run->request, seq->base, &error) != STATUS_OK) {
        seq_fail(scheduler, seq, &error);
        return;
    }
    kept_add(scheduler, seq->run, seq->base);
    seq_finish(scheduler, seq, SEQ_LENGTH);
}

static void hold(struct scheduler *scheduler, struct seq *seq) {
    seq->stage = STAGE_HELD;
    struct snapshot *best = snapshot_best(scheduler, seq, false);
    bool on_device = best != NULL && best->replicas[TIER_DEVICE].state == REPLICA_READY;
    if (best != NULL) {
        seq->base = replica_use(scheduler, &best->replicas[on_device ? TIER_DEVICE : TIER_HOST]);
    }
    if (seq->run->request.keep.name != NULL && seq->started && on_device &&
        best->tokens == seq_last_position(scheduler, seq)) {
        keep(scheduler, seq);
        return;
    }
    int64_t prefill_ns = seq->started ? scheduler->now_ns - seq->started_ns : 0;
    seq_report(scheduler, seq,
               (struct report){.kind = REPORT_HELD,
                               .tokens = best == NULL ? 0 : best->tokens,
                               .prefill_ns = prefill_ns});
}

static bool settle(struct scheduler *scheduler, struct seq *seq) {
    bool settled = seq->goal == GOAL_RUN || (seq->goal == GOAL_HOLD && seq->stage == STAGE_HELD);
    if (settled || seq->rows > 0 || seq->pull != NULL || !freeze(scheduler, seq)) {
        return false;
    }
    release(scheduler, seq);
    if (seq->goal == GOAL_WAIT) {
        seq->goal = GOAL_RUN;
    } else if (seq->goal == GOAL_HOLD) {
        hold(scheduler, seq);
    }
    if (seq->goal == GOAL_END) {
        release(scheduler, seq);
        TAILQ_REMOVE(&scheduler->seqs, seq, link);
        seq_destroy(seq);
    }
    return true;
}

bool seqs_settle(struct scheduler *scheduler) {
    bool moved = false;
    struct seq *next = NULL;
    for (struct seq *seq = TAILQ_FIRST(&scheduler->seqs); seq != NULL; seq = next) {
        next = TAILQ_NEXT(seq, link);
        moved |= settle(scheduler, seq);
    }
    return moved;
}
