// Whole steps of a narrow model on each back end, in pools that start full of NaN.
#include "tests/ops/check.h"
#include "worker/exec/executor.h"

enum {
    VOCAB = 1024,
    SEQUENCES = 9, // The GPU pads these to 12.
    LANES = 16,
    SEQUENCE_PAGES = 2,
    CONTEXT = SEQUENCE_PAGES * PAGE_TOKENS,
    STEPS = 6,
    TOP = 4,
};

// Of log-probabilities near -5, between kernels that round in different places.
static const double BOUND = 2e-3;

static const struct model_config config = {
    .hidden = 256,
    .vocab = VOCAB,
    .context_tokens = CONTEXT,
    .kda_heads = 2,
    .mla_heads = 2,
    .dense_width = 256,
    .moe = {.experts = 5,
            .shared_experts = 1,
            .experts_per_token = 2,
            .width = 128,
            .renormalize = true,
            .routed_scale = 2.446F},
    .norm_epsilon = 1e-5F,
    .layer_count = 3,
    .layers = {{MIXER_KDA, FFN_DENSE}, {MIXER_MLA, FFN_MOE}, {MIXER_KDA, FFN_MOE}},
};

static const struct sampling greedy = {.top_p = 1, .repetition_penalty = 1};

// Sequence i has slot i, lane i, pages[i] and the tokens from tokens[i] on.
struct model {
    struct rig *rig;
    struct weights *weights;
    struct state_layout layout;
    struct state_pools pools;
    struct executor *executor;
    int32_t tokens[CONTEXT + LANES];
    int32_t lanes[LANES];
    int32_t pages[LANES][SEQUENCE_PAGES];
};

static const struct sample_result *finish(struct model *model) {
    struct step_output output;
    struct error error;
    assert_int_equal(executor_finish(model->executor, &output, &error), STATUS_OK);
    size_t bytes = output.result_count * sizeof *output.results;
    return memcpy(rig_host(model->rig, bytes), output.results, bytes);
}

static const struct sample_result *run(struct model *model, struct plan plan) {
    executor_launch(model->executor, &plan);
    return finish(model);
}

static const struct sample_result *run_row(struct model *model, struct plan_row row) {
    return run(model, (struct plan){.rows = &row, .row_count = 1});
}

static struct model *model_open(enum device_kind kind) {
    struct rig *rig = rig_open(kind, rig_full_limits(1));
    struct model *model = rig_host(rig, sizeof *model);
    model->rig = rig;
    struct error error;
    struct weights_options options = {.synthetic = true};
    assert_int_equal(weights_load(rig->device, &config, options, &model->weights, &error),
                     STATUS_OK);
    state_layout_init(&model->layout, &config, model->weights->fingerprint);
    struct executor_limits limits = {4 * CONTEXT, LANES, CONTEXT};
    assert_int_equal(executor_open(rig->device, &config, &model->layout, model->weights, limits,
                                   &model->executor, &error),
                     STATUS_OK);
    int32_t page_count = LANES * SEQUENCE_PAGES;
    model->pools =
        (struct state_pools){rig_poisoned(rig, LANES * model->layout.slot_bytes), LANES,
                             rig_poisoned(rig, page_count * model->layout.page_bytes), page_count};
    rig_wait(rig);
    assert_int_equal(executor_start(model->executor, model->pools, &error), STATUS_OK);

    struct plan_lane lanes[LANES];
    for (int32_t i = 0; i < LANES; i++) {
        lanes[i] = (struct plan_lane){.lane = i, .sampling = greedy};
        model->lanes[i] = i;
        model->pages[i][0] = page_count - 1 - i;
        model->pages[i][1] = i;
    }
    for (size_t i = 0; i < COUNT_OF(model->tokens); i++) {
        model->tokens[i] = (i * i * 31 + i) % VOCAB;
    }
    run(model, (struct plan){.lanes = lanes, .lane_count = LANES});
    return model;
}

static void model_close(struct model *model) {
    executor_close(model->executor);
    weights_free(model->rig->device, model->weights);
    rig_close(model->rig);
}

static struct plan_row row_of(const struct model *model, int32_t sequence, int32_t position,
                              int32_t count) {
    return (struct plan_row){.count = count,
                             .position = position,
                             .slot_in = position == 0 ? NO_SLOT : sequence,
                             .slot_out = sequence,
                             .pages = model->pages[sequence],
                             .tokens = model->tokens + sequence + position,
                             .lanes = &model->lanes[sequence],
                             .lane_count = 1,
                             .top_count = TOP};
}

static void check_alike(const struct sample_result *got, const struct sample_result *want) {
    assert_true(got->finite);
    assert_true(relative_error(got->top_logprobs, want->top_logprobs, TOP) <= BOUND);
}

static int32_t prompt_length(int32_t sequence) {
    static const int32_t lengths[SEQUENCES] = {70, 1, 254, 2, 17, 1, 300, 129, 5};
    return lengths[sequence];
}

// The prompt at step 0, and then one token a step.
static struct plan_row step_row(const struct model *model, int32_t sequence, int32_t step) {
    int32_t length = prompt_length(sequence);
    return step == 0 ? row_of(model, sequence, 0, length)
                     : row_of(model, sequence, length + step - 1, 1);
}

static const struct sample_result *run_together(struct model *model, int32_t step) {
    struct plan_row rows[SEQUENCES];
    for (int32_t i = 0; i < SEQUENCES; i++) {
        rows[i] = step_row(model, i, step);
    }
    return run(model, (struct plan){.rows = rows, .row_count = SEQUENCES});
}

static void a_batch_gives_what_each_sequence_gives_alone_on_the_cpu(void **state) {
    struct model *together = model_open(check_kind(state));
    struct model *alone = model_open(DEVICE_CPU);
    for (int32_t step = 0; step < STEPS; step++) {
        const struct sample_result *results = run_together(together, step);
        for (int32_t i = 0; i < SEQUENCES; i++) {
            check_alike(&results[i], run_row(alone, step_row(alone, i, step)));
        }
    }
    size_t used = SEQUENCES * together->layout.slot_bytes;
    size_t unused = LANES * together->layout.slot_bytes - used;
    assert_memory_equal(rig_read(together->rig, together->pools.slots + used, unused),
                        alone->pools.slots + used, unused);
    model_close(alone);
    model_close(together);
}

static void nan_in_one_sequence_reaches_no_other(void **state) {
    enum {
        DAMAGED = 3
    };
    struct model *model = model_open(check_kind(state));
    run_together(model, 0);
    const struct sample_result *clean = run_together(model, 1);
    run_together(model, 0);
    model->rig->device->fill(model->rig->queue,
                             model->pools.slots + DAMAGED * model->layout.slot_bytes, 0xff, 4);
    rig_wait(model->rig);
    const struct sample_result *results = run_together(model, 1);
    for (int32_t i = 0; i < SEQUENCES; i++) {
        assert_int_equal(results[i].finite, i != DAMAGED);
        if (i != DAMAGED) {
            assert_memory_equal(results[i].top_logprobs, clean[i].top_logprobs,
                                TOP * sizeof(float));
        }
    }
    model_close(model);
}

static void a_fork_goes_on_as_its_source_does(void **state) {
    enum {
        SHARED = PAGE_TOKENS + 40
    };
    struct model *model = model_open(check_kind(state));
    run_row(model, row_of(model, 0, 0, SHARED));
    const int32_t pages[] = {model->pages[0][0], model->pages[1][1]};
    struct plan_page_copy copy = {model->pages[0][1], pages[1], SHARED - PAGE_TOKENS};
    struct plan_row fork = row_of(model, 0, SHARED, 3);
    fork.slot_out = 1;
    fork.pages = pages;
    const struct sample_result *forked = run(
        model,
        (struct plan){.page_copies = &copy, .page_copy_count = 1, .rows = &fork, .row_count = 1});
    const struct sample_result *source = run_row(model, row_of(model, 0, SHARED, 3));
    assert_true(forked->finite);
    assert_memory_equal(forked->top_logprobs, source->top_logprobs, TOP * sizeof(float));
    model_close(model);
}

static void a_scored_prompt_matches_token_by_token(void **state) {
    enum {
        LENGTH = 150
    }; // More than two blocks of logits.
    struct model *model = model_open(check_kind(state));
    struct plan_row row = row_of(model, 0, 0, LENGTH);
    row.scored_count = LENGTH - 1;
    const struct sample_result *scores = run_row(model, row);
    for (int32_t i = 0; i < LENGTH; i++) {
        check_alike(&scores[i], run_row(model, row_of(model, 0, i, 1)));
        assert_true(i == LENGTH - 1 || scores[i].token == model->tokens[i + 1]);
    }
    model_close(model);
}

// One run keeps two steps in flight and never sees its tokens; the other is set up anew each step.
static void a_lane_rebuilt_from_tokens_draws_the_same(void **state) {
    enum {
        PROMPT = 4,
        DRAWS = 24
    };
    struct model *model = model_open(check_kind(state));
    const struct token_bias biases[] = {{7, 20}, {8, 20}, {9, 20}, {10, 30}};
    struct plan_lane lane = {
        .sampling = {.seed = 5,
                     .temperature = 1,
                     .top_p = 1,
                     .repetition_penalty = 1.1F,
                     .frequency_penalty = 2,
                     .min_position = PROMPT + DRAWS - 1},
        .tokens = model->tokens,
        .token_count = PROMPT,
        .prompt_tokens = PROMPT,
        .biases = biases,
        .bias_count = COUNT_OF(biases),
        .stop_tokens = &biases[3].token,
        .stop_count = 1,
    };
    struct plan_row row = row_of(model, 0, 0, PROMPT);
    struct plan plan = {.lanes = &lane, .lane_count = 1, .rows = &row, .row_count = 1};
    executor_launch(model->executor, &plan);
    for (int32_t i = PROMPT; i < PROMPT + DRAWS; i++) {
        row = row_of(model, 0, i, 1);
        row.tokens = NULL;
        executor_launch(model->executor, &(struct plan){.rows = &row, .row_count = 1});
        model->tokens[i] = finish(model)->token;
        assert_int_equal(model->tokens[i] == 10, i == lane.sampling.min_position);
    }
    finish(model);

    row = row_of(model, 0, 0, PROMPT);
    for (; lane.token_count < PROMPT + DRAWS; lane.token_count++) {
        assert_int_equal(run(model, plan)->token, model->tokens[lane.token_count]);
        row = row_of(model, 0, lane.token_count, 1);
    }
    model_close(model);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        ON_BOTH(a_batch_gives_what_each_sequence_gives_alone_on_the_cpu),
        ON_BOTH(nan_in_one_sequence_reaches_no_other),
        ON_BOTH(a_fork_goes_on_as_its_source_does),
        ON_BOTH(a_scored_prompt_matches_token_by_token),
        ON_BOTH(a_lane_rebuilt_from_tokens_draws_the_same),
    };
    return CHECK_RUN(tests, argc, argv);
}
