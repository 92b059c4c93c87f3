// Whole steps of a model with synthetic weights, with no scheduler or client.
//
//   bench_model CONFIG_FOLDER CASE...
//
// A case is prefill:TOKENS, decode:ROWS:CONTEXT, or chunk:END for the prompt step that ends there.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/clock.h"
#include "kernels/seeded.h"
#include "tests/rig/rig.h"
#include "worker/exec/executor.h"

enum {
    STEP_TOKENS = 8192,
    LANES = 64,
    MOST_PAGES = 32768,
    SPARE_BYTES = 1 << 30, // For graphs and kernels.
    DECODE_STEPS = 32,
    CHECKED_TOKENS = 48,
    CHECK_DEPTH = 1000,
};

// Relative to the scores' spread. It leaves room for near ties in the routers to fall either way.
static const double CHECK_BOUND = 0.05;

struct bench {
    struct rig *rig;
    struct model_config config;
    struct executor *executor;
    int32_t page_count;
    int32_t *tokens;
    int32_t *numbers; // Serves as lists of pages and lanes.
    double error;
};

static struct error failure;

static void require(enum status status) {
    if (status != STATUS_OK) {
        fprintf(stderr, "%s\n", failure.message);
        _Exit(EXIT_FAILURE);
    }
}

static struct step_output finish(struct bench *bench) {
    struct step_output output;
    require(executor_finish(bench->executor, &output, &failure));
    for (int32_t i = 0; i < output.result_count; i++) {
        bench->error = output.results[i].finite ? bench->error : INFINITY;
    }
    return output;
}

static struct step_output run_prompt_part(struct bench *bench, int32_t position, int32_t count,
                                          int32_t scored_count) {
    struct plan_row row = {.count = count,
                           .position = position,
                           .slot_in = position == 0 ? NO_SLOT : 0,
                           .pages = bench->numbers,
                           .tokens = bench->tokens + position,
                           .lanes = bench->numbers,
                           .lane_count = 1,
                           .scored_count = scored_count};
    executor_launch(bench->executor, &(struct plan){.rows = &row, .row_count = 1});
    return finish(bench);
}

// Scores the same tokens with the prefill kernels and with the decode kernels.
static double check(struct bench *bench) {
    float whole[CHECKED_TOKENS];
    float stepped[CHECKED_TOKENS];
    int32_t total = CHECK_DEPTH + CHECKED_TOKENS;
    const struct sample_result *scores = run_prompt_part(bench, 0, total, total).results;
    float mean = 0;
    for (int32_t i = 0; i < CHECKED_TOKENS; i++) {
        whole[i] = scores[CHECK_DEPTH + i].logprob;
        mean += whole[i] / CHECKED_TOKENS;
    }
    run_prompt_part(bench, 0, CHECK_DEPTH, 0);
    for (int32_t i = 0; i < CHECKED_TOKENS; i++) {
        stepped[i] = run_prompt_part(bench, CHECK_DEPTH + i, 1, 1).results[0].logprob - mean;
        whole[i] -= mean;
    }
    return relative_error(stepped, whole, CHECKED_TOKENS);
}

static double time_prefill_ms(struct bench *bench, int32_t tokens) {
    int32_t repeats = tokens <= STEP_TOKENS ? 4 : 1;
    int64_t start_ns = clock_now_ns();
    for (int32_t repeat = 0; repeat < repeats; repeat++) {
        for (int32_t position = 0; position < tokens; position += STEP_TOKENS) {
            run_prompt_part(bench, position, MIN(STEP_TOKENS, tokens - position), 0);
        }
    }
    return (double)(clock_now_ns() - start_ns) / NS_PER_MS / repeats;
}

static void launch_decode(struct bench *bench, int32_t row_count, int32_t context, int32_t step) {
    struct plan_row rows[LANES];
    for (int32_t i = 0; i < row_count; i++) {
        rows[i] = (struct plan_row){
            .count = 1,
            .position = context - DECODE_STEPS + step,
            .slot_in = i,
            .slot_out = i,
            .pages = bench->numbers + (size_t)i * CEIL_DIV(context, PAGE_TOKENS),
            .tokens = step == 0 ? bench->tokens + i : NULL,
            .lanes = bench->numbers + i,
            .lane_count = 1,
        };
    }
    executor_launch(bench->executor, &(struct plan){.rows = rows, .row_count = row_count});
}

static double time_decode_ms(struct bench *bench, int32_t row_count, int32_t context) {
    launch_decode(bench, row_count, context, 0);
    launch_decode(bench, row_count, context, 1);
    finish(bench);
    int64_t start_ns = clock_now_ns();
    for (int32_t step = 2; step < DECODE_STEPS; step++) {
        launch_decode(bench, row_count, context, step);
        finish(bench);
    }
    finish(bench);
    return (double)(clock_now_ns() - start_ns) / NS_PER_MS / (DECODE_STEPS - 1);
}

// Collapsed routing would flatter every figure.
static void report_experts_hit(struct bench *bench, int32_t row_count, int32_t context) {
    size_t count = (size_t)bench->config.layer_count * bench->config.moe.experts;
    int32_t *before = rig_host(bench->rig, count * sizeof *before);
    int32_t *after = rig_host(bench->rig, count * sizeof *after);
    require(executor_expert_tokens(bench->executor, before, &failure));
    launch_decode(bench, row_count, context, DECODE_STEPS - 1);
    finish(bench);
    require(executor_expert_tokens(bench->executor, after, &failure));
    int32_t hit = 0;
    for (size_t i = 0; i < count; i++) {
        hit += after[i] != before[i];
    }
    fprintf(stderr, "a step of %d rows reads %d routed experts in all\n", row_count, hit);
}

static void run_case(struct bench *bench, const char *name) {
    int32_t tokens = 0;
    int32_t rows = 0;
    double ms = 0;
    if (sscanf(name, "prefill:%d", &tokens) == 1 && tokens <= bench->config.context_tokens) {
        ms = time_prefill_ms(bench, tokens);
    } else if (sscanf(name, "chunk:%d", &tokens) == 1 && tokens >= STEP_TOKENS &&
               tokens <= bench->config.context_tokens) {
        int64_t start_ns = clock_now_ns();
        run_prompt_part(bench, tokens - STEP_TOKENS, STEP_TOKENS, 0);
        ms = (double)(clock_now_ns() - start_ns) / NS_PER_MS;
    } else if (sscanf(name, "decode:%d:%d", &rows, &tokens) == 2 && rows <= LANES &&
               tokens >= DECODE_STEPS && tokens <= bench->config.context_tokens &&
               rows * CEIL_DIV(tokens, PAGE_TOKENS) <= bench->page_count) {
        ms = time_decode_ms(bench, rows, tokens);
        report_experts_hit(bench, rows, tokens);
    } else {
        require(error_set(&failure, STATUS_INVALID_ARGUMENT, "%s is unknown or too large", name));
    }
    rig_report(bench->rig, name, ms, bench->error, CHECK_BOUND);
}

// Cases at depth start from seeded latents, as their speed does not depend on the values.
static void start(struct bench *bench, const struct state_layout *layout) {
    struct rig *rig = bench->rig;
    struct state_pools pools = {.slots = rig_zeroed(rig, LANES * layout->slot_bytes),
                                .slot_count = LANES};
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    rig->device->memory(rig->device, &free_bytes, &total_bytes);
    bench->page_count =
        (int32_t)MIN((free_bytes - SPARE_BYTES) / MAX(layout->page_bytes, 1), MOST_PAGES);
    size_t latent_count = bench->page_count * layout->page_bytes / sizeof(bf16);
    pools.pages = (char *)rig_random_bf16(rig, 1, 0, 1.7F, latent_count);
    pools.page_count = bench->page_count;
    fprintf(stderr, "the cache holds %d tokens\n", bench->page_count * PAGE_TOKENS);
    require(executor_start(bench->executor, pools, &failure));

    bench->tokens = rig_host(rig, (bench->config.context_tokens + 1) * sizeof *bench->tokens);
    for (int32_t i = 0; i <= bench->config.context_tokens; i++) {
        bench->tokens[i] = (int32_t)(seeded_bits(2, i) % bench->config.vocab);
    }
    bench->numbers = rig_host(rig, MOST_PAGES * sizeof *bench->numbers);
    for (int32_t i = 0; i < MOST_PAGES; i++) {
        bench->numbers[i] = i;
    }
    struct plan_lane *lanes = rig_host(rig, LANES * sizeof *lanes);
    for (int32_t i = 0; i < LANES; i++) {
        lanes[i].lane = i;
        lanes[i].sampling =
            (struct sampling){.seed = i, .temperature = 1, .top_p = 1, .repetition_penalty = 1};
    }
    executor_launch(bench->executor, &(struct plan){.lanes = lanes, .lane_count = LANES});
    finish(bench);
}

int main(int argc, char **argv) {
    if (argc < 3) {
        fputs("usage: bench_model CONFIG_FOLDER CASE...\n", stderr);
        return EXIT_FAILURE;
    }
    struct bench bench = {.rig = rig_open(DEVICE_AUTO, rig_full_limits(1))};
    struct device *device = bench.rig->device;
    struct weights *weights = NULL;
    struct state_layout layout;
    require(model_config_load(argv[1], &bench.config, &failure));
    require(weights_load(device, &bench.config, (struct weights_options){.synthetic = true},
                         &weights, &failure));
    state_layout_init(&layout, &bench.config, weights->fingerprint);
    struct executor_limits limits = {STEP_TOKENS, LANES, bench.config.context_tokens};
    require(
        executor_open(device, &bench.config, &layout, weights, limits, &bench.executor, &failure));
    start(&bench, &layout);
    double disagreement = check(&bench);
    bench.error += disagreement;
    for (int i = 2; i < argc; i++) {
        run_case(&bench, argv[i]);
    }
    executor_close(bench.executor);
    weights_free(device, weights);
    rig_close(bench.rig);
    return 0;
}
