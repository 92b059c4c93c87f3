// Who gets memory. Running sequences grow first, oldest first, and pause the youngest if they must.
// Then waiting ones are admitted in order, each with all that it needs to start or with nothing.
#include "common/alloc.h"
#include "worker/core/state.h"

enum verdict {
    VERDICT_DONE,
    VERDICT_LATER,   // It waits for something other than memory, so others may pass it.
    VERDICT_NO_ROOM, // Others wait behind it, or a long prompt would never get in.
};

static bool is_active(const struct seq *seq, enum stage stage) {
    return seq->stage == stage && seq->goal == GOAL_RUN;
}

static void reserve_page_list(struct seq *seq, int32_t count) {
    seq->pages = alloc_reserve(seq->pages, &seq->page_capacity, count, sizeof *seq->pages);
}

static void pause_youngest(struct scheduler *scheduler) {
    struct seq *youngest = NULL;
    struct seq *seq = NULL;
    TAILQ_FOREACH (seq, &scheduler->seqs, link) {
        if (seq->stage == STAGE_RUNNING) {
            if (seq->goal != GOAL_RUN) {
                return; // Its memory is about to come back.
            }
            youngest = seq;
        }
    }
    if (youngest != NULL) {
        youngest->goal = GOAL_WAIT;
        scheduler->pauses++;
    }
}

// Keeps a page ahead of each step in flight. False if some sequence has to wait for one.
static bool grow(struct scheduler *scheduler) {
    struct seq *seq = NULL;
    TAILQ_FOREACH (seq, &scheduler->seqs, link) {
        int32_t reach =
            MIN(seq->position + scheduler->config.depth, seq_last_position(scheduler, seq));
        if (!is_active(seq, STAGE_RUNNING) || pages_for(reach) <= seq->page_count) {
            continue;
        }
        if (!tiers_make_room(scheduler, (struct tier_size){.pages = 1}, true)) {
            if (!tiers_offloading(scheduler)) {
                pause_youngest(scheduler);
            }
            return false;
        }
        reserve_page_list(seq, seq->page_count + 1);
        seq->pages[seq->page_count++] = pool_take(&scheduler->tiers[TIER_DEVICE].pages);
    }
    return true;
}

static int32_t pages_to_start(const struct scheduler *scheduler, const struct seq *seq) {
    int32_t reach = seq->token_count + scheduler->config.reserve_tokens;
    return pages_for(MIN(reach, seq_last_position(scheduler, seq)));
}

// Takes a lane, a slot and pages, of which the first `shared` are the holder's.
static bool take_memory(struct scheduler *scheduler, struct seq *seq, const struct replica *holder,
                        int32_t shared) {
    struct tier_pools *pools = &scheduler->tiers[TIER_DEVICE];
    int32_t count = pages_to_start(scheduler, seq);
    reserve_page_list(seq, count);
    if (holder != NULL) {
        memcpy(seq->pages, holder->pages, shared * sizeof *seq->pages);
    }
    pool_hold(&pools->pages, seq->pages, shared);
    if (!tiers_make_room(scheduler, (struct tier_size){1, count - shared}, true)) {
        pool_release(&pools->pages, seq->pages, shared);
        return false;
    }
    for (int32_t page = shared; page < count; page++) {
        seq->pages[page] = pool_take(&pools->pages);
    }
    seq->page_count = count;
    seq->filled_pages = shared;
    seq->slot = pool_take(&pools->slots);
    seq->lane = pool_take(&scheduler->lanes);
    seq->lane_state = LANE_STALE;
    seq->after_chunk = false;
    seq->forking = false;
    seq->diverges = 0;
    return true;
}

static enum verdict admit_to_receive(struct scheduler *scheduler, struct seq *seq) {
    int32_t most = seq->run->awaiting ? seq_reusable(scheduler, seq) : seq->source.tokens;
    const struct replica *holder = NULL;
    int32_t shared = 0;
    if (scheduler->config.prefix_caching && !seq->source.file) {
        shared = snapshot_shared_pages(scheduler, TIER_DEVICE, seq->page_keys, most / PAGE_TOKENS,
                                       &holder);
    }
    if (!take_memory(scheduler, seq, holder, shared)) {
        return VERDICT_NO_ROOM;
    }
    seq->stage = STAGE_RECEIVING;
    if (seq->run->request.await_resume && !seq->booked) {
        seq->booked = true;
        seq_report(scheduler, seq, (struct report){.kind = REPORT_BOOKED});
    }
    if (!seq->run->awaiting) {
        pull_start(scheduler, seq, seq->source, false);
    }
    return VERDICT_DONE;
}

// Where the prompt parts from a cached one, if that is far past its best snapshot.
static int32_t divergence(const struct scheduler *scheduler, const struct seq *seq, int32_t have) {
    int32_t tokens = 0;
    for (enum tier tier = 0; scheduler->config.prefix_caching && tier < TIER_COUNT; tier++) {
        const struct replica *holder = NULL;
        int32_t most = (seq->token_count - 1) / PAGE_TOKENS;
        int32_t pages = snapshot_shared_pages(scheduler, tier, seq->page_keys, most, &holder);
        tokens = MAX(tokens, pages * PAGE_TOKENS);
    }
    bool apart =
        tokens - have >= SHARE_LEAST_TOKENS && seq->token_count - tokens > CACHE_LEAST_TOKENS;
    return apart ? tokens : 0;
}

static enum verdict admit_to_run(struct scheduler *scheduler, struct seq *seq,
                                 struct snapshot *best) {
    int32_t have = best == NULL ? 0 : best->tokens;
    struct replica *base = NULL;
    if (best != NULL) {
        snapshot_touch(scheduler, best);
        base = replica_use(scheduler, &best->replicas[TIER_DEVICE]);
    }
    int32_t diverges = divergence(scheduler, seq, have);
    if (!take_memory(scheduler, seq, base, have / PAGE_TOKENS)) {
        replica_leave(scheduler, base);
        return VERDICT_NO_ROOM;
    }
    seq->stage = STAGE_RUNNING;
    seq->base = base;
    seq->forking = have % PAGE_TOKENS != 0;
    seq->diverges = diverges;
    seq_start(scheduler, seq, have);
    return VERDICT_DONE;
}

// Whether another sequence is about to have much more of this one's state than `have` tokens. If
// so, it is asked to leave a snapshot there.
static bool follows(struct scheduler *scheduler, const struct seq *seq, int32_t have) {
    int32_t most = seq_reusable(scheduler, seq);
    struct seq *other = NULL;
    TAILQ_FOREACH (other, &scheduler->seqs, link) {
        bool sibling = other->run == seq->run;
        bool pulling = other->stage == STAGE_RECEIVING && !other->run->awaiting;
        bool prefilling = other->stage == STAGE_RUNNING && other->position < other->token_count - 1;
        if (other->goal != GOAL_RUN || !(pulling || prefilling) ||
            !(sibling || scheduler->config.prefix_caching)) {
            continue;
        }
        int32_t common = MIN(seq_common(seq, other), MIN(most, other->token_count - 1));
        if (common - have < (sibling ? 1 : SHARE_LEAST_TOKENS)) {
            continue;
        }
        if (pulling && other->source.tokens <= common) {
            return true;
        }
        if (prefilling && other->position < common) {
            other->wanted_at = other->wanted_at == 0 ? common : MIN(other->wanted_at, common);
            return true;
        }
    }
    return false;
}

static bool should_pull(const struct scheduler *scheduler, const struct seq *seq, int32_t have) {
    return seq->source.file ||
           (seq->source.tokens > have && seq->source.tokens <= seq_reusable(scheduler, seq));
}

static enum verdict admit(struct scheduler *scheduler, struct seq *seq) {
    if (seq->run->awaiting && seq->id != seq->run->first_id) {
        return VERDICT_LATER;
    }
    bool has_lane = scheduler->lanes.free_count > 0;
    struct snapshot *best = snapshot_best(scheduler, seq, true);
    int32_t have = best == NULL ? 0 : best->tokens;
    if (seq->run->awaiting || should_pull(scheduler, seq, have)) {
        return has_lane ? admit_to_receive(scheduler, seq) : VERDICT_NO_ROOM;
    }
    if (follows(scheduler, seq, have)) {
        return VERDICT_LATER;
    }
    if (best != NULL && best->replicas[TIER_DEVICE].state == REPLICA_FILLING) {
        return best->replicas[TIER_HOST].state == REPLICA_READY ? VERDICT_NO_ROOM : VERDICT_LATER;
    }
    if (best != NULL && best->replicas[TIER_DEVICE].state == REPLICA_ABSENT) {
        struct tier_size own = {1, pages_to_start(scheduler, seq) - have / PAGE_TOKENS};
        if (has_lane) {
            tiers_reload(scheduler, best, own);
        }
        return VERDICT_NO_ROOM;
    }
    if (best != NULL && have == seq_last_position(scheduler, seq)) {
        snapshot_touch(scheduler, best);
        seq->base = replica_use(scheduler, &best->replicas[TIER_DEVICE]);
        seq_start(scheduler, seq, have); // It has nothing to compute, so it needs no memory.
        return VERDICT_DONE;
    }
    return has_lane ? admit_to_run(scheduler, seq, best) : VERDICT_NO_ROOM;
}

// A booked sequence has been resumed. If its memory no longer suits it, it queues again, in its
// old place.
static void receive(struct scheduler *scheduler, struct seq *seq) {
    const struct snapshot *best = snapshot_best(scheduler, seq, true);
    int32_t reach = MIN(seq->token_count, seq_last_position(scheduler, seq));
    if (should_pull(scheduler, seq, best == NULL ? 0 : best->tokens) &&
        seq->filled_pages <= seq->source.tokens / PAGE_TOKENS &&
        seq->page_count >= pages_for(reach)) {
        pull_start(scheduler, seq, seq->source, false);
    } else {
        seq->goal = GOAL_WAIT;
    }
}

static bool memory_may_return(const struct scheduler *scheduler) {
    const struct seq *seq = NULL;
    TAILQ_FOREACH (seq, &scheduler->seqs, link) {
        if (seq->stage != STAGE_WAITING || seq->base != NULL) {
            return true;
        }
    }
    const struct loan *loan = NULL;
    TAILQ_FOREACH (loan, &scheduler->loans, link) {
        if (loan->offered) {
            return true;
        }
    }
    return !TAILQ_EMPTY(&scheduler->copies);
}

// It was booked and has been resumed, so another worker is holding state for it.
static bool is_owed(const struct seq *seq) {
    return seq->booked && !seq->run->awaiting && !seq->started;
}

// Bookings wait for a prefill worker, whose memory may be held for a sequence that waits here. So
// if nothing else will free memory, the youngest booking gives way, and is booked again later.
static void break_circle(struct scheduler *scheduler) {
    struct seq *youngest = NULL;
    struct seq *seq = NULL;
    TAILQ_FOREACH (seq, &scheduler->seqs, link) {
        if (is_active(seq, STAGE_RECEIVING) && seq->run->awaiting) {
            youngest = seq;
        } else if (seq->stage == STAGE_RECEIVING || seq->stage == STAGE_RUNNING) {
            return;
        }
    }
    if (youngest != NULL && TAILQ_EMPTY(&scheduler->copies)) {
        youngest->goal = GOAL_WAIT;
    }
}

// A context can be computed again later; an answer that has begun cannot be taken back.
static enum verdict admit_or_displace(struct scheduler *scheduler, struct seq *seq) {
    const struct run_request *request = &seq->run->request;
    bool answering = request->begun || seq->token_count > request->prompt_tokens;
    enum verdict verdict = admit(scheduler, seq);
    while (verdict == VERDICT_NO_ROOM && answering && !memory_may_return(scheduler) &&
           kept_displace(scheduler)) {
        verdict = admit(scheduler, seq);
    }
    return verdict;
}

// Returns whether all of them that could be admitted were.
static bool admit_in_order(struct scheduler *scheduler, bool owed) {
    struct seq *seq = NULL;
    TAILQ_FOREACH (seq, &scheduler->seqs, link) {
        if (!is_active(seq, STAGE_WAITING) || is_owed(seq) != owed ||
            admit_or_displace(scheduler, seq) != VERDICT_NO_ROOM) {
            continue;
        }
        if (memory_may_return(scheduler)) {
            return false;
        }
        struct error error;
        error_set(&error, STATUS_RESOURCE_EXHAUSTED,
                  "kept contexts leave no room for a sequence of %d tokens; delete some",
                  seq->token_count);
        seq_fail(scheduler, seq, &error);
    }
    return true;
}

void seqs_admit(struct scheduler *scheduler) {
    struct seq *seq = NULL;
    TAILQ_FOREACH (seq, &scheduler->seqs, link) {
        seq->wanted_at = 0;
        if (is_active(seq, STAGE_RECEIVING) && !seq->run->awaiting && seq->pull == NULL) {
            receive(scheduler, seq);
        }
    }
    seqs_settle(scheduler);
    if (!grow(scheduler)) {
        return;
    }
    if (admit_in_order(scheduler, true)) {
        admit_in_order(scheduler, false);
    } else {
        break_circle(scheduler);
    }
}
