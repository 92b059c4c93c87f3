#include "tests/unit/coordinator/trace.h"

static const struct context_name NAME = {.text = "doc"};

static void hear_context(uint64_t worker, enum news_kind kind) {
    struct news news = {.kind = kind, .context = {.name = NAME, .count = 5}};
    news.context.ids = trace_spec(5).prompt;
    trace_hear(worker, news);
}

static void keep_on_the_first_of_two(void) {
    trace_join(1, POOL_DECODE);
    trace_join(2, POOL_DECODE);
    hear_context(1, NEWS_CONTEXT_KEPT);
}

static void bring_back_the_first(void) {
    struct member_hello hello = trace_hello(1, POOL_DECODE);
    struct error error;
    assert_int_equal(coordinator_join(core, 1, "w1", &hello, &error), STATUS_OK);
    hear_context(1, NEWS_CONTEXT_KEPT);
    trace_load(1, (struct member_load){0});
}

static void a_worker_that_returns_brings_its_context_back(void **state) {
    (void)state;
    keep_on_the_first_of_two();
    trace_leave(1);
    bring_back_the_first();
    EXPECT("");
    assert_int_equal(coordinator_find_context(core, &NAME)->worker, 1);
}

static void unless_it_was_deleted_meanwhile(void **state) {
    (void)state;
    keep_on_the_first_of_two();
    trace_leave(1);
    coordinator_forget_context(core, &NAME);
    bring_back_the_first();
    EXPECT("w2 drop; w1 drop");
    assert_null(coordinator_find_context(core, &NAME));
}

static void or_the_order_to_drop_it_never_arrived(void **state) {
    (void)state;
    keep_on_the_first_of_two();
    coordinator_forget_context(core, &NAME);
    trace_leave(1);
    EXPECT("w1 drop; w2 drop");
    bring_back_the_first();
    EXPECT("w1 drop");
    assert_null(coordinator_find_context(core, &NAME));
}

static void a_deletion_is_not_held_against_a_later_context_of_that_name(void **state) {
    (void)state;
    keep_on_the_first_of_two();
    coordinator_forget_context(core, &NAME);
    hear_context(1, NEWS_CONTEXT_DROPPED);
    hear_context(1, NEWS_CONTEXT_KEPT);
    trace_leave(1);
    bring_back_the_first();
    assert_int_equal(coordinator_find_context(core, &NAME)->worker, 1);
}

static void a_displaced_context_is_kept_again_elsewhere(void **state) {
    (void)state;
    keep_on_the_first_of_two();
    trace_cache(1, NEWS_CACHED, 4);
    hear_context(1, NEWS_CONTEXT_DISPLACED);
    trace_pass(COORDINATOR_TICK_NS);
    EXPECT("w2 hold #1 from w1:4");
}

static void a_context_that_one_worker_has_no_room_for_goes_to_another(void **state) {
    (void)state;
    trace_join(1, POOL_DECODE);
    trace_join(2, POOL_DECODE);
    struct job_spec spec = trace_spec(5);
    spec.keep = NAME;
    spec.sampling.max_tokens = 0;
    trace_submit(1, spec);
    trace_cache(1, NEWS_CACHED, 4);
    trace_end(1, 1, STATUS_RESOURCE_EXHAUSTED);
    EXPECT("w1 hold #1; job1 retried; w1 cancel #1; w2 hold #2 from w1:4");
    trace_end(2, 2, STATUS_RESOURCE_EXHAUSTED);
    trace_end(1, 3, STATUS_RESOURCE_EXHAUSTED);
    assert_non_null(strstr(trace_take(), "job1 fails"));
}

static void a_context_waits_until_some_worker_has_room(void **state) {
    (void)state;
    keep_on_the_first_of_two();
    trace_leave(1);
    uint64_t tries = 0;
    for (int second = 0; second < 200; second++) {
        trace_load(2, (struct member_load){0});
        trace_pass(NS_PER_S);
        if (strstr(trace_take(), "w2 hold") != NULL) {
            trace_end(2, ++tries, STATUS_RESOURCE_EXHAUSTED);
        }
    }
    assert_in_range(tries, 5, 10);
    trace_join(3, POOL_DECODE);
    trace_pass(COORDINATOR_TICK_NS);
    assert_non_null(strstr(trace_take(), "w3 hold"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TRACE_TEST(a_worker_that_returns_brings_its_context_back),
        TRACE_TEST(unless_it_was_deleted_meanwhile),
        TRACE_TEST(or_the_order_to_drop_it_never_arrived),
        TRACE_TEST(a_deletion_is_not_held_against_a_later_context_of_that_name),
        TRACE_TEST(a_displaced_context_is_kept_again_elsewhere),
        TRACE_TEST(a_context_that_one_worker_has_no_room_for_goes_to_another),
        TRACE_TEST(a_context_waits_until_some_worker_has_room),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
