// Which worker does what. Costs are in prompt tokens to compute.
#include <stdlib.h>

#include "common/alloc.h"
#include "common/arith.h"
#include "daemon/core/state.h"

enum {
    SEQUENCE_COST = 512, // Of each sequence that a decode worker has already.
    PULL_COST = 128,
    PULLED_PER_COMPUTED = 16,
    FULL_COST = 1 << 24, // Of a worker whose pages would not hold the prompt now.
    CROWDED_COST = 1 << 25,
    QUIET_COST = 1 << 26,
    // Sequences that wait on a worker, so that it never idles. The rest wait here, where they can
    // still go to whichever worker has room first.
    SPARE_SEQUENCES = 4,
    MOST_SHARED_PULLS = 2, // After this many failed pulls, one worker computes everything.
    MOST_MOVE_SETBACKS = 16,
};

static int32_t length_of(const struct choice *choice) {
    return choice->job->spec.prompt_tokens + choice->output_tokens;
}

static int32_t count_sequences(const struct member *member) {
    return member->leg_count + member->foreign_sequences;
}

static bool fits(const struct member *member, const struct choice *choice) {
    int32_t needed_tokens = length_of(choice) + (choice->job->spec.sampling.max_tokens > 0);
    return needed_tokens <= member->view.hello.context_tokens;
}

static bool can_run(const struct member *member, const struct choice *choice, bool prefill_pool) {
    const struct member_view *view = &member->view;
    return view->in_service && !view->hello.follows &&
           (view->hello.pool == POOL_PREFILL) == prefill_pool && fits(member, choice);
}

// Another coordinator's work never shuts us out altogether.
static bool has_room(const struct member *member) {
    return member->leg_count == 0 ||
           count_sequences(member) < member->view.hello.max_sequences + SPARE_SEQUENCES;
}

enum outlook {
    OUTLOOK_NO_WORKER,
    OUTLOOK_FULL,
    OUTLOOK_ROOM,
};

static enum outlook survey(const struct coordinator *core, const struct choice *choice,
                           bool prefill_pool) {
    enum outlook outlook = OUTLOOK_NO_WORKER;
    for (size_t i = 0; i < core->member_count && outlook != OUTLOOK_ROOM; i++) {
        if (can_run(core->members[i], choice, prefill_pool)) {
            outlook = has_room(core->members[i]) ? OUTLOOK_ROOM : OUTLOOK_FULL;
        }
    }
    return outlook;
}

// Pools are only labels: with no decode worker left, the prefill pool decodes.
static enum outlook survey_runners(const struct coordinator *core, const struct choice *choice,
                                   bool *prefill_pool) {
    enum outlook outlook = survey(core, choice, false);
    *prefill_pool = outlook == OUTLOOK_NO_WORKER;
    return *prefill_pool ? survey(core, choice, true) : outlook;
}

// It has missed heartbeats, and may be about to be given up.
static bool is_quiet(const struct coordinator *core, const struct member *member) {
    return member->silent_ns > core->options.silence_ns / 2;
}

// Sets each member's cached_tokens, and returns the longest prefix that may be pulled.
static struct order_source match_cache(struct coordinator *core, const struct choice *choice) {
    const struct job *job = choice->job;
    for (size_t i = 0; i < core->member_count; i++) {
        core->members[i]->cached_tokens = 0;
    }
    struct order_source best = {0};
    if (job_is_scoring(job)) {
        return best;
    }
    bool needs_logits = !job_keeps(&job->spec) && choice->output_tokens == 0;
    cache_index_match(&core->cache, &job->spec, job->spec.prompt_tokens - needs_logits);
    for (size_t i = 0; choice->failed_pulls == 0 && i < core->member_count; i++) {
        const struct member *member = core->members[i];
        if (member->cached_tokens > best.tokens && !is_quiet(core, member)) {
            best = (struct order_source){member->address, member->cached_tokens};
        }
    }
    return best;
}

static int64_t cost_of(const struct member *member, const struct choice *choice,
                       struct order_source best, bool decodes) {
    const struct member_view *view = &member->view;
    int32_t missing_tokens = length_of(choice) - member->cached_tokens;
    int64_t cost = member->backlog_tokens + member->foreign_backlog_tokens + missing_tokens;
    int32_t pulled_tokens = best.tokens - member->cached_tokens;
    if (pulled_tokens > 0) {
        cost += PULL_COST + pulled_tokens / PULLED_PER_COMPUTED - pulled_tokens;
    }
    if (decodes) {
        cost += (int64_t)SEQUENCE_COST * count_sequences(member);
    }
    if (member->crowded && job_keeps(&choice->job->spec)) {
        cost += CROWDED_COST;
    }
    int64_t free_pages = view->hello.pages - view->load.used_pages;
    return cost + (free_pages * view->hello.page_tokens < missing_tokens ? FULL_COST : 0);
}

static struct member *choose(const struct coordinator *core, const struct choice *choice,
                             struct order_source best, bool prefill_pool, bool decodes) {
    struct member *chosen = NULL;
    int64_t least_cost = 0;
    for (size_t i = 0; i < core->member_count; i++) {
        struct member *member = core->members[i];
        if (!can_run(member, choice, prefill_pool) || (decodes && !has_room(member))) {
            continue;
        }
        int64_t cost =
            cost_of(member, choice, best, decodes) + (is_quiet(core, member) ? QUIET_COST : 0);
        if (chosen == NULL || cost < least_cost ||
            (cost == least_cost && member->last_turn < chosen->last_turn)) {
            chosen = member;
            least_cost = cost;
        }
    }
    return chosen;
}

// A run that computes its prompt, from the longest prefix to be had.
static struct order compute_order(struct leg *leg, struct order_source best) {
    const struct job *job = leg->choice->job;
    int32_t cached_tokens = leg->member->cached_tokens;
    leg_set_backlog(leg, length_of(leg->choice) - MAX(cached_tokens, best.tokens));
    return (struct order){
        .kind = ORDER_RUN,
        .spec = &job->spec,
        .source = best.tokens > cached_tokens ? best : (struct order_source){0},
        .score_prompt = job_is_scoring(job),
    };
}

static void order_one(struct coordinator *core, const struct leg *leg, struct order order) {
    int32_t first_token = order.draws_nothing ? leg->choice->output_tokens : 0;
    struct order_sequence sequence = leg_describe(core, leg, first_token);
    order.sequences = actions_copy(core, &sequence, 1, sizeof sequence);
    order.sequence_count = 1;
    order.begun = job_has_begun(leg->choice->job);
    actions_order(core, leg->member, order);
}

// Gives `lead`, and as many other waiting choices as fit, to the member that its runner is on.
static void order_group(struct coordinator *core, struct choice *lead, struct order order) {
    struct job *job = lead->job;
    struct member *member = lead->runner->member;
    struct order_sequence *sequences = alloc_array(job->spec.choice_count, sizeof *sequences);
    actions_discard(core, sequences);
    sequences[order.sequence_count++] = leg_describe(core, lead->runner, 0);
    for (int32_t i = 0; i < job->spec.choice_count; i++) {
        struct choice *choice = &job->choices[i];
        if (choice->stage == STAGE_WAITING && fits(member, choice) &&
            order.sequence_count < member->view.hello.max_sequences) {
            choice->lead = lead;
            choice->stage = STAGE_STARTING;
            choice->runner = leg_create(core, member, choice);
            sequences[order.sequence_count++] = leg_describe(core, choice->runner, 0);
        }
    }
    lead->booked_output_tokens = lead->output_tokens;
    lead->source_draws = order.sequence_count == 1;
    order.sequences = sequences;
    order.begun = job_has_begun(job);
    actions_order(core, member, order);
    job_update_queue(core, job);
}

static bool wants_prefill_pool(const struct coordinator *core, const struct choice *choice,
                               int32_t cached_tokens) {
    int32_t threshold = core->options.disaggregate_above_tokens;
    return length_of(choice) - cached_tokens > threshold &&
           choice->failed_pulls < MOST_SHARED_PULLS &&
           survey(core, choice, true) != OUTLOOK_NO_WORKER;
}

static void place(struct coordinator *core, struct choice *lead, bool prefill_pool) {
    const struct job_spec *spec = &lead->job->spec;
    struct order_source best = match_cache(core, lead);
    struct member *member = choose(core, lead, best, prefill_pool, true);
    bool split =
        !prefill_pool && wants_prefill_pool(core, lead, MAX(member->cached_tokens, best.tokens));
    bool keeps = job_keeps(spec);
    if (split && spec->sampling.max_tokens == 0) {
        // With nothing to decode it stays where it is computed, but a pipeline could not save it.
        struct member *prefiller = choose(core, lead, best, true, false);
        split = keeps && prefiller->view.hello.in_pipeline;
        member = split ? member : prefiller;
    }
    lead->runner = leg_create(core, member, lead);
    lead->stage = split ? STAGE_BOOKING : STAGE_STARTING;
    struct order order = {.kind = ORDER_RUN, .spec = spec, .await_resume = true};
    if (!split) {
        order = compute_order(lead->runner, best);
    }
    order.hold = keeps;
    order.keeps = keeps;
    order_group(core, lead, order);
}

void placement_fill(struct coordinator *core, struct choice *lead) {
    struct order_source best = match_cache(core, lead);
    struct member *member = choose(core, lead, best, true, false);
    if (member == NULL && job_is_scoring(lead->job)) {
        choice_withdraw(core, lead); // The booked run was not asked for the scores.
    } else if (member == NULL) {
        sequence_resume(core, lead, (struct order_source){0});
    } else {
        lead->source = leg_create(core, member, lead);
        lead->stage = STAGE_FILLING;
        lead->prefetched_tokens = 0;
        struct order order = compute_order(lead->source, best);
        order.hold = true;
        order.draws_nothing = !lead->source_draws;
        order_one(core, lead->source, order);
    }
}

// NULL while an earlier part of the job still owes the prompt's scores, which have to come first.
static struct choice *next_lead(const struct job *job) {
    struct choice *lead = NULL;
    for (int32_t i = 0; i < job->spec.choice_count; i++) {
        struct choice *choice = &job->choices[i];
        if (choice->runner != NULL && job_is_scoring(job)) {
            return NULL;
        }
        if (lead == NULL && choice->stage == STAGE_WAITING) {
            lead = choice;
        }
    }
    return lead;
}

static void place_queue(struct coordinator *core) {
    struct job *next;
    for (struct job *job = TAILQ_FIRST(&core->queue); job != NULL; job = next) {
        next = TAILQ_NEXT(job, queue_link);
        struct choice *lead;
        bool prefill_pool;
        while ((lead = next_lead(job)) != NULL) {
            enum outlook outlook = survey_runners(core, lead, &prefill_pool);
            if (outlook == OUTLOOK_FULL) {
                return;
            }
            if (outlook == OUTLOOK_NO_WORKER) {
                break;
            }
            place(core, lead, prefill_pool);
        }
    }
}

static void begin_move(struct coordinator *core, struct choice *choice, bool prefill_pool) {
    match_cache(core, choice);
    struct member *member = choose(core, choice, (struct order_source){0}, prefill_pool, true);
    choice->source = choice->runner;
    choice->source_draws = true;
    choice->runner = leg_create(core, member, choice);
    choice->booked_output_tokens = choice->output_tokens;
    choice->stage = STAGE_MOVE_BOOKING;
    choice->moving = true;
    order_one(core, choice->runner,
              (struct order){.kind = ORDER_RUN, .spec = &choice->job->spec, .await_resume = true});
}

// Takes one sequence off a draining worker, if it can. Returns whether legs were dropped.
static bool evacuate(struct coordinator *core, struct leg *leg) {
    struct choice *choice = leg->choice;
    const struct job *job = choice->job;
    bool prefill_pool;
    enum outlook outlook = survey_runners(core, choice, &prefill_pool);
    if (outlook == OUTLOOK_NO_WORKER || choice->lead != choice) {
        return false;
    }
    bool runs = leg == choice->runner;
    bool filling = !runs && choice->stage == STAGE_FILLING;
    bool nothing_done = choice->stage == STAGE_BOOKING || (filling && !leg->started) ||
                        (choice->stage == STAGE_STARTING && choice->source == NULL);
    if (nothing_done) {
        choice_withdraw(core, choice);
        return true;
    }
    if (job_is_scoring(job) || job->spec.sampling.max_tokens == 0) {
        return false;
    }
    if (filling && !leg->suspended) {
        leg->suspended = true;
        leg_order(core, leg, ORDER_SUSPEND, choice->output_tokens, (struct order_source){0});
    } else if (choice->stage == STAGE_RUNNING && outlook == OUTLOOK_ROOM &&
               (job->spec.choice_count == 1 || choice->output_tokens > 0) &&
               choice->setbacks < MOST_MOVE_SETBACKS) {
        begin_move(core, choice, prefill_pool);
    }
    return false;
}

void placement_run(struct coordinator *core) {
    for (size_t i = 0; i < core->member_count; i++) {
        struct member *member = core->members[i];
        struct leg *leg = member->view.load.draining ? LIST_FIRST(&member->legs) : NULL;
        while (leg != NULL) {
            leg = evacuate(core, leg) ? LIST_FIRST(&member->legs) : LIST_NEXT(leg, link);
        }
    }
    place_queue(core);
}

void placement_tick(struct coordinator *core, int64_t elapsed_ns) {
    placement_run(core);
    struct job *next;
    for (struct job *job = TAILQ_FIRST(&core->queue); job != NULL; job = next) {
        next = TAILQ_NEXT(job, queue_link);
        const struct choice *lead = next_lead(job);
        bool prefill_pool;
        bool stranded = lead != NULL && !core->worker_expected &&
                        survey_runners(core, lead, &prefill_pool) == OUTLOOK_NO_WORKER;
        job->stranded_ns = stranded ? job->stranded_ns + elapsed_ns : 0;
        if (job->stranded_ns > core->options.recovery_ns) {
            struct error cause;
            error_set(&cause, STATUS_UNAVAILABLE,
                      "no worker that can run this request is left in service");
            job_fail(core, job, &cause);
        }
    }
}
