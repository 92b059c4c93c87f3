// A step at the published width repeats bit for bit, at each size that has kernels of its own. They
// overlap, and a race can change a few weights of one product, which no error bound would notice.
#include "kernels/seeded.h"
#include "tests/ops/check.h"
#include "tests/rig/published.h"
#include "worker/exec/executor.h"

enum {
    LAYERS = 8,
    MOST_ROWS = 256,
    STEP_TOKENS = 8192,
    DEPTH = 4 * STEP_TOKENS, // Of the one context that all rows continue.
    ROW_PAGES = (DEPTH + STEP_TOKENS) / PAGE_TOKENS,
    POOL_PAGES = ROW_PAGES + MOST_ROWS,
    SLOTS = 2 * MOST_ROWS, // What the rows read, and then what they write.
    REPEATS = 200,
};

struct size {
    int32_t rows;
    int32_t tokens; // Of each row.
    int32_t position;
};

static const struct size SIZES[] = {
    {1, 1, 1024},  {1, 1, DEPTH},  {2, 1, DEPTH},  {3, 1, 1024},        {4, 1, DEPTH},
    {8, 1, DEPTH}, {9, 1, 1024},   {16, 1, DEPTH}, {32, 1, 1024},       {64, 1, 8192},
    {128, 1, 256}, {256, 1, 1024}, {1, 5, DEPTH},  {1, 40, DEPTH},      {1, 256, DEPTH},
    {7, 100, 256}, {1, 2048, 0},   {3, 700, 1024}, {1, STEP_TOKENS, 0},
};

struct trial {
    struct rig *rig;
    struct model_config config;
    struct state_layout layout;
    struct weights *weights;
    struct executor *executor;
    struct state_pools pools;
    int32_t tokens[STEP_TOKENS];
    int32_t lanes[MOST_ROWS];
    int32_t pages[MOST_ROWS][ROW_PAGES];
    struct plan_row rows[MOST_ROWS];
    struct sample_result first[MOST_ROWS];
};

static const struct sample_result *finish(struct trial *trial) {
    struct step_output output;
    struct error error;
    assert_int_equal(executor_finish(trial->executor, &output, &error), STATUS_OK);
    return output.results;
}

static void open_model(struct trial *trial, bool fp8) {
    trial->config = published_config(LAYERS);
    trial->config.fp8_cache = fp8;
    struct device *device = trial->rig->device;
    struct weights_options options = {.synthetic = true, .fp8_experts = fp8};
    struct executor_limits limits = {STEP_TOKENS, MOST_ROWS, DEPTH + STEP_TOKENS};
    struct error error;
    assert_int_equal(weights_load(device, &trial->config, options, &trial->weights, &error),
                     STATUS_OK);
    state_layout_init(&trial->layout, &trial->config, trial->weights->fingerprint);
    assert_int_equal(executor_open(device, &trial->config, &trial->layout, trial->weights, limits,
                                   &trial->executor, &error),
                     STATUS_OK);
    trial->pools = (struct state_pools){
        rig_zeroed(trial->rig, SLOTS * trial->layout.slot_bytes), SLOTS,
        rig_zeroed(trial->rig, POOL_PAGES * trial->layout.page_bytes), POOL_PAGES};
    rig_wait(trial->rig);
    assert_int_equal(executor_start(trial->executor, trial->pools, &error), STATUS_OK);
}

// It goes into slot 0 and the first pages.
static void read_context(struct trial *trial) {
    struct plan_lane lanes[MOST_ROWS];
    for (int32_t i = 0; i < MOST_ROWS; i++) {
        trial->lanes[i] = i;
        lanes[i] = (struct plan_lane){.lane = i, .sampling = {.top_p = 1, .repetition_penalty = 1}};
    }
    executor_launch(trial->executor, &(struct plan){.lanes = lanes, .lane_count = MOST_ROWS});
    finish(trial);
    for (int32_t i = 0; i < STEP_TOKENS; i++) {
        trial->tokens[i] = (int32_t)(seeded_bits(1, i) % trial->config.vocab);
    }
    for (int32_t i = 0; i < ROW_PAGES; i++) {
        trial->pages[0][i] = i;
    }
    for (int32_t position = 0; position < DEPTH; position += STEP_TOKENS) {
        struct plan_row row = {.count = STEP_TOKENS,
                               .position = position,
                               .slot_in = position == 0 ? NO_SLOT : 0,
                               .pages = trial->pages[0],
                               .tokens = trial->tokens};
        executor_launch(trial->executor, &(struct plan){.rows = &row, .row_count = 1});
        finish(trial);
    }
}

// The rows write to slots and pages of their own, so the step leaves its input as it was.
static struct plan plan_step(struct trial *trial, struct size size) {
    int32_t free_page = DEPTH / PAGE_TOKENS;
    for (int32_t r = 0; r < size.rows; r++) {
        for (int32_t i = 0; i * PAGE_TOKENS < size.position + size.tokens; i++) {
            trial->pages[r][i] = i * PAGE_TOKENS < size.position ? i : free_page++;
        }
        trial->rows[r] = (struct plan_row){.count = size.tokens,
                                           .position = size.position,
                                           .slot_in = size.position == 0 ? NO_SLOT : r,
                                           .slot_out = MOST_ROWS + r,
                                           .pages = trial->pages[r],
                                           .tokens = trial->tokens + (size_t)r * size.tokens,
                                           .lanes = trial->lanes + r,
                                           .lane_count = 1,
                                           .top_count = MAX_TOP_LOGPROBS};
    }
    return (struct plan){.rows = trial->rows, .row_count = size.rows};
}

// So that a kernel that takes one row's state for another's is seen.
static void vary_states(struct trial *trial) {
    struct plan plan = plan_step(trial, (struct size){MOST_ROWS - 1, 8, DEPTH});
    for (int32_t r = 0; r < plan.row_count; r++) {
        trial->rows[r].slot_in = 0;
        trial->rows[r].slot_out = 1 + r;
    }
    executor_launch(trial->executor, &plan);
    finish(trial);
}

static uint64_t digest_states(const struct trial *trial, int32_t rows) {
    struct rig *rig = trial->rig;
    struct digest_piece written = {trial->pools.slots + MOST_ROWS * trial->layout.slot_bytes,
                                   rows * trial->layout.slot_bytes, 0};
    struct digest_args args = {1, rig_upload(rig, &written, sizeof written),
                               rig_zeroed(rig, sizeof(uint64_t))};
    rig->ops->digest(rig->queue, &args);
    return *(uint64_t *)rig_read(rig, args.digest, sizeof(uint64_t));
}

static int32_t count_changes(struct trial *trial, struct size size) {
    struct plan plan = plan_step(trial, size);
    size_t bytes = size.rows * sizeof *trial->first;
    executor_launch(trial->executor, &plan);
    memcpy(trial->first, finish(trial), bytes);
    assert_true(trial->first->finite && trial->first->logprob < 0);
    uint64_t states = digest_states(trial, size.rows);
    int32_t changes = 0;
    for (int32_t repeat = 0; repeat < REPEATS; repeat += EXECUTOR_DEPTH) {
        for (int32_t i = 0; i < EXECUTOR_DEPTH; i++) {
            executor_launch(trial->executor, &plan);
        }
        for (int32_t i = 0; i < EXECUTOR_DEPTH; i++) {
            changes += memcmp((const void *)finish(trial), (void *)trial->first, bytes) != 0;
        }
        changes += digest_states(trial, size.rows) != states;
    }
    print_message("%d rows of %d at %d: %d changes in %d repeats\n", size.rows, size.tokens,
                  size.position, changes, REPEATS);
    return changes;
}

static void check_repeats(void **state, bool fp8) {
    struct rig *rig = rig_open(check_kind(state), rig_full_limits(1));
    struct trial *trial = rig_host(rig, sizeof *trial);
    trial->rig = rig;
    open_model(trial, fp8);
    read_context(trial);
    vary_states(trial);
    int32_t changes = 0;
    for (size_t i = 0; i < COUNT_OF(SIZES); i++) {
        changes += count_changes(trial, SIZES[i]);
    }
    executor_close(trial->executor);
    weights_free(rig->device, trial->weights);
    rig_close(rig);
    assert_int_equal(changes, 0);
}

static void steps_repeat_in_bf16(void **state) {
    check_repeats(state, false);
}

static void steps_repeat_in_fp8(void **state) {
    check_repeats(state, true);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {ON_CUDA(steps_repeat_in_bf16), ON_CUDA(steps_repeat_in_fp8)};
    return CHECK_RUN(tests, argc, argv);
}
