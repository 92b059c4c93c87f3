#include "tests/unit/coordinator/trace.h"

static void decode_is_booked_before_prefill_and_the_source_is_held_until_it_starts(void **state) {
    (void)state;
    trace_join(1, POOL_PREFILL);
    trace_join(2, POOL_DECODE);
    trace_submit(1, trace_spec(10000));
    EXPECT("w2 book #1");
    trace_say(2, 1, NEWS_BOOKED, 0);
    EXPECT("w1 hold #2");
    trace_say(1, 2, NEWS_STARTED, 0);
    trace_say(1, 2, NEWS_PROGRESS, 8192);
    EXPECT("job1 advances; w2 prefetch #1 from w1:8192");
    trace_token(1, 2, 7);
    trace_say(1, 2, NEWS_HELD, 10000);
    EXPECT("job1 gets 7; w2 resume #1+7 from w1:10000");
    trace_token(1, 2, 8);
    EXPECT("");
    trace_say(2, 1, NEWS_STARTED, 10000);
    EXPECT("w1 cancel #2");
    trace_token(2, 1, TRACE_STOP_TOKEN);
    EXPECT("job1 gets 99 stop; w2 cancel #1");
}

static void the_least_loaded_worker_is_chosen(void **state) {
    (void)state;
    trace_join(1, POOL_DECODE);
    trace_join(2, POOL_DECODE);
    trace_load(1, (struct member_load){.running = 2});
    trace_submit(1, trace_spec(5));
    trace_submit(2, trace_spec(5));
    trace_submit(3, trace_spec(5));
    EXPECT("w2 run #1; w2 run #2; w1 run #3");
}

static void requests_wait_here_in_order_when_workers_are_full(void **state) {
    (void)state;
    trace_join(1, POOL_BOTH);
    for (uint64_t job = 1; job <= 9; job++) {
        trace_submit(job, trace_spec(5));
    }
    trace_take();
    assert_int_equal(coordinator_count_waiting(core), 3);
    coordinator_release(core, 0, 7);
    coordinator_release(core, 0, 1);
    trace_load(1, (struct member_load){.running = 2, .waiting = 3});
    trace_say(1, 7, NEWS_STARTED, 0);
    trace_token(1, 7, 4);
    EXPECT("w1 cancel #1; w1 run #7; job8 gets 4");

    struct job_spec spec = trace_spec(19990);
    struct error error;
    assert_int_equal(coordinator_submit(core, 0, 10, &spec, &error), STATUS_RESOURCE_EXHAUSTED);
}

static void the_longest_prefix_draws_a_request_or_is_pulled(void **state) {
    (void)state;
    trace_join(1, POOL_PREFILL);
    trace_join(2, POOL_DECODE);
    trace_join(3, POOL_DECODE);
    trace_cache(2, NEWS_CACHED, 300);
    trace_cache(3, NEWS_CACHED, 600);
    trace_cache(2, NEWS_CACHED, 605); // The whole prompt leaves no token to draw from.
    trace_submit(1, trace_spec(605));
    EXPECT("w3 run #1");
    trace_submit(2, trace_spec(602));
    EXPECT("w2 run #2 from w3:600");

    trace_submit(3, trace_spec(900));
    trace_say(2, 3, NEWS_BOOKED, 0);
    EXPECT("w2 book #3; w1 hold #4 from w2:605");

    trace_cache(3, NEWS_EVICTED, 600);
    trace_submit(4, trace_spec(602));
    EXPECT("w3 book #5");
}

static void another_salt_finds_no_prefix(void **state) {
    (void)state;
    trace_join(1, POOL_PREFILL);
    trace_join(2, POOL_DECODE);
    trace_cache(2, NEWS_CACHED, 600);
    struct job_spec spec = trace_spec(605);
    spec.salt.bytes[0] = 1;
    trace_submit(1, spec);
    EXPECT("w2 book #1");
}

static void strangers_and_doubles_are_refused(void **state) {
    (void)state;
    trace_join(1, POOL_DECODE);
    trace_submit(1, trace_spec(5));
    struct error error;
    struct member_hello hello = trace_hello(1, POOL_DECODE);
    assert_int_equal(coordinator_join(core, 2, "w2", &hello, &error), STATUS_ALREADY_EXISTS);

    // Other weights are welcome only once no answer could go on under them.
    trace_leave(1);
    hello.fingerprint[0] = 'b';
    assert_int_equal(coordinator_join(core, 2, "w2", &hello, &error), STATUS_FAILED_PRECONDITION);
    coordinator_release(core, 0, 1);
    assert_int_equal(coordinator_join(core, 2, "w2", &hello, &error), STATUS_OK);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TRACE_TEST(decode_is_booked_before_prefill_and_the_source_is_held_until_it_starts),
        TRACE_TEST(the_least_loaded_worker_is_chosen),
        TRACE_TEST(requests_wait_here_in_order_when_workers_are_full),
        TRACE_TEST(the_longest_prefix_draws_a_request_or_is_pulled),
        TRACE_TEST(another_salt_finds_no_prefix),
        TRACE_TEST(strangers_and_doubles_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
