// What follows from each thing that a worker says of a sequence. News that does not suit the
// choice's stage is ignored, so no worker can make a token appear twice.
#include <stdio.h>

#include "common/alloc.h"
#include "common/arith.h"
#include "daemon/core/state.h"

enum {
    MOST_SETBACKS = 32,
    PREFETCH_TOKENS = 8192,
};

static bool is_producing(const struct leg *leg) {
    const struct choice *choice = leg->choice;
    if (leg == choice->runner) {
        return choice->stage == STAGE_RUNNING;
    }
    return choice->stage == STAGE_FILLING || choice->stage == STAGE_MOVE_BOOKING ||
           choice->stage == STAGE_MOVE_HOLDING;
}

static void name_worker(char name[WORKER_NAME_BYTES], const struct leg *leg) {
    snprintf(name, WORKER_NAME_BYTES, "%s", leg->member->address);
}

void sequence_resume(struct coordinator *core, struct choice *choice, struct order_source source) {
    choice->stage = STAGE_STARTING;
    leg_order(core, choice->runner, ORDER_RESUME, choice->booked_output_tokens, source);
}

static void hear_booked(struct coordinator *core, struct choice *choice) {
    if (choice->stage == STAGE_BOOKING) {
        placement_fill(core, choice);
    } else if (choice->stage == STAGE_MOVE_BOOKING) {
        choice->stage = STAGE_MOVE_HOLDING;
        leg_order(core, choice->source, ORDER_SUSPEND, choice->output_tokens,
                  (struct order_source){0});
    }
}

// Whichever of a group starts first shows that their shared state has arrived.
static void dissolve_group(struct coordinator *core, struct choice *lead) {
    struct job *job = lead->job;
    leg_drop(core, &lead->source);
    for (int32_t i = 0; i < job->spec.choice_count; i++) {
        if (job->choices[i].lead == lead) {
            job->choices[i].lead = &job->choices[i];
        }
    }
}

static void hear_started(struct coordinator *core, struct leg *leg, int32_t reused_tokens) {
    struct choice *choice = leg->choice;
    struct job *job = choice->job;
    leg->started = true;
    if (job->started_ns < 0) {
        job->started_ns = core->now_ns;
        struct job_timings *timings = &job->report.timings;
        timings->queue_ns = MAX(0, core->now_ns - job->arrival_ns - timings->transfer_ns);
        job->report.cached_tokens = MIN(reused_tokens, job->spec.prompt_tokens);
        name_worker(job->report.prefill_worker, leg);
    }
    if (leg == choice->runner && choice->stage == STAGE_STARTING &&
        choice->lead->stage == STAGE_STARTING) {
        dissolve_group(core, choice->lead);
        choice->stage = STAGE_RUNNING;
        core->migrations += choice->moving;
        job->report.timings.migrations += choice->moving;
        choice->moving = false;
    }
}

static void hear_progress(struct coordinator *core, struct leg *leg, int32_t consumed_tokens) {
    struct choice *choice = leg->choice;
    const struct job *job = choice->job;
    leg_set_backlog(leg, job->spec.prompt_tokens + choice->output_tokens - consumed_tokens);
    if (job->first_token_ns < 0) {
        actions_push(core,
                     (struct action){.kind = ACTION_PROGRESS,
                                     .job = job->id,
                                     .done_tokens = MIN(consumed_tokens, job->spec.prompt_tokens)});
    }
    if (choice->stage == STAGE_FILLING &&
        consumed_tokens - choice->prefetched_tokens >= PREFETCH_TOKENS) {
        choice->prefetched_tokens = consumed_tokens;
        leg_order(core, choice->runner, ORDER_PREFETCH, choice->output_tokens,
                  (struct order_source){leg->member->address, consumed_tokens});
    }
}

// A later attempt scores the prompt from its start again.
static void hear_scores(struct coordinator *core, struct job *job, const struct news *news) {
    int32_t known = job->scored_tokens - news->tokens;
    int32_t count = MIN(news->scores.count - known, job->spec.prompt_tokens - job->scored_tokens);
    if (!job_is_scoring(job) || known < 0 || count <= 0) {
        return;
    }
    const struct scored_token *items =
        actions_copy(core, news->scores.items + known, count, sizeof *items);
    actions_push(core, (struct action){.kind = ACTION_SCORES,
                                       .job = job->id,
                                       .scores = {job->scored_tokens, items, count}});
    job->scored_tokens += count;
}

static enum job_finish judge_token(const struct choice *choice, int32_t id) {
    const struct job_sampling *sampling = &choice->job->spec.sampling;
    for (int32_t i = 0; i < sampling->stop_count; i++) {
        if (sampling->stop_ids[i] == id) {
            return JOB_STOPPED;
        }
    }
    return choice->output_tokens >= sampling->max_tokens ? JOB_AT_LENGTH : JOB_GOES_ON;
}

static void put_out(struct coordinator *core, struct leg *leg, const struct scored_token *token,
                    enum job_finish finish) {
    struct choice *choice = leg->choice;
    struct job *job = choice->job;
    struct action action = {
        .kind = ACTION_OUTPUT,
        .job = job->id,
        .output = {.choice = (int32_t)(choice - job->choices), .finish = finish},
    };
    if (token != NULL) {
        action.output.has_token = true;
        action.output.token = *token;
    }
    actions_push(core, action);
    if (finish != JOB_GOES_ON) {
        choice_end(core, choice);
    }
}

static void hear_token(struct coordinator *core, struct leg *leg, const struct news *news) {
    struct choice *choice = leg->choice;
    struct job *job = choice->job;
    if (job->first_token_ns < 0) {
        job->first_token_ns = core->now_ns;
        job->report.timings.prefill_ns += news->prefill_ns;
    }
    if (!leg->produced) {
        leg->produced = true;
        leg_set_backlog(leg, 0);
        name_worker(job->report.decode_worker, leg);
    }
    // The first token of a hand-off shows nothing about the pull that follows it.
    if (leg == choice->runner) {
        choice->failed_pulls = 0;
        choice->lost_workers = 0;
    }
    choice->output = alloc_reserve(choice->output, &choice->output_capacity,
                                   (size_t)choice->output_tokens + 1, sizeof *choice->output);
    choice->output[choice->output_tokens++] = news->token.id;
    put_out(core, leg, &news->token, judge_token(choice, news->token.id));
}

static void hear_held(struct coordinator *core, struct leg *leg, const struct news *news) {
    struct choice *choice = leg->choice;
    if (choice->job->first_token_ns < 0) {
        choice->job->report.timings.prefill_ns += news->prefill_ns;
    }
    leg_set_backlog(leg, 0);
    sequence_resume(core, choice, (struct order_source){leg->member->address, news->tokens});
}

static void hear_transferred(struct job *job, const struct transfer_report *transfer) {
    struct job_timings *timings = &job->report.timings;
    if (transfer->status == STATUS_OK) {
        timings->transfer_bytes += transfer->bytes;
        timings->transfer_ns += transfer->prefetch ? 0 : transfer->duration_ns;
        memcpy(timings->transport, transfer->transport, sizeof timings->transport);
    }
}

// The one path of recovery: place the prompt and the tokens so far again.
static void retry(struct coordinator *core, struct leg *leg, struct error *cause) {
    struct choice *lead = leg->choice->lead;
    struct job *job = lead->job;
    lead->setbacks++;
    if (lead->stage == STAGE_MOVE_BOOKING && leg == lead->runner) {
        leg_drop(core, &lead->runner);
        lead->runner = lead->source;
        lead->source = NULL;
        lead->stage = STAGE_RUNNING;
        lead->moving = false;
        return;
    }
    if (lead->lost_workers >= MOST_LOST_WORKERS || lead->setbacks >= MOST_SETBACKS) {
        error_prefix(cause, "given up after %d tries", lead->setbacks);
        job_fail(core, job, cause);
        return;
    }
    int32_t sequences = 0;
    for (int32_t i = 0; i < job->spec.choice_count; i++) {
        sequences += job->choices[i].lead == lead;
    }
    core->recoveries += sequences;
    job->report.timings.recoveries += sequences;
    actions_push(core, (struct action){.kind = ACTION_RETRIED,
                                       .job = job->id,
                                       .cause = actions_copy(core, cause, 1, sizeof *cause)});
    choice_withdraw(core, lead);
}

// The ranks of a group go one after another, and a sequence may be placed on each in turn.
static bool has_lost(const struct choice *choice, uint64_t group) {
    for (int32_t i = 0; group != 0 && i < choice->lost_workers; i++) {
        if (choice->lost_groups[i] == group) {
            return true;
        }
    }
    return false;
}

void sequence_lose(struct coordinator *core, struct leg *leg) {
    struct choice *lead = leg->choice->lead;
    bool only_booked =
        leg == leg->choice->runner && lead->stage != STAGE_STARTING && lead->stage != STAGE_RUNNING;
    uint64_t group = leg->member->view.hello.group;
    if (!only_booked && !has_lost(lead, group)) {
        lead->lost_groups[lead->lost_workers++] = group; // The last of these ends the job.
    }
    struct error cause;
    error_set(&cause, STATUS_UNAVAILABLE, "worker %s was lost", leg->member->address);
    retry(core, leg, &cause);
}

static void hear_ended(struct coordinator *core, struct leg *leg, const struct news *news) {
    struct choice *choice = leg->choice;
    enum status status = news->ended.status;
    if (status == STATUS_OK && (leg == choice->runner || choice->source_draws) &&
        (news->ended.finish != JOB_GOES_ON || choice->job->spec.sampling.max_tokens == 0)) {
        put_out(core, leg, NULL, JOB_AT_LENGTH); // A stop token would have finished it already.
        return;
    }
    struct error cause;
    error_set(&cause,
              status != STATUS_OK && status != STATUS_CANCELLED ? status : STATUS_UNAVAILABLE,
              "worker %s: %s", leg->member->address, news->ended.message);
    bool move_refused = choice->stage == STAGE_MOVE_BOOKING && leg == choice->runner;
    bool may_fit_elsewhere = false;
    if (status == STATUS_RESOURCE_EXHAUSTED && job_keeps(&choice->job->spec)) {
        may_fit_elsewhere = !leg->member->crowded && core->member_count > 1;
        leg->member->crowded = true;
    }
    // The answer began after this run was ordered. Kept contexts will give way to the next.
    bool refused_late = status == STATUS_RESOURCE_EXHAUSTED && job_has_begun(choice->job);
    if (cause.status == STATUS_UNAVAILABLE || cause.status == STATUS_ABORTED || move_refused ||
        may_fit_elsewhere || refused_late) {
        choice->lead->failed_pulls += status == STATUS_ABORTED;
        retry(core, leg, &cause);
    } else {
        job_fail(core, choice->job, &cause);
    }
}

void sequence_hear(struct coordinator *core, struct leg *leg, const struct news *news) {
    struct choice *choice = leg->choice;
    if (news->kind == NEWS_TOKEN && is_producing(leg)) {
        hear_token(core, leg, news);
    } else if (news->kind == NEWS_BOOKED && leg == choice->runner) {
        hear_booked(core, choice);
    } else if (news->kind == NEWS_STARTED) {
        hear_started(core, leg, news->tokens);
    } else if (news->kind == NEWS_PROGRESS && is_producing(leg)) {
        hear_progress(core, leg, news->tokens);
    } else if (news->kind == NEWS_SCORES) {
        hear_scores(core, choice->job, news);
    } else if (news->kind == NEWS_HELD && leg == choice->source &&
               (choice->stage == STAGE_FILLING || choice->stage == STAGE_MOVE_HOLDING)) {
        hear_held(core, leg, news);
    } else if (news->kind == NEWS_TRANSFERRED) {
        hear_transferred(choice->job, &news->transfer);
    } else if (news->kind == NEWS_ENDED) {
        hear_ended(core, leg, news);
    }
}
