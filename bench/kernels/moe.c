// The whole mixture-of-experts block at the published sizes, in bf16 and FP8.
// Arguments are token counts, in place of the usual ones.
#include <stdio.h>
#include <stdlib.h>

#include "tests/rig/moe_case.h"

enum {
    LAYERS = 4, // So that no weight is still in the L2 cache when it is next used.
    MOST_TOKENS = 8192,
    TIMED_TOKENS = 4 * MOST_TOKENS, // Each call has its own, and so its own experts.
    MOST_CALLS = 200,
    SMALL_BATCH = 64,
};

// So large that calls, which add to it, leave the routing as it was.
static const float RESIDUAL_SPREAD = 256;
// Makes the busiest expert several times as busy as the mean.
static const float SKEWED_BIAS = 0.1F;

struct model {
    struct moe_args layers[LAYERS];
    struct batch batch;
    float *residual;
    int32_t *expert_tokens;
};

static void run(struct rig *rig, void *context, int32_t index) {
    const struct model *model = context;
    struct moe_args args = model->layers[index % LAYERS];
    int32_t tokens = model->batch.token_count;
    args.batch = model->batch;
    args.residual =
        model->residual + (size_t)(index % (TIMED_TOKENS / tokens)) * tokens * args.hidden;
    args.expert_tokens = model->expert_tokens;
    rig->ops->moe(rig->queue, &args);
}

// Of the last token, against float64.
static double checked_error(struct rig *rig, struct model *model) {
    size_t hidden = model->layers[0].hidden;
    const float *last = model->residual + (model->batch.token_count - 1) * hidden;
    const float *before = rig_read(rig, last, hidden * sizeof *last);
    run(rig, model, 0);
    const float *after = rig_read(rig, last, hidden * sizeof *last);
    return moe_judge_error(moe_judge_open(rig, &model->layers[0]), before, after);
}

static void measure(struct rig *rig, struct model *model, const char *what, int32_t tokens) {
    size_t experts = model->layers[0].shape.experts;
    struct row row = {.count = tokens};
    int32_t no_page = 0;
    model->batch = rig_batch(rig, &row, 1, 0, &no_page, 1);
    model->expert_tokens = rig_zeroed(rig, experts * sizeof(int32_t));
    double error = checked_error(rig, model);

    // Small batches need many calls for a fair mean of the experts hit.
    int32_t least_calls = tokens <= SMALL_BATCH ? 4 * LAYERS : LAYERS;
    int32_t calls = MAX(least_calls, MOST_CALLS / tokens / LAYERS * LAYERS);
    double hit = 0;
    int32_t busiest = 0;
    for (int32_t i = 0; i < calls; i++) {
        rig->device->fill(rig->queue, model->expert_tokens, 0, experts * sizeof(int32_t));
        run(rig, model, i);
        const int32_t *counts = rig_read(rig, model->expert_tokens, experts * sizeof *counts);
        for (size_t expert = 0; expert < experts; expert++) {
            hit += counts[expert] > 0;
            busiest = MAX(busiest, counts[expert]);
        }
    }
    fprintf(stderr, "%s_%d: %.1f experts hit, the busiest by %d tokens\n", what, tokens,
            hit / calls, busiest);
    char name[64];
    snprintf(name, sizeof name, "%s_%d", what, tokens);
    rig_report(rig, name, rig_time_ms(rig, run, model, calls), error, MOE_ERROR_BOUND);
}

static void measure_all(struct rig *rig, struct model *model, const char *what, int argc,
                        char **argv) {
    static const int32_t usual[] = {1, 2, 4, 8, 16, 64, 256, 2048, MOST_TOKENS};
    size_t count = argc > 1 ? (size_t)argc - 1 : COUNT_OF(usual);
    for (size_t i = 0; i < count; i++) {
        long tokens = argc > 1 ? strtol(argv[i + 1], NULL, 10) : usual[i];
        measure(rig, model, what, (int32_t)MIN(MAX(tokens, 1), MOST_TOKENS));
    }
}

int main(int argc, char **argv) {
    struct op_limits limits = rig_full_limits(MOST_TOKENS);
    struct rig *rig = rig_open(DEVICE_CUDA, limits);
    struct model model = {.residual = rig_random_float(rig, 0, 0, RESIDUAL_SPREAD,
                                                       (size_t)TIMED_TOKENS * limits.hidden)};
    for (size_t i = 0; i < LAYERS; i++) {
        model.layers[i] =
            (struct moe_args){.hidden = limits.hidden,
                              .shape = limits.moe,
                              .weights = moe_case_weights(rig, i + 1, limits.hidden, limits.moe)};
    }
    measure_all(rig, &model, "moe", argc, argv);

    struct model skewed = model;
    for (size_t i = 0; i < LAYERS; i++) {
        skewed.layers[i].weights.router_bias =
            rig_random_float(rig, i, 0, SKEWED_BIAS, limits.moe.experts);
        moe_case_quantize(rig, &model.layers[i]);
    }
    measure(rig, &skewed, "moe_skewed", MOST_TOKENS);
    measure_all(rig, &model, "moe_fp8", argc, argv);
    rig_close(rig);
    return 0;
}
