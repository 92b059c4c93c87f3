// State that moves from worker 1 to worker 2.
#include "tests/sim/scenario.h"

struct hand_off {
    struct part *source;
    struct part *runner;
};

static void add_pair(struct script *script, struct node_config second) {
    script_add_worker(script, 1, script_config());
    script_add_worker(script, 2, second);
}

// Up to the moment when the receiver is told to pull.
static struct hand_off begin(struct script *script, struct cue cue) {
    struct cue booking = cue;
    booking.worker = 2;
    booking.await_resume = true;
    struct hand_off pair = {.runner = script_run(script, booking)};
    script_await(pair.runner, "booked");
    cue.worker = 1;
    cue.hold = true;
    cue.max_tokens = cue.siblings > 0 ? 0 : cue.max_tokens;
    cue.siblings = 0;
    pair.source = script_run(script, cue);
    script_await(pair.source, "held");
    if (pair.source->ended) {
        script_cancel(pair.runner);
    } else {
        script_resume(pair.runner, pair.source);
    }
    return pair;
}

static const char *finish(struct hand_off pair) {
    script_await(pair.runner, "started");
    script_cancel(pair.source);
    return script_end(pair.runner);
}

#define BEGIN(...) begin(script, (struct cue){__VA_ARGS__})

static void the_first_token_is_consumed_once_with_one_two_or_three_to_draw(void **state) {
    struct script *script = *state;
    add_pair(script, script_config());
    const char *const traces[] = {"booked cancelled",
                                  "booked pull(ok) started(300) tokens(1) length",
                                  "booked pull(ok) started(300) tokens(2) length"};
    for (int32_t i = 0; i < 3; i++) {
        struct hand_off pair = BEGIN(.text = i, .tokens = 300, .max_tokens = i + 1);
        assert_string_equal(finish(pair), traces[i]);
        assert_int_equal(pair.source->drawn, 1);
    }
    assert_int_equal(COUNTS(2)->computed_tokens, 0 + 1 + 2);
    assert_string_equal(finish(BEGIN(.tokens = 1, .max_tokens = 2)),
                        "booked pull(ok) started(1) tokens(1) length");
}

static void pages_may_be_scattered_in_pools_of_unequal_size(void **state) {
    struct script *script = *state;
    struct node_config config = script_config();
    config.pages = 19;
    config.slots = 9;
    config.prefix_caching = false;
    add_pair(script, config);
    struct part *others[8];
    for (int32_t i = 0; i < 8; i++) {
        others[i] = RUN(2, .text = 1 + i, .tokens = 3, .max_tokens = i % 2 == 0 ? 1 : 200);
    }
    script_end(others[6]);
    assert_string_equal(finish(BEGIN(.tokens = 3000, .max_tokens = 9)),
                        "booked pull(ok) started(3000) tokens(8) length");
}

static void siblings_share_one_pull(void **state) {
    struct script *script = *state;
    add_pair(script, script_config());
    struct hand_off pair = BEGIN(.tokens = 1000, .max_tokens = 4, .siblings = 2);
    assert_string_equal(finish(pair), "booked pull(ok) started(999) tokens(4) length");
    assert_string_equal(script_end(&pair.runner[2]), "started(999) tokens(4) length");
    assert_int_equal(COUNTS(2)->pulled_pages, 4);
}

static void only_what_the_receiver_lacks_crosses_the_wire(void **state) {
    struct script *script = *state;
    add_pair(script, script_config());
    finish(BEGIN(.tokens = 2100, .max_tokens = 4));
    assert_int_equal(COUNTS(2)->pulled_pages, 9);
    struct hand_off pair = BEGIN(.tokens = 2400, .max_tokens = 4);
    assert_string_equal(finish(pair), "booked pull(ok) started(2400) tokens(3) length");
    assert_non_null(strstr(script_trace(pair.source), "started(2100)"));
    assert_int_equal(COUNTS(2)->pulled_pages, 9 + 2);
}

static void finished_pages_move_while_later_chunks_run(void **state) {
    struct script *script = *state;
    struct node_config config = script_config();
    config.chunk_tokens = 256;
    config.token_ns = 100 * NS_PER_US;
    script_add_worker(script, 1, config);
    script_add_worker(script, 2, config);
    struct part *runner = RUN(2, .tokens = 4000, .max_tokens = 3, .await_resume = true);
    struct part *source = RUN(1, .tokens = 4000, .max_tokens = 3, .hold = true);
    script_await(runner, "booked");
    script_prefetch(runner, 1, 3900); // Too early, which costs nothing.
    while (source->progress_tokens < 3000) {
        script_wait(script, 1);
    }
    script_prefetch(runner, 1, 3000);
    script_await(runner, "prefetch(ok)");
    assert_int_equal(source->held_tokens, -1);
    assert_int_equal(COUNTS(2)->pulled_pages, 11);
    script_await(source, "held");
    script_resume(runner, source);
    assert_string_equal(
        finish((struct hand_off){source, runner}),
        "booked prefetch(absent) prefetch(ok) pull(ok) started(4000) tokens(2) length");
    assert_int_equal(COUNTS(2)->pulled_pages, 16);
}

static void a_running_sequence_moves_with_nothing_computed_again(void **state) {
    struct script *script = *state;
    add_pair(script, script_config());
    struct part *source = RUN(1, .tokens = 500, .max_tokens = 300);
    script_wait(script, 100);
    struct part *runner =
        RUN(2, .tokens = 500, .max_tokens = 300, .resumes = source, .await_resume = true);
    script_wait(script, 100);
    script_suspend(source);
    script_await(source, "held");
    script_resume(runner, source);
    assert_non_null(strstr(finish((struct hand_off){source, runner}), "pull(ok)"));
    assert_int_equal(source->drawn + runner->drawn, 300);
    assert_int_equal(COUNTS(1)->computed_tokens + COUNTS(2)->computed_tokens, 799);
}

static void an_altered_hand_off_is_refused_and_can_be_redone(void **state) {
    struct script *script = *state;
    add_pair(script, script_config());
    script->world->faults.altered_get = 1000;
    for (int32_t text = 0; text < 20; text++) { // Of a one-token prompt, the slot is half.
        assert_string_equal(finish(BEGIN(.text = text, .tokens = 1, .max_tokens = 5)),
                            "booked pull(damaged) aborted");
    }
    assert_string_equal(finish(BEGIN(.tokens = 900, .max_tokens = 5)),
                        "booked pull(damaged) aborted");
    script->world->faults.altered_get = 0;
    assert_string_equal(finish(BEGIN(.tokens = 900, .max_tokens = 5)),
                        "booked pull(ok) started(900) tokens(4) length");
}

static void a_stalled_get_cannot_reach_a_newcomer(void **state) {
    struct script *script = *state;
    struct node_config config = script_config();
    config.context_tokens = 1024;
    config.pages = 8;
    config.transfer_ns = 100 * NS_PER_MS;
    add_pair(script, config);
    script->world->faults = (struct faults){.slow_get = 1000, .slow_get_ns = 1200 * NS_PER_MS};
    assert_string_equal(finish(BEGIN(.tokens = 500, .max_tokens = 5)), "booked pull(late) aborted");
    struct part *newcomer = RUN(2, .text = 1, .tokens = 100, .max_tokens = 900);
    script_await(newcomer, "started");
    assert_int_equal(COUNTS(2)->pulled_pages, 0);
    assert_string_equal(script_end(newcomer), "started(0) tokens(900) length");
    assert_int_equal(COUNTS(2)->pulled_pages, 2);
}

static void a_copy_is_discarded_if_the_source_reused_its_memory(void **state) {
    struct script *script = *state;
    struct node_config config = script_config();
    config.context_tokens = 1024;
    config.pages = 5;
    config.transfer_ns = 50 * NS_PER_MS;
    script_add_worker(script, 1, config);
    script_add_worker(script, 2, script_config());
    script_end(RUN(1, .tokens = 1000, .max_tokens = 1));
    script->world->faults = (struct faults){.slow_get = 1000, .slow_get_ns = 800 * NS_PER_MS};
    struct part *part =
        RUN(2, .tokens = 1000, .max_tokens = 5, .source_worker = 1, .source_tokens = 999);
    script_wait(script, 30);
    script_end(RUN(1, .text = 1, .tokens = 1000, .max_tokens = 1));
    assert_int_equal(COUNTS(2)->pulled_pages, 0);
    assert_string_equal(script_end(part), "pull(late) aborted");
    assert_non_null(strstr(part->message, "lease"));
}

static void a_lost_confirmation_ends_the_pull_in_bounded_time(void **state) {
    struct script *script = *state;
    add_pair(script, script_config());
    struct hand_off pair = BEGIN(.tokens = 500, .max_tokens = 5);
    while (COUNTS(2)->pulled_pages == 0) {
        world_run(script->world, NS_PER_US);
    }
    script->world->faults.lost_message = 1000;
    int64_t lost_ns = script->world->now_ns;
    assert_string_equal(finish(pair), "booked pull(late) aborted");
    assert_in_range(script->world->now_ns - lost_ns, NS_PER_S, 2 * NS_PER_S);
}

static void a_dead_source_ends_the_pull_at_once(void **state) {
    struct script *script = *state;
    add_pair(script, script_config());
    struct hand_off pair = BEGIN(.tokens = 500, .max_tokens = 5);
    node_kill(script->nodes[1]);
    script_wait(script, 100);
    assert_string_equal(script_trace(pair.runner), "booked pull(unavailable) aborted");
}

// The first needs one more page than it booked. The second has it, but its own prefill may be
// waiting for the memory that the source holds for the first.
static void a_booking_gives_way_to_state_that_is_being_held(void **state) {
    struct script *script = *state;
    struct node_config config = script_config();
    config.context_tokens = 1024;
    config.pages = 5;
    add_pair(script, config);
    struct part *first = RUN(2, .tokens = 512, .max_tokens = 5, .await_resume = true);
    struct part *second = RUN(2, .text = 1, .tokens = 700, .max_tokens = 5, .await_resume = true);
    struct part *source = RUN(1, .tokens = 512, .max_tokens = 5, .hold = true);
    script_await(source, "held");
    script_resume(first, source);
    assert_string_equal(finish((struct hand_off){source, first}),
                        "booked pull(ok) started(512) tokens(4) length");
    source = RUN(1, .text = 1, .tokens = 700, .max_tokens = 5, .hold = true);
    script_await(source, "held");
    script_resume(second, source);
    assert_string_equal(finish((struct hand_off){source, second}),
                        "booked pull(ok) started(700) tokens(4) length");
}

static void cancelling_at_every_stage_gives_all_memory_back(void **state) {
    struct script *script = *state;
    struct node_config config = script_config();
    config.chunk_tokens = 128;
    config.lanes = 1;
    script_add_worker(script, 1, config);
    script_add_worker(script, 2, config);
    const char *const stages[] = {"cancelled", "booked cancelled",
                                  "booked pull(ok) started(300) cancelled",
                                  "booked pull(ok) started(300) tokens(2) cancelled"};
    int reached[COUNT_OF(stages)] = {0};
    int while_pulling = 0;
    for (int32_t text = 0; text < 10000; text++) {
        struct part *runner = RUN(2, text, .tokens = 300, .max_tokens = 9, .await_resume = true);
        struct part *source = RUN(1, text, .tokens = 300, .max_tokens = 9, .hold = true);
        bool resumed = false;
        for (int32_t waited = 0; waited < text % 60; waited++) {
            world_run(script->world, NS_PER_MS / 2);
            if (source->held_tokens >= 0 && !resumed) {
                script_resume(runner, source);
                resumed = true;
            }
        }
        script_cancel(runner);
        script_cancel(source);
        script_end(source);
        for (size_t i = 0; i < COUNT_OF(stages); i++) {
            reached[i] += strcmp(script_end(runner), stages[i]) == 0;
        }
        while_pulling += resumed && strstr(runner->trace, "pull") == NULL;
    }
    for (size_t i = 0; i < COUNT_OF(stages); i++) {
        assert_true(reached[i] > 0);
    }
    assert_true(while_pulling > 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        SCENARIO(the_first_token_is_consumed_once_with_one_two_or_three_to_draw),
        SCENARIO(pages_may_be_scattered_in_pools_of_unequal_size),
        SCENARIO(siblings_share_one_pull),
        SCENARIO(only_what_the_receiver_lacks_crosses_the_wire),
        SCENARIO(finished_pages_move_while_later_chunks_run),
        SCENARIO(a_running_sequence_moves_with_nothing_computed_again),
        SCENARIO(an_altered_hand_off_is_refused_and_can_be_redone),
        SCENARIO(a_stalled_get_cannot_reach_a_newcomer),
        SCENARIO(a_copy_is_discarded_if_the_source_reused_its_memory),
        SCENARIO(a_lost_confirmation_ends_the_pull_in_bounded_time),
        SCENARIO(a_dead_source_ends_the_pull_at_once),
        SCENARIO(a_booking_gives_way_to_state_that_is_being_held),
        SCENARIO(cancelling_at_every_stage_gives_all_memory_back),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
