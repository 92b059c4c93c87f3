// The source's side of a transfer. A loan pins state for a limited time, and vouches for it only if
// it lasted until the receiver had read everything.
#include <stdlib.h>

#include "common/alloc.h"
#include "worker/core/state.h"

static struct loan *find(const struct scheduler *scheduler, uint64_t job) {
    struct loan *loan = NULL;
    TAILQ_FOREACH (loan, &scheduler->loans, link) {
        if (loan->job == job) {
            break;
        }
    }
    return loan;
}

// A digest may still be reading the memory. That harms nobody, and its result finds no loan.
static void end(struct scheduler *scheduler, struct loan *loan) {
    replica_leave(scheduler, loan->replica);
    if (loan->pages != NULL) {
        pool_release(&scheduler->tiers[TIER_DEVICE].pages, loan->pages,
                     loan->pin.tokens / PAGE_TOKENS);
        free(loan->pages);
    }
    TAILQ_REMOVE(&scheduler->loans, loan, link);
    free(loan);
}

uint64_t scheduler_lend(struct scheduler *scheduler, const struct pin_request *pin,
                        int64_t now_ns) {
    struct loan *loan = alloc_array(1, sizeof *loan);
    *loan = (struct loan){
        .job = ++scheduler->last_serial,
        .pin = *pin,
        .deadline_ns = now_ns + transfer_allowance_ns(scheduler, pin),
    };
    TAILQ_INSERT_TAIL(&scheduler->loans, loan, link);
    return loan->job;
}

void scheduler_confirm_loan(struct scheduler *scheduler, uint64_t job) {
    struct loan *loan = find(scheduler, job);
    if (loan != NULL) {
        loan->asked = true;
    }
}

void scheduler_end_loan(struct scheduler *scheduler, uint64_t job) {
    struct loan *loan = find(scheduler, job);
    if (loan != NULL) {
        end(scheduler, loan);
    }
}

void loan_digested(struct scheduler *scheduler, uint64_t job, uint64_t digest) {
    struct loan *loan = find(scheduler, job);
    if (loan != NULL) {
        loan->digested = true;
        loan->digest = digest;
    }
}

// Whole pages never change once their step has finished, so a running sequence can lend them.
static const int32_t *finished_pages(const struct scheduler *scheduler,
                                     const struct pin_request *pin) {
    int32_t pages = pin->tokens / PAGE_TOKENS;
    const struct seq *seq = NULL;
    TAILQ_FOREACH (seq, &scheduler->seqs, link) {
        if (seq->stage == STAGE_RUNNING && seq->consumed >= pin->tokens &&
            prefix_equal(&seq->page_keys[pages], &pin->key)) {
            return seq->pages;
        }
    }
    const struct snapshot *snapshot = NULL;
    TAILQ_FOREACH (snapshot, &scheduler->snapshots, link) {
        if (snapshot->replicas[TIER_DEVICE].state == REPLICA_READY &&
            snapshot->tokens >= pin->tokens &&
            prefix_equal(&snapshot->page_keys[pages], &pin->key)) {
            return snapshot->replicas[TIER_DEVICE].pages;
        }
    }
    return NULL;
}

static void offer(struct scheduler *scheduler, struct loan *loan, struct place place) {
    loan->offered = true;
    scheduler_act(scheduler,
                  (struct action){.kind = ACTION_OFFER, .job = loan->job, .place = place});
    scheduler_act(scheduler,
                  (struct action){.kind = ACTION_DIGEST, .job = loan->job, .place = place});
}

// Both return false if the state is not here.
static bool pin_pages(struct scheduler *scheduler, struct loan *loan) {
    const int32_t *pages = finished_pages(scheduler, &loan->pin);
    if (pages == NULL) {
        return false;
    }
    int32_t count = loan->pin.tokens / PAGE_TOKENS;
    loan->pages = alloc_copy(pages, count, sizeof *pages);
    pool_hold(&scheduler->tiers[TIER_DEVICE].pages, pages, count);
    offer(scheduler, loan,
          (struct place){TIER_DEVICE, NO_SLOT, pages, loan->pin.first_page, loan->pin.tokens});
    return true;
}

static bool pin_snapshot(struct scheduler *scheduler, struct loan *loan) {
    struct snapshot *snapshot = snapshot_find(scheduler, &loan->pin.key);
    if (snapshot == NULL || snapshot->tokens != loan->pin.tokens) {
        return false;
    }
    struct replica *replica = &snapshot->replicas[TIER_DEVICE];
    if (replica->state == REPLICA_READY) {
        snapshot_touch(scheduler, snapshot);
        loan->replica = replica_use(scheduler, replica);
        offer(scheduler, loan, replica_place(replica, loan->pin.first_page));
        return true;
    }
    if (snapshot->replicas[TIER_HOST].state != REPLICA_READY) {
        return false;
    }
    return replica->state == REPLICA_FILLING ||
           tiers_reload(scheduler, snapshot, (struct tier_size){0}) || tiers_offloading(scheduler);
}

// Returns whether the loan goes on.
static bool advance(struct scheduler *scheduler, struct loan *loan) {
    struct error error = {0};
    if (scheduler->now_ns >= loan->deadline_ns) {
        error_set(&error, STATUS_DEADLINE_EXCEEDED, "the source's lease ran out");
    } else if (!loan->offered &&
               !(loan->pin.pages_only ? pin_pages : pin_snapshot)(scheduler, loan)) {
        error_set(&error, STATUS_NOT_FOUND, "the source no longer has that state at hand");
    } else if (!loan->asked || !loan->digested) {
        return true;
    }
    scheduler_act(scheduler, (struct action){
                                 .kind = error.status == STATUS_OK ? ACTION_VOUCH : ACTION_REFUSE,
                                 .job = loan->job,
                                 .digest = loan->digest,
                                 .error = &error,
                             });
    return false;
}

int64_t loans_advance(struct scheduler *scheduler) {
    int64_t next_ns = SCHEDULER_NEVER;
    struct loan *next = NULL;
    for (struct loan *loan = TAILQ_FIRST(&scheduler->loans); loan != NULL; loan = next) {
        next = TAILQ_NEXT(loan, link);
        if (advance(scheduler, loan)) {
            next_ns = MIN(next_ns, loan->deadline_ns);
        } else {
            end(scheduler, loan);
        }
    }
    return next_ns;
}
