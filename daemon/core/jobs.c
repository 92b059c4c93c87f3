// A job's life, from its submission to its release.
#include <stdlib.h>

#include "common/alloc.h"
#include "daemon/core/state.h"

static struct job_spec copy_spec(const struct job_spec *spec) {
    struct job_spec copy = *spec;
    const struct job_sampling *sampling = &spec->sampling;
    copy.prompt = alloc_copy(spec->prompt, spec->prompt_tokens, sizeof *spec->prompt);
    copy.chain = spec->chain != NULL
                     ? alloc_copy(spec->chain, spec->prompt_tokens / PREFIX_PAGE_TOKENS + 1,
                                  sizeof *spec->chain)
                     : prefix_chain(&spec->salt, spec->prompt, spec->prompt_tokens);
    copy.sampling.bias_ids = alloc_copy(sampling->bias_ids, sampling->bias_count, sizeof(int32_t));
    copy.sampling.bias_values =
        alloc_copy(sampling->bias_values, sampling->bias_count, sizeof(float));
    copy.sampling.stop_ids = alloc_copy(sampling->stop_ids, sampling->stop_count, sizeof(int32_t));
    return copy;
}

struct job *job_create(struct coordinator *core, uint64_t id, const struct job_spec *spec) {
    struct job *job = alloc_array(1, sizeof *job);
    *job = (struct job){
        .id = id,
        .spec = copy_spec(spec),
        .choices = alloc_array(spec->choice_count, sizeof *job->choices),
        .unfinished = spec->choice_count,
        .scored_tokens = 1,
        .queued = true,
        .arrival_ns = core->now_ns,
        .started_ns = -1,
        .first_token_ns = -1,
    };
    for (int32_t i = 0; i < spec->choice_count; i++) {
        job->choices[i] = (struct choice){.job = job, .lead = &job->choices[i]};
    }
    LIST_INSERT_HEAD(&core->jobs, job, link);
    TAILQ_INSERT_TAIL(&core->queue, job, queue_link);
    core->prompt_tokens += spec->prompt_tokens;
    return job;
}

static void end_choices(struct coordinator *core, struct job *job) {
    for (int32_t i = 0; i < job->spec.choice_count; i++) {
        choice_end(core, &job->choices[i]);
    }
}

void job_destroy(struct coordinator *core, struct job *job) {
    job->failed = job->failed || job->unfinished > 0;
    end_choices(core, job);
    if (job_keeps(&job->spec)) {
        contexts_end_keeper(core, job);
    }
    for (int32_t i = 0; i < job->spec.choice_count; i++) {
        free(job->choices[i].output);
    }
    free(job->choices);
    core->prompt_tokens -= job->spec.prompt_tokens;
    LIST_REMOVE(job, link);
    const struct job_spec *spec = &job->spec;
    actions_discard(core, spec->prompt);
    actions_discard(core, spec->chain);
    actions_discard(core, spec->sampling.bias_ids);
    actions_discard(core, spec->sampling.bias_values);
    actions_discard(core, spec->sampling.stop_ids);
    actions_discard(core, job);
}

void job_fail(struct coordinator *core, struct job *job, const struct error *cause) {
    job->failed = true;
    end_choices(core, job);
    actions_push(core, (struct action){.kind = ACTION_FAILED,
                                       .job = job->id,
                                       .cause = actions_copy(core, cause, 1, sizeof *cause)});
}

bool job_is_scoring(const struct job *job) {
    return job->spec.score_prompt && job->scored_tokens < job->spec.prompt_tokens;
}

bool job_keeps(const struct job_spec *spec) {
    return spec->keep.text[0] != '\0';
}

bool job_has_begun(const struct job *job) {
    return job->first_token_ns >= 0 || job->scored_tokens > 1;
}

// A job that comes back has waited its turn already, so it goes to the front.
void job_update_queue(struct coordinator *core, struct job *job) {
    bool waiting = false;
    for (int32_t i = 0; i < job->spec.choice_count && !waiting; i++) {
        waiting = job->choices[i].stage == STAGE_WAITING;
    }
    if (waiting && !job->queued) {
        job->stranded_ns = 0;
        TAILQ_INSERT_HEAD(&core->queue, job, queue_link);
    } else if (!waiting && job->queued) {
        TAILQ_REMOVE(&core->queue, job, queue_link);
    }
    job->queued = waiting;
}

static void clear(struct coordinator *core, struct choice *choice, enum stage stage) {
    leg_drop(core, &choice->runner);
    leg_drop(core, &choice->source);
    choice->lead = choice;
    choice->stage = stage;
    choice->moving = false;
}

// Choices that wait for their lead's prefill cannot go on without it.
static void withdraw_followers(struct coordinator *core, const struct choice *lead) {
    struct job *job = lead->job;
    for (int32_t i = 0; i < job->spec.choice_count; i++) {
        struct choice *choice = &job->choices[i];
        if (choice != lead && choice->lead == lead) {
            choice->setbacks = lead->setbacks;
            choice->failed_pulls = lead->failed_pulls;
            choice->lost_workers = lead->lost_workers;
            memcpy(choice->lost_groups, lead->lost_groups, sizeof lead->lost_groups);
            clear(core, choice, STAGE_WAITING);
        }
    }
}

void choice_end(struct coordinator *core, struct choice *choice) {
    if (choice->stage == STAGE_DONE) {
        return;
    }
    withdraw_followers(core, choice);
    clear(core, choice, STAGE_DONE);
    choice->job->unfinished--;
    job_update_queue(core, choice->job);
}

void choice_withdraw(struct coordinator *core, struct choice *choice) {
    struct choice *lead = choice->lead;
    withdraw_followers(core, lead);
    clear(core, lead, STAGE_WAITING);
    job_update_queue(core, lead->job);
}

static enum status check_room(const struct coordinator *core, const struct job_spec *spec,
                              struct error *error) {
    const struct coordinator_options *options = &core->options;
    if (!fleet_in_service(core) && !core->worker_expected) {
        return error_set(error, STATUS_UNAVAILABLE, "no worker is in service");
    }
    if (core->jobs_by_id.count >= (size_t)options->max_jobs) {
        return error_set(error, STATUS_RESOURCE_EXHAUSTED,
                         "the queue is full at %d requests; retry later, or raise --max-requests",
                         options->max_jobs);
    }
    if (core->prompt_tokens + spec->prompt_tokens > options->max_prompt_tokens) {
        return error_set(error, STATUS_RESOURCE_EXHAUSTED,
                         "the queue is full at %lld prompt tokens; retry later",
                         (long long)options->max_prompt_tokens);
    }
    int64_t room_tokens = spec->prompt_tokens;
    if (job_keeps(spec) &&
        coordinator_check_context(core, &spec->keep, &room_tokens, error) != STATUS_OK) {
        return error->status;
    }
    if (room_tokens < spec->prompt_tokens) {
        return error_set(error, STATUS_RESOURCE_EXHAUSTED,
                         "the context has %d tokens and the quota has room for %lld; delete a "
                         "context, or raise --context-quota",
                         spec->prompt_tokens, (long long)room_tokens);
    }
    return STATUS_OK;
}

enum status coordinator_submit(struct coordinator *core, int64_t now_ns, uint64_t id,
                               const struct job_spec *spec, struct error *error) {
    core->now_ns = now_ns;
    if (check_room(core, spec, error) != STATUS_OK) {
        return error->status;
    }
    struct job *job = job_create(core, id, spec);
    id_map_put(&core->jobs_by_id, id, job);
    if (job_keeps(spec)) {
        contexts_begin(core, job);
    }
    placement_run(core);
    return STATUS_OK;
}

void coordinator_stop_choice(struct coordinator *core, int64_t now_ns, uint64_t id,
                             int32_t choice) {
    core->now_ns = now_ns;
    struct job *job = id_map_get(&core->jobs_by_id, id);
    choice_end(core, &job->choices[choice]);
}

struct job_report coordinator_report(const struct coordinator *core, int64_t now_ns, uint64_t id) {
    const struct job *job = id_map_get(&core->jobs_by_id, id);
    struct job_report report = job->report;
    report.timings.total_ns = now_ns - job->arrival_ns;
    if (job->first_token_ns >= 0) {
        report.timings.first_token_ns = job->first_token_ns - job->arrival_ns;
        report.timings.decode_ns = now_ns - job->first_token_ns;
    } else if (job->started_ns >= 0) {
        report.timings.prefill_ns = now_ns - job->started_ns;
    }
    return report;
}

void coordinator_release(struct coordinator *core, int64_t now_ns, uint64_t id) {
    core->now_ns = now_ns;
    job_destroy(core, id_map_get(&core->jobs_by_id, id));
    id_map_remove(&core->jobs_by_id, id);
}
