// How a scheduler keeps a pipeline's stages busy.
#include "tests/sim/scenario.h"

enum {
    STAGES = 4,
    PROMPT_TOKENS = 4000,
};

// Chunks are cut by time, and a prompt takes about thirty.
static struct node_config slow_config(void) {
    struct node_config config = script_config();
    config.token_ns = 300 * NS_PER_US;
    config.budget_ns = 40 * NS_PER_MS;
    return config;
}

static int64_t first_token_ns(struct script *script, int32_t worker) {
    int64_t start_ns = script->world->now_ns;
    struct part *part = RUN(worker, .tokens = PROMPT_TOKENS, .max_tokens = 10);
    assert_string_equal(script_end(part), "started(0) tokens(10) length");
    assert_int_equal(COUNTS(worker)->computed_tokens, PROMPT_TOKENS + 9);
    return part->first_token_ns - start_ns;
}

static void a_long_prompt_keeps_every_stage_busy(void **state) {
    struct script *script = *state;
    script_add_worker(script, 1, slow_config());
    script_add_pipeline(script, 2, STAGES, slow_config());
    int64_t alone_ns = first_token_ns(script, 1);
    assert_in_range(first_token_ns(script, 2), alone_ns / STAGES * 9 / 10,
                    alone_ns / STAGES * 13 / 10);
    assert_int_equal(COUNTS(2)->overlapped_rows, 0);
}

static void a_short_prompt_passes_a_long_one(void **state) {
    struct script *script = *state;
    script_add_pipeline(script, 1, STAGES, slow_config());
    struct part *long_one = RUN(1, .tokens = PROMPT_TOKENS, .max_tokens = 1);
    script_wait(script, 300);
    int64_t start_ns = script->world->now_ns;
    struct part *short_one = RUN(1, .text = 1, .tokens = 20, .max_tokens = 1);
    script_end(short_one);
    assert_in_range(short_one->first_token_ns - start_ns, 1, 7 * slow_config().budget_ns);
    assert_false(long_one->ended);
    script_end(long_one);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        SCENARIO(a_long_prompt_keeps_every_stage_busy),
        SCENARIO(a_short_prompt_passes_a_long_one),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
