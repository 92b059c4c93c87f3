// The scheduler's life, its commands, and the order in which it decides.
#include <assert.h>
#include <stdlib.h>

#include "common/alloc.h"
#include "worker/core/state.h"

struct scheduler *scheduler_create(const struct scheduler_config *config) {
    assert(config->sizes[TIER_DEVICE].slots >= 2);
    assert(config->sizes[TIER_DEVICE].pages > pages_for(config->context_tokens));
    assert(config->depth >= 1 && config->depth <= SCHEDULER_MAX_DEPTH);
    struct scheduler *scheduler = alloc_array(1, sizeof *scheduler);
    scheduler->config = *config;
    scheduler->config.stages = MAX(config->stages, 1);
    scheduler->pace = (struct pace){config->token_ns, config->attention_tokens};
    pool_init(&scheduler->lanes, config->lanes);
    for (enum tier tier = 0; tier < TIER_COUNT; tier++) {
        pool_init(&scheduler->tiers[tier].slots, config->sizes[tier].slots);
        pool_init(&scheduler->tiers[tier].pages, config->sizes[tier].pages);
    }
    for (int i = 0; i < SCHEDULER_MAX_DEPTH; i++) {
        scheduler->steps[i].rows = alloc_array(config->lanes, sizeof(struct step_row));
    }
    TAILQ_INIT(&scheduler->seqs);
    TAILQ_INIT(&scheduler->snapshots);
    TAILQ_INIT(&scheduler->copies);
    TAILQ_INIT(&scheduler->loans);
    TAILQ_INIT(&scheduler->kept);
    return scheduler;
}

static void free_snapshot(struct snapshot *snapshot) {
    free(snapshot->replicas[TIER_DEVICE].pages);
    free(snapshot->replicas[TIER_HOST].pages);
    free(snapshot->page_keys);
    free(snapshot);
}

static void free_loan(struct loan *loan) {
    free(loan->pages);
    free(loan);
}

static void free_kept(struct kept *kept) {
    run_release(kept->run);
    free(kept);
}

#define FREE_LIST(tag, list, release)                                                              \
    for (struct tag *item = TAILQ_FIRST(list), *next = NULL; item != NULL; item = next) {          \
        next = TAILQ_NEXT(item, link);                                                             \
        release(item);                                                                             \
    }

void scheduler_destroy(struct scheduler *scheduler) {
    FREE_LIST(seq, &scheduler->seqs, seq_destroy)
    FREE_LIST(snapshot, &scheduler->snapshots, free_snapshot)
    FREE_LIST(copy, &scheduler->copies, free)
    FREE_LIST(loan, &scheduler->loans, free_loan)
    FREE_LIST(kept, &scheduler->kept, free_kept)
    for (int i = 0; i < SCHEDULER_MAX_DEPTH; i++) {
        free(scheduler->steps[i].rows);
    }
    for (enum tier tier = 0; tier < TIER_COUNT; tier++) {
        pool_destroy(&scheduler->tiers[tier].slots);
        pool_destroy(&scheduler->tiers[tier].pages);
    }
    pool_destroy(&scheduler->lanes);
    tombstones_release(&scheduler->tombstones);
    free(scheduler);
}

int64_t scheduler_advance(struct scheduler *scheduler, int64_t now_ns) {
    scheduler->now_ns = now_ns;
    kept_advance(scheduler);
    int64_t loans_ns = loans_advance(scheduler);
    pulls_advance(scheduler);
    // Admission may stop a sequence, and settling it may let another in.
    do {
        seqs_admit(scheduler);
    } while (seqs_settle(scheduler));
    steps_launch(scheduler);
    tiers_write_back(scheduler);
    int64_t pulls_ns = pulls_prefetch(scheduler);
    int64_t kept_ns = kept_advance(scheduler);
    return MIN(loans_ns, MIN(pulls_ns, kept_ns));
}

void scheduler_digested(struct scheduler *scheduler, uint64_t job, uint64_t digest) {
    if (!pull_digested(scheduler, job, digest)) {
        loan_digested(scheduler, job, digest);
    }
}

void scheduler_run(struct scheduler *scheduler, const struct run_request *request) {
    struct run *run = run_create(scheduler, request);
    struct seq *first = NULL;
    for (int32_t i = 0; i < request->sequence_count; i++) {
        struct seq *seq = seq_create(run, &request->sequences[i], first);
        TAILQ_INSERT_TAIL(&scheduler->seqs, seq, link);
        if (first != NULL) {
            continue;
        }
        first = seq;
        seq_set_source(seq, request->source);
        struct error error;
        if (request->keep.name != NULL && kept_check(scheduler, request, NULL, &error)) {
            seq_fail(scheduler, seq, &error);
        }
    }
}

static struct seq *find(const struct scheduler *scheduler, struct seq_name name) {
    struct seq *seq = NULL;
    TAILQ_FOREACH (seq, &scheduler->seqs, link) {
        if (seq->id == name.id && seq->run->request.session == name.session &&
            seq->goal != GOAL_END) {
            break;
        }
    }
    return seq;
}

void scheduler_resume(struct scheduler *scheduler, struct seq_name name, const int32_t *output,
                      int32_t output_count, struct run_source source) {
    struct seq *seq = NULL;
    TAILQ_FOREACH (seq, &scheduler->seqs, link) {
        if (seq->run->awaiting && seq->run->first_id == name.id &&
            seq->run->request.session == name.session && seq->goal == GOAL_RUN) {
            break;
        }
    }
    if (seq == NULL) {
        return;
    }
    // If the first sequence is gone, the next pulls for the rest.
    seq->run->awaiting = false;
    seq_set_source(seq, source);
    if (seq->id != name.id) {
        return;
    }
    if (output_count > scheduler->config.context_tokens - seq->token_count) {
        struct error error;
        error_set(&error, STATUS_INVALID_ARGUMENT, "the sequence is longer than the limit of %d",
                  scheduler->config.context_tokens);
        seq_fail(scheduler, seq, &error);
        return;
    }
    for (int32_t i = 0; i < output_count; i++) {
        seq_append(seq, output[i]);
    }
}

void scheduler_prefetch(struct scheduler *scheduler, struct seq_name name,
                        struct run_source source) {
    struct seq *seq = find(scheduler, name);
    if (seq != NULL && seq->run->awaiting) {
        seq_set_source(seq, source);
    }
}

static const struct error CANCELLED = {STATUS_CANCELLED, "cancelled"};

void scheduler_cancel(struct scheduler *scheduler, struct seq_name name,
                      const struct error *reason) {
    struct seq *seq = find(scheduler, name);
    if (seq != NULL) {
        seq_fail(scheduler, seq, reason == NULL ? &CANCELLED : reason);
    }
}

void scheduler_suspend(struct scheduler *scheduler, struct seq_name name) {
    struct seq *seq = find(scheduler, name);
    if (seq != NULL) {
        seq->goal = GOAL_HOLD;
    }
}

void scheduler_attach(struct scheduler *scheduler, uint64_t session, int64_t now_ns) {
    scheduler->now_ns = now_ns;
    const struct snapshot *snapshot = NULL;
    TAILQ_FOREACH (snapshot, &scheduler->snapshots, link) {
        if (snapshot->announced) {
            snapshot_announce(scheduler, snapshot, REPORT_CACHED, session);
        }
    }
    kept_introduce(scheduler, session);
}

void scheduler_detach(struct scheduler *scheduler, uint64_t session) {
    struct seq *seq = NULL;
    TAILQ_FOREACH (seq, &scheduler->seqs, link) {
        if (seq->run->request.session == session) {
            seq_fail(scheduler, seq, &CANCELLED);
        }
    }
}
