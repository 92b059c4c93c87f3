// The receiver's side of a transfer: pin, get, then the source's confirmation and our own digest.
// Nothing is used before both agree. A get cannot be called back, so a pull that has failed keeps
// its sequence's memory until the get has ended.
#include <stdlib.h>

#include "common/alloc.h"
#include "worker/core/state.h"

struct pull {
    uint64_t job;
    struct pin_request pin;
    bool file;
    bool getting;
    bool digesting;
    bool got;
    bool confirmed;
    bool closed;
    uint64_t digest;
    uint64_t source_digest;
    int64_t started_ns;
    int64_t deadline_ns;
    struct transfer_report report;
    struct error error;
};

int64_t transfer_allowance_ns(const struct scheduler *scheduler, const struct pin_request *pin) {
    int32_t pages = pages_for(pin->tokens) - pin->first_page;
    return scheduler->config.transfer_ns + scheduler->config.transfer_slot_ns +
           pages * scheduler->config.transfer_page_ns;
}

static struct action action_on(const struct seq *seq, enum action_kind kind) {
    const struct pull *pull = seq->pull;
    return (struct action){
        .kind = kind,
        .job = pull->job,
        .pin = pull->pin,
        .place = {.tier = TIER_DEVICE,
                  .slot = pull->pin.pages_only ? NO_SLOT : seq->slot,
                  .pages = seq->pages,
                  .first_page = pull->pin.first_page,
                  .tokens = pull->pin.tokens},
    };
}

void pull_start(struct scheduler *scheduler, struct seq *seq, struct run_source source,
                bool prefetch) {
    seq->pull = alloc_array(1, sizeof *seq->pull);
    *seq->pull = (struct pull){
        .job = ++scheduler->last_serial,
        .pin = {.key = seq_key(seq, source.tokens),
                .tokens = source.tokens,
                .first_page = seq->filled_pages,
                .pages_only = prefetch},
        .file = source.file,
        .getting = source.file,
        .started_ns = scheduler->now_ns,
        .deadline_ns =
            source.file ? SCHEDULER_NEVER : scheduler->now_ns + scheduler->config.transfer_ns,
        .report = {.transport = "none", .prefetch = prefetch},
    };
    struct action action = action_on(seq, source.file ? ACTION_READ : ACTION_PIN);
    action.address = source.address;
    scheduler_act(scheduler, action);
}

static struct seq *find(const struct scheduler *scheduler, uint64_t job) {
    struct seq *seq = NULL;
    TAILQ_FOREACH (seq, &scheduler->seqs, link) {
        if (seq->pull != NULL && seq->pull->job == job) {
            break;
        }
    }
    return seq;
}

// Keeps the first error. Returns whether the pull goes on.
static bool note(struct pull *pull, const struct error *error) {
    if (error != NULL && pull->error.status == STATUS_OK) {
        pull->error = *error;
    }
    return pull->error.status == STATUS_OK && !pull->closed;
}

void scheduler_pinned(struct scheduler *scheduler, uint64_t job, const struct error *error,
                      int64_t now_ns) {
    scheduler->now_ns = now_ns;
    struct seq *seq = find(scheduler, job);
    if (seq != NULL && note(seq->pull, error)) {
        seq->pull->getting = true;
        seq->pull->deadline_ns =
            scheduler->now_ns + transfer_allowance_ns(scheduler, &seq->pull->pin);
        scheduler_act(scheduler, action_on(seq, ACTION_GET));
    }
}

void scheduler_got(struct scheduler *scheduler, uint64_t job, uint64_t bytes, const char *transport,
                   const struct error *error, int64_t now_ns) {
    scheduler->now_ns = now_ns;
    struct seq *seq = find(scheduler, job);
    struct pull *pull = seq->pull;
    pull->getting = false;
    pull->report.bytes = bytes;
    pull->report.transport = transport;
    pull->got = note(pull, error);
    if (pull->got && !pull->file) {
        pull->digesting = true;
        pull->deadline_ns = scheduler->now_ns + scheduler->config.transfer_ns;
        scheduler_act(scheduler, action_on(seq, ACTION_CONFIRM));
        scheduler_act(scheduler, action_on(seq, ACTION_DIGEST));
    }
}

void scheduler_confirmed(struct scheduler *scheduler, uint64_t job, uint64_t digest,
                         const struct error *error) {
    struct seq *seq = find(scheduler, job);
    if (seq != NULL && note(seq->pull, error)) {
        seq->pull->confirmed = true;
        seq->pull->source_digest = digest;
    }
}

bool pull_digested(struct scheduler *scheduler, uint64_t job, uint64_t digest) {
    struct seq *seq = find(scheduler, job);
    if (seq != NULL) {
        seq->pull->digesting = false;
        seq->pull->digest = digest;
    }
    return seq != NULL;
}

static void adopt(struct scheduler *scheduler, struct seq *seq) {
    seq->stage = STAGE_RUNNING;
    seq_start(scheduler, seq, seq->pull->pin.tokens);
    bool cached = scheduler->config.prefix_caching && seq->position >= CACHE_LEAST_TOKENS;
    if (seq->goal == GOAL_RUN && (cached || seq->run->users > 1) &&
        seq_checkpoint(scheduler, seq) != NULL) {
        replica_set_ready(scheduler, seq->base, true);
    }
}

// Siblings that were to share the state go too, rather than compute the whole prompt here.
static void abandon(struct scheduler *scheduler, const struct seq *seq) {
    struct error error = seq->pull->error;
    if (seq->pull->file) {
        error_prefix(&error, "context '%s'", seq->run->request.keep.name);
    } else {
        error_prefix(&error, "pulling state from %s", seq->source.address);
        error.status = STATUS_ABORTED;
    }
    struct seq *other = NULL;
    TAILQ_FOREACH (other, &scheduler->seqs, link) {
        if (other->run == seq->run && !other->started && other->goal == GOAL_RUN) {
            seq_fail(scheduler, other, &error);
        }
    }
}

static void conclude(struct scheduler *scheduler, struct seq *seq) {
    struct pull *pull = seq->pull;
    pull->report.status = pull->error.status;
    pull->report.duration_ns = scheduler->now_ns - pull->started_ns;
    seq_report(scheduler, seq,
               (struct report){.kind = REPORT_TRANSFERRED, .transfer = &pull->report});
    if (pull->error.status != STATUS_OK) {
        if (!pull->pin.pages_only) {
            abandon(scheduler, seq);
        }
    } else if (pull->pin.pages_only) {
        seq->filled_pages = pull->pin.tokens / PAGE_TOKENS;
    } else {
        adopt(scheduler, seq);
    }
}

// Returns whether the outcome is known.
static bool judge(const struct scheduler *scheduler, struct pull *pull) {
    if (pull->error.status != STATUS_OK || (pull->file && pull->got)) {
        return true;
    }
    if (pull->got && pull->confirmed && !pull->digesting) {
        if (pull->digest != pull->source_digest) {
            error_set(&pull->error, STATUS_DATA_LOSS, "the digest differs from the source's");
        }
        return true;
    }
    if (scheduler->now_ns >= pull->deadline_ns) {
        error_set(&pull->error, STATUS_DEADLINE_EXCEEDED, "the transfer took too long");
        return true;
    }
    return false;
}

static void advance(struct scheduler *scheduler, struct seq *seq) {
    struct pull *pull = seq->pull;
    if (!pull->closed) {
        if (seq->goal == GOAL_RUN && !judge(scheduler, pull)) {
            return;
        }
        pull->closed = true;
        scheduler_act(scheduler, action_on(seq, ACTION_CLOSE));
        if (seq->goal == GOAL_RUN) {
            conclude(scheduler, seq);
        }
    }
    if (!pull->getting && !pull->digesting) {
        free(pull);
        seq->pull = NULL;
    }
}

static void prefetch(struct scheduler *scheduler, struct seq *seq) {
    struct run_source source = seq->source;
    int32_t pages = MIN(source.tokens, seq_reusable(scheduler, seq)) / PAGE_TOKENS;
    source.tokens = pages * PAGE_TOKENS;
    if (pages > seq->filled_pages) {
        pull_start(scheduler, seq, source, true);
    }
    seq_set_source(seq, (struct run_source){0});
}

void pulls_advance(struct scheduler *scheduler) {
    struct seq *seq = NULL;
    TAILQ_FOREACH (seq, &scheduler->seqs, link) {
        if (seq->pull != NULL) {
            advance(scheduler, seq);
        }
    }
}

int64_t pulls_prefetch(struct scheduler *scheduler) {
    int64_t next_ns = SCHEDULER_NEVER;
    struct seq *seq = NULL;
    TAILQ_FOREACH (seq, &scheduler->seqs, link) {
        if (seq->pull == NULL && seq->stage == STAGE_RECEIVING && seq->goal == GOAL_RUN &&
            seq->run->awaiting && seq->source.tokens > 0) {
            prefetch(scheduler, seq);
        }
        if (seq->pull != NULL && !seq->pull->closed) {
            next_ns = MIN(next_ns, seq->pull->deadline_ns);
        }
    }
    return next_ns;
}
