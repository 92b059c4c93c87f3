// Builds steps: a token for every decoding sequence, then prefill chunks up to a predicted time.
// Every row draws. Where no token is due the draw is thrown away, and only shows that the state is
// finite, so that no snapshot ever holds a NaN.
#include <math.h>
#include <stdlib.h>

#include "common/alloc.h"
#include "common/clock.h"
#include "worker/core/state.h"

enum {
    COARSE_GRAIN_TOKENS = 512, // Chunks are cut to whole waves of the kernels' tiles,
    FINE_GRAIN_TOKENS = 64,    // or to whole tiles where there is no time for a wave.
};

// A long prompt yields to shorter ones, but gets a step at least this often.
static const double LONGEST_YIELD_NS = 2 * NS_PER_S;
// With no stream to keep moving, a step may take this many budgets. Every chunk reads the weights
// and expands the whole context again, so small deep ones are wasteful.
static const double LONE_STEP_FACTOR = 3.5;
// Overrunning the budget a little beats a further step for the last few tokens.
static const double BUDGET_SLACK = 1.25;

struct builder {
    struct scheduler *scheduler;
    struct step *step;
    struct plan *plan;
    struct plan_row *rows;
    struct plan_lane *lanes;
    struct plan_page_copy *page_copies;
};

struct candidate {
    struct seq *seq;
    double work; // All that it has left.
    double due_ns;
};

void plan_free(struct plan *plan) {
    for (int32_t i = 0; i < plan->row_count; i++) {
        free((void *)plan->rows[i].lanes); // The start of the row's one block.
    }
    for (int32_t i = 0; i < plan->lane_count; i++) {
        free((void *)plan->lanes[i].tokens);
        free((void *)plan->lanes[i].biases);
        free((void *)plan->lanes[i].stop_tokens);
    }
    free((void *)plan->rows);
    free((void *)plan->lanes);
    free((void *)plan->page_copies);
    free(plan);
}

// The tokens that it could consume now, one that is still being drawn included.
static int32_t tokens_due(const struct scheduler *scheduler, const struct seq *seq) {
    if (seq->stage != STAGE_RUNNING || seq->goal != GOAL_RUN) {
        return 0;
    }
    int32_t unread = scheduler->config.stages == 1 ? seq->draws : 0;
    int32_t end = MIN(seq->token_count + unread, seq_last_position(scheduler, seq));
    return MIN(end, seq->page_count * PAGE_TOKENS) - seq->position;
}

// Where it should next leave a snapshot, or 0.
static int32_t next_checkpoint(const struct scheduler *scheduler, const struct seq *seq) {
    const struct scheduler_config *config = &scheduler->config;
    int32_t prompt_tokens = seq->run->request.prompt_tokens;
    bool cached = config->prefix_caching && prompt_tokens > CACHE_LEAST_TOKENS;
    int32_t interval = ROUND_UP(seq->position + 1, config->checkpoint_tokens);
    // One short of the prompt's end serves the same prompt again, as well as any that extends it.
    const int32_t places[] = {
        cached || seq->run->users > 1 ? prompt_tokens - 1 : 0,
        cached && interval + PAGE_TOKENS < seq->token_count ? interval : 0,
        seq->diverges,
        seq->wanted_at,
    };
    int32_t next = 0;
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        if (places[i] > seq->position && (next == 0 || places[i] < next)) {
            next = places[i];
        }
    }
    bool has_slot = pool_available(&scheduler->tiers[TIER_DEVICE].slots) > 0;
    return has_slot && next < seq_last_position(scheduler, seq) ? next : 0;
}

static void set_up_lane(struct builder *builder, struct seq *seq, bool draws) {
    if (seq->lane_state == (draws ? LANE_READY : LANE_PROBING)) {
        return;
    }
    seq->lane_state = draws ? LANE_READY : LANE_PROBING;
    struct plan_lane *lane = &builder->lanes[builder->plan->lane_count++];
    *lane = (struct plan_lane){
        .lane = seq->lane,
        .sampling = {.top_p = 1, .repetition_penalty = 1},
    };
    if (!draws) {
        return;
    }
    const struct run_request *request = &seq->run->request;
    lane->sampling = request->sampling;
    lane->sampling.seed = seq->seed;
    int32_t min_position = request->prompt_tokens + request->min_tokens;
    lane->sampling.min_position = min_position > seq->token_count ? min_position : 0;
    lane->biases = alloc_copy(request->biases, request->bias_count, sizeof *lane->biases);
    lane->bias_count = request->bias_count;
    lane->stop_tokens =
        alloc_copy(request->stop_tokens, request->stop_count, sizeof *lane->stop_tokens);
    lane->stop_count = request->stop_count;
    if (lane->sampling.repetition_penalty != 1 || lane->sampling.presence_penalty != 0 ||
        lane->sampling.frequency_penalty != 0) {
        int32_t *tokens = alloc_resize(NULL, seq->token_count, sizeof *tokens);
        seq_read(seq, 0, seq->token_count, tokens);
        lane->tokens = tokens;
        lane->token_count = seq->token_count;
        lane->prompt_tokens = request->prompt_tokens;
    }
}

static struct plan_row describe_row(const struct step_row *row) {
    const struct seq *seq = row->seq;
    const struct run_request *request = &seq->run->request;
    int32_t page_count = pages_for(seq->position + row->count);
    int32_t token_count = MIN(row->count + 1, seq->token_count - seq->position);
    int32_t *block = alloc_resize(NULL, 1 + page_count + token_count, sizeof *block);
    int32_t *pages = block + 1;
    int32_t *tokens = pages + page_count;
    block[0] = seq->lane;
    memcpy(pages, seq->pages, page_count * sizeof *pages);
    seq_read(seq, seq->position, token_count, tokens);
    int32_t slot_in = seq->position == 0 ? NO_SLOT : seq->slot;
    return (struct plan_row){
        .count = row->count,
        .position = seq->position,
        .slot_in = row->reads != NULL ? row->reads->slot : slot_in,
        .slot_out = seq->slot,
        .pages = pages,
        .tokens = token_count > 0 ? tokens : NULL,
        .lanes = block,
        .lane_count = 1,
        .scored_count = row->scored_count,
        .top_count = MAX(row->draws ? request->top_count : 0,
                         row->scored_count > 0 ? request->prompt_top_count : 0),
    };
}

static void add_row(struct builder *builder, struct seq *seq, int32_t count) {
    struct scheduler *scheduler = builder->scheduler;
    int32_t end = seq->position + count;
    int32_t scored_end = MIN(end, seq->run->request.prompt_tokens - 1);
    bool checkpoint = end == next_checkpoint(scheduler, seq);
    struct step_row *row = &builder->step->rows[builder->step->row_count++];
    *row = (struct step_row){
        .seq = seq,
        .count = count,
        .scored_count =
            scored_end > MAX(seq->scored, seq->position) ? scored_end - seq->position : 0,
        .draws = end >= seq->token_count && end < seq_limit(scheduler, seq),
        .reads = seq->base,
    };
    set_up_lane(builder, seq, row->draws);
    if (seq->forking) {
        int32_t page = seq->position / PAGE_TOKENS;
        builder->page_copies[builder->plan->page_copy_count++] = (struct plan_page_copy){
            .from = seq->base->pages[page],
            .to = seq->pages[page],
            .tokens = seq->position % PAGE_TOKENS,
        };
        seq->forking = false;
    }
    builder->rows[builder->plan->row_count++] = describe_row(row);
    seq->base = NULL;
    seq->position = end;
    seq->rows++;
    seq->draws += row->draws;
    seq->after_chunk = count > 1;
    seq->served_ns = scheduler->now_ns;
    if (checkpoint && seq_checkpoint(scheduler, seq) != NULL) {
        row->makes = replica_use(scheduler, seq->base);
    }
}

static int by_due_time(const void *left, const void *right) {
    const struct candidate *a = left;
    const struct candidate *b = right;
    if (a->due_ns != b->due_ns) {
        return a->due_ns < b->due_ns ? -1 : 1;
    }
    return a->seq->lane - b->seq->lane;
}

// The step being built included.
static double work_in_flight(const struct scheduler *scheduler) {
    double work = 0;
    for (uint64_t i = scheduler->steps_finished; i < scheduler->steps_launched; i++) {
        work += scheduler->steps[i % SCHEDULER_MAX_DEPTH].work;
    }
    return work;
}

static int32_t tokens_to_cut(const struct scheduler *scheduler, const struct seq *seq) {
    int32_t checkpoint = next_checkpoint(scheduler, seq);
    return checkpoint > 0 ? checkpoint - seq->position : tokens_due(scheduler, seq);
}

static int32_t affordable_tokens(const struct pace *pace, int32_t position, double work) {
    int32_t tokens = (int32_t)fmin(pace_tokens(pace, position, work), INT32_MAX);
    int32_t grain = tokens >= COARSE_GRAIN_TOKENS ? COARSE_GRAIN_TOKENS : FINE_GRAIN_TOKENS;
    return MAX(tokens / grain, 1) * grain;
}

// Only a step's first chunk is cut by time. Others join it if they are cheap, so that a short
// prompt never waits for a slice of a deep one.
static void add_chunks(struct builder *builder, struct candidate *candidates, int32_t count) {
    struct scheduler *scheduler = builder->scheduler;
    const struct pace *pace = &scheduler->pace;
    struct step *step = builder->step;
    double budget = (double)scheduler->config.step_ns / pace->token_ns;
    double longest = budget * LONE_STEP_FACTOR;
    qsort(candidates, count, sizeof *candidates, by_due_time);
    bool lone = step->row_count == 0;
    for (int32_t i = 1; i < count; i++) {
        lone &= candidates[i].work > longest;
    }
    int32_t room = scheduler->config.chunk_tokens;
    for (int32_t i = 0; i < count && room > 0; i++) {
        struct seq *seq = candidates[i].seq;
        int32_t tokens = MIN(tokens_to_cut(scheduler, seq), room);
        double most = lone && i == 0 ? longest : budget * BUDGET_SLACK;
        if (step->work + pace_work(pace, seq->position, tokens) > most) {
            if (i > 0) {
                return;
            }
            int32_t affordable = affordable_tokens(pace, seq->position, lone ? longest : budget);
            tokens = MIN(tokens, affordable);
        }
        // A newcomer waits for all that has been launched.
        double work = pace_work(pace, seq->position, tokens);
        double ahead = work_in_flight(scheduler);
        if (ahead > 0 && ahead + work > longest * scheduler->config.stages) {
            return;
        }
        room -= tokens;
        step->work += work;
        add_row(builder, seq, tokens);
    }
}

static void add_rows(struct builder *builder, int32_t most_rows) {
    struct scheduler *scheduler = builder->scheduler;
    struct candidate *candidates = alloc_resize(NULL, most_rows, sizeof *candidates);
    int32_t count = 0;
    bool first_token_due = false;
    struct seq *seq = NULL;
    TAILQ_FOREACH (seq, &scheduler->seqs, link) {
        int32_t due = tokens_due(scheduler, seq);
        if (due > SHORT_TAIL_TOKENS) {
            double work = pace_work(&scheduler->pace, seq->position, due);
            double left_ns = work * scheduler->pace.token_ns;
            candidates[count++] = (struct candidate){
                .seq = seq,
                .work = work,
                .due_ns = (double)seq->served_ns + fmin(left_ns, LONGEST_YIELD_NS),
            };
        } else if (due > 0) {
            first_token_due |= seq->after_chunk && seq->draws == 0 && !seq->emitted;
            add_row(builder, seq, 1);
        }
    }
    // A prompt's last token would otherwise wait for the whole of another's chunk.
    if (!first_token_due) {
        add_chunks(builder, candidates, count);
    }
    free(candidates);
}

static bool launch(struct scheduler *scheduler) {
    int32_t most_rows = 0;
    const struct seq *seq = NULL;
    TAILQ_FOREACH (seq, &scheduler->seqs, link) {
        most_rows += tokens_due(scheduler, seq) > 0;
    }
    if (most_rows == 0) {
        return false;
    }
    struct builder builder = {
        .scheduler = scheduler,
        .step = &scheduler->steps[scheduler->steps_launched++ % SCHEDULER_MAX_DEPTH],
        .plan = alloc_array(1, sizeof *builder.plan),
        .rows = alloc_resize(NULL, most_rows, sizeof *builder.rows),
        .lanes = alloc_resize(NULL, most_rows, sizeof *builder.lanes),
        .page_copies = alloc_resize(NULL, most_rows, sizeof *builder.page_copies),
    };
    *builder.step = (struct step){.rows = builder.step->rows, .launched_ns = scheduler->now_ns};
    builder.plan->rows = builder.rows;
    builder.plan->lanes = builder.lanes;
    builder.plan->page_copies = builder.page_copies;
    add_rows(&builder, most_rows);
    if (builder.plan->row_count == 0) {
        scheduler->steps_launched--;
        plan_free(builder.plan);
        return false;
    }
    scheduler_act(scheduler, (struct action){.kind = ACTION_LAUNCH, .plan = builder.plan});
    return true;
}

void steps_launch(struct scheduler *scheduler) {
    bool launched = true;
    while (launched && scheduler->steps_launched - scheduler->steps_finished <
                           (uint64_t)scheduler->config.depth) {
        launched = launch(scheduler);
    }
}
