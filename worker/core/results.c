// Reads a finished step: reports scores and tokens, and ends the sequences that are done.
#include <assert.h>

#include "worker/core/state.h"

static bool is_stop(const struct seq *seq, int32_t token) {
    const struct run_request *request = &seq->run->request;
    if (seq->token_count - request->prompt_tokens <= request->min_tokens) {
        return false;
    }
    for (int32_t i = 0; i < request->stop_count; i++) {
        if (request->stop_tokens[i] == token) {
            return true;
        }
    }
    return false;
}

// A sequence that was paused may score some positions again.
static void take_scores(const struct scheduler *scheduler, struct seq *seq,
                        const struct sample_result *results, int32_t count) {
    int32_t known = seq->scored - seq->consumed;
    if (count == 0 || count <= known) {
        return;
    }
    seq_report(scheduler, seq,
               (struct report){
                   .kind = REPORT_SCORES,
                   .tokens = seq->scored + 1,
                   .results = results + known,
                   .result_count = count - known,
                   .top_count = seq->run->request.prompt_top_count,
               });
    seq->scored = seq->consumed + count;
}

// Tokens drawn after the end are kept too, because a step in flight may have consumed them.
static void take_draw(struct scheduler *scheduler, struct seq *seq,
                      const struct sample_result *result) {
    seq_append(seq, result->token);
    seq_report(scheduler, seq,
               (struct report){
                   .kind = REPORT_TOKEN,
                   .results = result,
                   .result_count = 1,
                   .top_count = seq->run->request.top_count,
                   .prefill_ns = seq->emitted ? 0 : scheduler->now_ns - seq->started_ns,
               });
    seq->emitted = true;
    seq->run->request.begun = true;
    if (is_stop(seq, result->token)) {
        seq_finish(scheduler, seq, SEQ_STOPPED);
    } else if (seq->token_count == seq_limit(scheduler, seq)) {
        seq_finish(scheduler, seq, SEQ_LENGTH);
    } else if (seq->run->request.hold) {
        seq_complete(scheduler, seq);
    }
}

static void take_row(struct scheduler *scheduler, const struct step_row *row,
                     const struct sample_result *results) {
    struct seq *seq = row->seq;
    for (int32_t i = 0; i <= row->scored_count; i++) {
        seq->spoilt |= !results[i].finite;
    }
    if (seq->spoilt) {
        struct error error;
        error_set(&error, STATUS_INTERNAL,
                  "the model's logits were not finite within the first %d tokens",
                  seq->consumed + row->count);
        seq_fail(scheduler, seq, &error);
        return;
    }
    if (row->makes != NULL) {
        replica_set_ready(scheduler, row->makes, true);
    }
    take_scores(scheduler, seq, results, row->scored_count);
    seq->consumed += row->count;
    if (row->draws) {
        take_draw(scheduler, seq, &results[row->scored_count]);
    } else if (seq->consumed == seq_last_position(scheduler, seq)) {
        seq_complete(scheduler, seq);
    } else if (seq->token_count - seq->consumed > SHORT_TAIL_TOKENS) {
        seq_report(scheduler, seq,
                   (struct report){.kind = REPORT_PROGRESS, .tokens = seq->consumed});
    }
}

void scheduler_step_done(struct scheduler *scheduler, const struct sample_result *results,
                         int64_t duration_ns, int64_t now_ns) {
    assert(scheduler->steps_finished < scheduler->steps_launched);
    const struct step *step = &scheduler->steps[scheduler->steps_finished++ % SCHEDULER_MAX_DEPTH];
    scheduler->now_ns = now_ns;
    scheduler->step_finished_ns = now_ns;
    // The pace is that of all stages together. A full pipeline ends a step in one stage's time.
    if (scheduler->config.stages > 1) {
        duration_ns = MIN(duration_ns * scheduler->config.stages, now_ns - step->launched_ns);
    }
    if (step->work > 0) {
        pace_learn(&scheduler->pace, step->work, duration_ns, scheduler->config.step_ns);
    }
    for (int32_t i = 0; i < step->row_count; i++) {
        const struct step_row *row = &step->rows[i];
        row->seq->rows--;
        row->seq->draws -= row->draws;
        take_row(scheduler, row, results);
        replica_leave(scheduler, row->reads);
        replica_leave(scheduler, row->makes);
        results += row->scored_count + 1;
    }
}
