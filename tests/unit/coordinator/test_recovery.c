#include "tests/unit/coordinator/trace.h"

static void start_one_stream_on_the_first_of_two(void) {
    trace_join(1, POOL_DECODE);
    trace_join(2, POOL_DECODE);
    trace_submit(1, trace_spec(5));
    trace_say(1, 1, NEWS_STARTED, 0);
    trace_token(1, 1, 7);
    EXPECT("w1 run #1; job1 gets 7");
}

static void a_silent_worker_is_left_and_its_late_tokens_are_ignored(void **state) {
    (void)state;
    start_one_stream_on_the_first_of_two();
    trace_pass(4 * NS_PER_S);
    trace_load(2, (struct member_load){0});
    EXPECT("");
    trace_pass(2 * NS_PER_S);
    EXPECT("w1 disconnect; job1 retried; w2 run #2+7");
    trace_join(1, POOL_DECODE);
    trace_token(1, 1, 8);
    trace_token(1, 2, 8);
    EXPECT("");
}

static void heartbeats_do_not_save_a_worker_whose_step_hangs(void **state) {
    (void)state;
    start_one_stream_on_the_first_of_two();
    for (int second = 0; second < 6; second++) {
        trace_load(1, (struct member_load){.step_age_ns = 61 * NS_PER_S});
        trace_load(2, (struct member_load){0});
        trace_pass(NS_PER_S);
    }
    EXPECT("w1 disconnect; job1 retried; w2 run #2+7");
}

static void our_own_freeze_is_held_against_nobody(void **state) {
    (void)state;
    start_one_stream_on_the_first_of_two();
    coordinator_tick(core, 1000 * NS_PER_S);
    EXPECT("");
}

static void a_request_that_kills_workers_is_given_up(void **state) {
    (void)state;
    for (uint64_t worker = 1; worker <= 4; worker++) {
        trace_join(worker, POOL_DECODE);
    }
    trace_submit(1, trace_spec(5));
    trace_leave(1);
    trace_leave(2);
    trace_leave(3);
    EXPECT("w1 run #1; job1 retried; w2 run #2; job1 retried; w3 run #3; "
           "job1 fails: given up after 3 tries: worker w3 was lost");
}

static void a_stream_that_advances_outlives_many_workers(void **state) {
    (void)state;
    trace_join(1, POOL_DECODE);
    trace_submit(1, trace_spec(5));
    for (int32_t worker = 1; worker <= 5; worker++) {
        trace_say(worker, worker, NEWS_STARTED, 0);
        trace_token(worker, worker, worker);
        trace_leave(worker);
        trace_take();
        trace_join(worker + 1, POOL_DECODE);
    }
    EXPECT("w6 run #6+1+2+3+4+5");
}

static void a_failed_pull_is_redone_once_and_then_avoided(void **state) {
    (void)state;
    trace_join(1, POOL_PREFILL);
    trace_join(2, POOL_DECODE);
    trace_submit(1, trace_spec(50));
    trace_say(2, 1, NEWS_BOOKED, 0);
    trace_token(1, 2, 7);
    trace_say(1, 2, NEWS_HELD, 50);
    trace_take();
    trace_end(2, 1, STATUS_ABORTED);
    EXPECT("job1 retried; w2 cancel #1; w1 cancel #2; w2 book #3+7");
    trace_say(2, 3, NEWS_BOOKED, 0);
    trace_token(1, 4, 8);
    trace_say(1, 4, NEWS_HELD, 51);
    EXPECT("w1 hold #4+7; job1 gets 8; w2 resume #3+8 from w1:51");
    trace_end(2, 3, STATUS_ABORTED);
    EXPECT("job1 retried; w2 cancel #3; w1 cancel #4; w2 run #5+7+8");
}

static void a_fault_of_the_request_itself_is_not_retried(void **state) {
    (void)state;
    start_one_stream_on_the_first_of_two();
    trace_end(1, 1, STATUS_INTERNAL);
    EXPECT("w1 cancel #1; job1 fails: worker w1: no");
}

static void a_stranded_request_waits_only_for_an_expected_worker(void **state) {
    (void)state;
    start_one_stream_on_the_first_of_two();
    coordinator_expect_worker(core, true);
    trace_leave(2);
    trace_leave(1);
    trace_pass(100 * NS_PER_S);
    EXPECT("job1 retried");
    coordinator_expect_worker(core, false);
    trace_pass(2 * NS_PER_S);
    EXPECT("job1 fails: no worker that can run this request is left in service");
}

static void a_moving_stream_runs_on_until_its_target_has_room(void **state) {
    (void)state;
    start_one_stream_on_the_first_of_two();
    trace_load(1, (struct member_load){.running = 1, .draining = true});
    trace_token(1, 1, 8);
    EXPECT("w2 book #2+7; job1 gets 8");
    trace_leave(2);
    trace_token(1, 1, 9);
    trace_join(3, POOL_DECODE);
    EXPECT("job1 gets 9; w3 book #3+7+8+9");
    trace_say(3, 3, NEWS_BOOKED, 0);
    trace_token(1, 1, 10);
    trace_say(1, 1, NEWS_HELD, 8);
    trace_say(3, 3, NEWS_STARTED, 8);
    EXPECT("w1 suspend #1; job1 gets 10; w3 resume #3+10 from w1:8; w1 cancel #1");
    assert_int_equal(coordinator_summarize(core).migrations, 1);
    assert_int_equal(coordinator_summarize(core).recoveries, 0);
}

static void a_draining_prefill_worker_hands_over_what_it_has_read(void **state) {
    (void)state;
    trace_join(1, POOL_PREFILL);
    trace_join(2, POOL_DECODE);
    trace_submit(1, trace_spec(5000));
    trace_say(2, 1, NEWS_BOOKED, 0);
    trace_say(1, 2, NEWS_STARTED, 0);
    trace_load(1, (struct member_load){.running = 1, .draining = true});
    trace_load(1, (struct member_load){.running = 1, .draining = true});
    trace_say(1, 2, NEWS_HELD, 3000);
    EXPECT("w2 book #1; w1 hold #2; w1 suspend #2; w2 resume #1 from w1:3000");
}

static void scores_come_once_whatever_the_attempts(void **state) {
    (void)state;
    static const struct scored_token items[8];
    trace_join(1, POOL_DECODE);
    trace_join(2, POOL_DECODE);
    struct job_spec spec = trace_spec(9);
    spec.score_prompt = true;
    trace_submit(1, spec);
    trace_hear(1, (struct news){NEWS_SCORES, .sequence = 1, .tokens = 1, .scores = {items, 3}});
    trace_leave(1);
    trace_hear(2, (struct news){NEWS_SCORES, .sequence = 2, .tokens = 1, .scores = {items, 2}});
    trace_hear(2, (struct news){NEWS_SCORES, .sequence = 2, .tokens = 3, .scores = {items, 6}});
    EXPECT("w1 run #1; job1 scores 1..3; job1 retried; w2 run #2; job1 scores 4..8");
}

static void a_group_counts_once_although_another_is_lost_between_its_ranks(void **state) {
    (void)state;
    const uint64_t groups[] = {7, 8, 7, 9};
    for (uint64_t worker = 1; worker <= 4; worker++) {
        struct member_hello hello = trace_hello(worker, POOL_DECODE);
        hello.group = groups[worker - 1];
        struct error error;
        assert_int_equal(coordinator_join(core, worker, "w", &hello, &error), STATUS_OK);
        trace_load(worker, (struct member_load){0});
        if (worker == 1) {
            trace_submit(1, trace_spec(5));
        }
        trace_leave(worker);
        assert_int_equal(strstr(trace_take(), "given up") != NULL, worker == 4);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TRACE_TEST(a_group_counts_once_although_another_is_lost_between_its_ranks),
        TRACE_TEST(a_silent_worker_is_left_and_its_late_tokens_are_ignored),
        TRACE_TEST(heartbeats_do_not_save_a_worker_whose_step_hangs),
        TRACE_TEST(our_own_freeze_is_held_against_nobody),
        TRACE_TEST(a_request_that_kills_workers_is_given_up),
        TRACE_TEST(a_stream_that_advances_outlives_many_workers),
        TRACE_TEST(a_failed_pull_is_redone_once_and_then_avoided),
        TRACE_TEST(a_fault_of_the_request_itself_is_not_retried),
        TRACE_TEST(a_stranded_request_waits_only_for_an_expected_worker),
        TRACE_TEST(a_moving_stream_runs_on_until_its_target_has_room),
        TRACE_TEST(a_draining_prefill_worker_hands_over_what_it_has_read),
        TRACE_TEST(scores_come_once_whatever_the_attempts),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
