// The prefix cache, its host tier, and kept contexts.
#include "tests/sim/scenario.h"

static void a_repeat_and_a_next_turn_compute_only_what_is_new(void **state) {
    struct script *script = *state;
    script_add_worker(script, 1, script_config());
    struct part *first = RUN(1, .tokens = 700, .max_tokens = 10);
    script_end(first);
    assert_string_equal(script_end(RUN(1, .tokens = 700, .max_tokens = 3)),
                        "started(699) tokens(3) length");
    assert_string_equal(script_end(RUN(1, .after = first, .tokens = 800, .max_tokens = 1)),
                        "started(709) tokens(1) length");
    assert_int_equal(COUNTS(1)->computed_tokens, 709 + 3 + 91);
}

static void an_answer_is_cached_under_the_tokens_really_consumed(void **state) {
    struct script *script = *state;
    script_add_worker(script, 1, script_config());
    struct part *first = RUN(1, .tokens = 100, .max_tokens = 99, .min_tokens = 5, .stops = true);
    assert_non_null(strstr(script_end(first), "stop"));
    script_wait(script, 50);
    int64_t before = COUNTS(1)->computed_tokens;
    assert_int_equal(before, first->token_count); // The step in flight took the stop token too.
    script_end(RUN(1, .after = first, .tokens = first->token_count + 7, .max_tokens = 1));
    assert_int_equal(COUNTS(1)->computed_tokens - before, 7);
}

static void another_salt_hits_nothing(void **state) {
    struct script *script = *state;
    script_add_worker(script, 1, script_config());
    struct part *first = RUN(1, .tokens = 2000, .max_tokens = 1);
    struct part *second = RUN(1, .tokens = 2000, .max_tokens = 1, .salt = 1);
    script_end(first);
    assert_string_equal(script_end(second), "started(0) tokens(1) length");
    assert_string_equal(script_end(RUN(1, .tokens = 2000, .max_tokens = 1, .salt = 2)),
                        "started(0) tokens(1) length");
    assert_string_equal(script_end(RUN(1, .tokens = 2100, .max_tokens = 1, .salt = 3,
                                       .source_worker = 1, .source_tokens = 1999)),
                        "pull(absent) aborted");
}

static void a_snapshot_is_left_where_prompts_are_seen_to_diverge(void **state) {
    struct script *script = *state;
    script_add_worker(script, 1, script_config());
    const char *const starts[] = {"started(0)", "started(0)", "started(1024)"};
    for (size_t i = 0; i < COUNT_OF(starts); i++) {
        struct part *part = RUN(1, .tokens = 1500, .parts_at = 1100, .max_tokens = 1);
        assert_non_null(strstr(script_end(part), starts[i]));
    }
}

static void prompts_that_arrive_together_compute_their_common_part_once(void **state) {
    struct script *script = *state;
    struct node_config config = script_config();
    config.chunk_tokens = 256;
    script_add_worker(script, 1, config);
    struct part *parts[4];
    for (int i = 0; i < 4; i++) {
        parts[i] = RUN(1, .tokens = 3100, .parts_at = 3000, .max_tokens = 1);
    }
    for (int i = 1; i < 4; i++) {
        assert_string_equal(script_end(parts[i]), "started(3000) tokens(1) length");
    }
    script_end(parts[0]);
    assert_int_equal(COUNTS(1)->computed_tokens, 3000 + 4 * 100);
}

static void a_long_prompt_leaves_snapshots_on_its_way_and_when_cancelled(void **state) {
    struct script *script = *state;
    struct node_config config = script_config();
    config.chunk_tokens = 128;
    config.checkpoint_tokens = 1024;
    script_add_worker(script, 1, config);
    struct part *cancelled = RUN(1, .tokens = 4000, .max_tokens = 1);
    while (cancelled->progress_tokens < 2200) {
        script_wait(script, 1);
    }
    script_cancel(cancelled);
    assert_string_equal(script_end(cancelled), "started(0) cancelled");
    script_wait(script, 50);
    script_end(RUN(1, .tokens = 4000, .max_tokens = 1));
    assert_int_equal(COUNTS(1)->computed_tokens, 4000);
    assert_string_equal(script_end(RUN(1, .tokens = 1200, .parts_at = 1100, .max_tokens = 1)),
                        "started(1024) tokens(1) length");
}

static void a_long_context_outlasts_many_short_requests_but_not_all(void **state) {
    struct script *script = *state;
    script_add_worker(script, 1, script_config());
    const struct {
        int32_t short_requests; // Each leaves two snapshots, and there are 32 slots.
        const char *start;
    } rounds[] = {{0, "started(0)"}, {40, "started(3999)"}, {200, "started(0)"}};
    int32_t text = 0;
    for (size_t round = 0; round < COUNT_OF(rounds); round++) {
        for (int32_t i = 0; i < rounds[round].short_requests; i++) {
            script_end(RUN(1, .text = ++text, .tokens = 50, .max_tokens = 2));
        }
        struct part *part = RUN(1, .tokens = 4000, .max_tokens = 1);
        assert_non_null(strstr(script_end(part), rounds[round].start));
    }
}

static void push_to_the_host(struct script *script) {
    struct node_config config = script_config();
    config.context_tokens = 1024;
    config.pages = 6;
    config.host_slots = 8;
    config.host_pages = 16;
    script_add_worker(script, 1, config);
    for (int32_t text = 0; text < 3; text++) {
        script_end(RUN(1, .text = text, .tokens = 1000, .max_tokens = 1));
    }
}

static void an_evicted_snapshot_comes_back_from_the_host(void **state) {
    struct script *script = *state;
    push_to_the_host(script);
    assert_string_equal(script_end(RUN(1, .tokens = 1000, .max_tokens = 5)),
                        "started(999) tokens(5) length");
    assert_int_equal(COUNTS(1)->reloads, 1);
}

static void a_peer_can_pull_it_from_there(void **state) {
    struct script *script = *state;
    push_to_the_host(script);
    script_add_worker(script, 2, script_config());
    assert_string_equal(script_end(RUN(2, .tokens = 1010, .max_tokens = 5, .source_worker = 1,
                                       .source_tokens = 999)),
                        "pull(ok) started(999) tokens(5) length");
}

static void a_reload_that_fails_is_computed_again(void **state) {
    struct script *script = *state;
    push_to_the_host(script);
    script->world->faults.failed_copy = 1000;
    assert_string_equal(script_end(RUN(1, .tokens = 1000, .max_tokens = 5)),
                        "started(0) tokens(5) length");
    assert_int_equal(COUNTS(1)->reloads, 1);
}

static void a_kept_context_outlasts_pressure_until_it_expires(void **state) {
    struct script *script = *state;
    struct node_config config = script_config();
    config.context_tokens = 1024;
    config.slots = 4;
    config.pages = 8;
    script_add_worker(script, 1, config);
    script_end(RUN(1, .tokens = 600, .hold = true, .keep = "a", .keep_ms = 3000));
    assert_string_equal(script_end(RUN(1, .tokens = 600, .hold = true, .keep = "b", .keep_ms = 1)),
                        "started(599) length");
    for (int32_t text = 1; text < 5; text++) {
        script_end(RUN(1, .text = text, .tokens = 1000, .max_tokens = 1));
    }
    struct part *excess =
        RUN(1, .text = 9, .tokens = 1000, .hold = true, .keep = "c", .keep_ms = 3000);
    assert_string_equal(script_end(excess), "started(0) exhausted");
    assert_string_equal(script_end(RUN(1, .tokens = 650, .max_tokens = 2)),
                        "started(599) tokens(2) length");
    assert_int_equal(node_kept(script->nodes[1]), 1);
    script_wait(script, 3000);
    assert_int_equal(node_kept(script->nodes[1]), 0);
}

static void a_context_gives_way_to_an_answer_but_not_to_a_prompt(void **state) {
    struct script *script = *state;
    struct node_config config = script_config();
    config.context_tokens = 1024;
    config.pages = 6;
    config.reserve_tokens = 1;
    script_add_worker(script, 1, config);
    script_end(RUN(1, .tokens = 700, .hold = true, .keep = "a"));
    assert_string_equal(script_end(RUN(1, .text = 1, .tokens = 800, .max_tokens = 1)), "exhausted");
    assert_int_equal(node_kept(script->nodes[1]), 1);
    assert_string_equal(script_end(RUN(1, .text = 1, .tokens = 750, .max_tokens = 50)),
                        "started(0) tokens(50) length");
    assert_int_equal(node_kept(script->nodes[1]), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        SCENARIO(a_repeat_and_a_next_turn_compute_only_what_is_new),
        SCENARIO(an_answer_is_cached_under_the_tokens_really_consumed),
        SCENARIO(another_salt_hits_nothing),
        SCENARIO(a_snapshot_is_left_where_prompts_are_seen_to_diverge),
        SCENARIO(prompts_that_arrive_together_compute_their_common_part_once),
        SCENARIO(a_long_prompt_leaves_snapshots_on_its_way_and_when_cancelled),
        SCENARIO(a_long_context_outlasts_many_short_requests_but_not_all),
        SCENARIO(an_evicted_snapshot_comes_back_from_the_host),
        SCENARIO(a_peer_can_pull_it_from_there),
        SCENARIO(a_reload_that_fails_is_computed_again),
        SCENARIO(a_kept_context_outlasts_pressure_until_it_expires),
        SCENARIO(a_context_gives_way_to_an_answer_but_not_to_a_prompt),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
