#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "common/arith.h"
#include "daemon/plan/forecast.h"
#include "tests/rig/published.h"

enum {
    K = 1024,
    MILLION = K * K,
};

static struct model_config config;
static struct state_layout layout;

static int set_up(void **state) {
    (void)state;
    config = published_config(27);
    state_layout_init(&layout, &config, 0);
    return 0;
}

static struct scenario h200s(int32_t gpus, int32_t prompt_tokens, int32_t output_tokens,
                             int32_t concurrency) {
    struct replica replica = {.config = &config,
                              .layout = &layout,
                              .gpu = cost_h200,
                              .link_bytes_per_s = 50e9,
                              .ranks = 1};
    return (struct scenario){replica, gpus, 0.9, prompt_tokens, output_tokens, concurrency};
}

static void assert_near(double predicted, double expected, double tolerance) {
    print_message("%10.4g predicted, %10.4g expected\n", predicted, expected);
    assert_true(fabs(predicted / expected - 1) <= tolerance);
}

// Milliseconds on an H200. The model's rates come from these, so this guards its arithmetic.
static void steps_are_within_a_tenth_of_measurements(void **state) {
    (void)state;
    const struct {
        double (*cost_s)(const struct replica *, struct step_work);
        bool fp8;
        struct step_work work;
        double ms;
    } cases[] = {
        {cost_kda_s, false, {1, 1, 8 * K, 0}, 0.264},
        {cost_kda_s, false, {1, 256, 1, 0}, 0.275},
        {cost_mla_s, false, {1, 1, 8 * K, 0}, 1.17},
        {cost_mla_s, false, {1, 1, 128 * K, 0}, 254},
        {cost_mla_s, false, {1, 1, 1, MILLION}, 0.271},
        {cost_moe_s, false, {1, 1, 1, 0}, 0.0329},
        {cost_moe_s, false, {1, 16, 1, 0}, 0.332},
        {cost_moe_s, false, {1, 64, 1, 0}, 0.700},
        {cost_moe_s, false, {1, 256, 1, 0}, 0.834},
        {cost_moe_s, false, {1, 1, 2 * K, 0}, 0.980},
        {cost_moe_s, false, {1, 1, 8 * K, 0}, 1.76},
        {cost_moe_s, true, {1, 1, 1, 0}, 0.0217},
        {cost_moe_s, true, {1, 64, 1, 0}, 0.398},
        {cost_moe_s, true, {1, 1, 8 * K, 0}, 1.81},
        {cost_step_s, false, {1, 1, 1, 4 * K}, 1.74},
        {cost_step_s, false, {1, 1, 1, 128 * K}, 2.03},
        {cost_step_s, false, {1, 1, 1, MILLION}, 3.68},
        {cost_step_s, false, {1, 4, 1, K}, 3.93},
        {cost_step_s, false, {1, 8, 1, 4 * K}, 6.65},
        {cost_step_s, false, {1, 5, 1, MILLION}, 13.7},
        {cost_step_s, false, {1, 64, 1, 8 * K}, 21.8},
    };
    struct replica replica = h200s(1, 1, 1, 1).replica;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        replica.fp8_experts = cases[i].fp8;
        assert_near(cases[i].cost_s(&replica, cases[i].work) * 1e3, cases[i].ms, 0.1);
    }
}

static void first_tokens_are_within_a_tenth_of_measurements(void **state) {
    (void)state;
    const int32_t cases[][2] = {{8 * K, 91}, {32 * K, 433}, {128 * K, 2855}, {MILLION - K, 114600}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct scenario scenario = h200s(1, cases[i][0], 1, 1);
        assert_near(forecast_best(&scenario, FAMILY_REPLICAS).first_token_s * 1e3, cases[i][1],
                    0.1);
    }
}

// Output tokens a second, from deltactl bench against one H200. No constant was fitted to these.
static void throughput_is_within_a_tenth_of_measurements(void **state) {
    (void)state;
    const int32_t cases[][2] = {{1, 512},   {4, 889},    {16, 1370},
                                {64, 2433}, {128, 3464}, {256, 4694}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct scenario scenario = h200s(1, K, 128, cases[i][0]);
        assert_near(forecast_best(&scenario, FAMILY_REPLICAS).tokens_per_s, cases[i][1], 0.1);
    }
}

// Milliseconds in FP8. No constant was fitted to them.
static void an_h100_is_within_a_tenth_of_measurements(void **state) {
    (void)state;
    struct scenario h100 = h200s(1, 8 * K, 1, 1);
    h100.replica.gpu = cost_h100;
    h100.replica.fp8_experts = true;
    assert_near(forecast_best(&h100, FAMILY_REPLICAS).first_token_s * 1e3, 93.0, 0.1);
    assert_near(cost_step_s(&h100.replica, (struct step_work){1, 1, 1, 4 * K}) * 1e3, 1.80, 0.1);
}

static void an_h100_needs_fp8_or_a_group(void **state) {
    (void)state;
    struct scenario scenario = h200s(1, MILLION - K, K, 1);
    struct fit fit = forecast_fit(&scenario, 1);
    assert_near(fit.weight_bytes, 98e9, 0.01);
    assert_int_equal(fit.context_tokens, MILLION);

    scenario.replica.gpu = cost_h100;
    assert_int_equal(forecast_fit(&scenario, 1).context_tokens, 0);
    for (int family = 0; family < FAMILY_COUNT; family++) {
        assert_true(forecast_best(&scenario, family).tokens_per_s == 0);
    }
    scenario.gpus = 2;
    assert_near(forecast_fit(&scenario, 2).weight_bytes, 51e9, 0.01);
    assert_int_equal(forecast_best(&scenario, FAMILY_GROUPS).decode.ranks, 2);

    scenario.replica.fp8_experts = true;
    fit = forecast_fit(&scenario, 1);
    assert_near(fit.weight_bytes, 51e9, 0.01);
    assert_int_equal(fit.sequences, 1);
}

static void a_small_cache_cuts_the_context(void **state) {
    (void)state;
    struct scenario scenario = h200s(1, MILLION - K, K, 1);
    scenario.memory_share = 0.72;
    struct fit fit = forecast_fit(&scenario, 1);
    assert_in_range(fit.context_tokens, 128 * K, fit.cache_bytes / layout.token_bytes);
    assert_int_equal(fit.sequences, 0);
}

static void requests_that_do_not_fit_wait(void **state) {
    (void)state;
    struct scenario scenario = h200s(1, 128 * K, K, 1);
    scenario.concurrency = forecast_fit(&scenario, 1).sequences;
    struct forecast full = forecast_best(&scenario, FAMILY_REPLICAS);
    scenario.concurrency *= 3;
    struct forecast crowded = forecast_best(&scenario, FAMILY_REPLICAS);
    assert_near(crowded.tokens_per_s, full.tokens_per_s, 1e-9);
    assert_near(crowded.request_s, 3 * full.request_s, 1e-9);
}

static bool groups_win(const struct scenario *scenario) {
    struct forecast groups = forecast_best(scenario, FAMILY_GROUPS);
    struct forecast replicas = forecast_best(scenario, FAMILY_REPLICAS);
    return forecast_beats(&groups, &replicas);
}

static void groups_win_only_with_batches_and_a_fast_link(void **state) {
    (void)state;
    struct scenario scenario = h200s(8, K, K, 512);
    assert_true(groups_win(&scenario));
    scenario.replica.link_bytes_per_s = 10e9 / 8;
    assert_false(groups_win(&scenario));
    scenario = h200s(8, K, K, 1);
    assert_false(groups_win(&scenario));
    scenario = h200s(8, 128 * K, 16, 512);
    assert_false(groups_win(&scenario));
}

static void a_split_follows_the_work_and_spares_decoding_its_pauses(void **state) {
    (void)state;
    struct scenario reading = h200s(8, 64 * K, 64, 128);
    struct scenario writing = h200s(8, K, 4 * K, 128);
    struct forecast split = forecast_best(&reading, FAMILY_SPLIT);
    assert_int_equal(split.prefill.replicas, 7);
    assert_true(split.pause_s < forecast_best(&reading, FAMILY_REPLICAS).pause_s / 4);
    assert_int_equal(forecast_best(&writing, FAMILY_SPLIT).decode.replicas, 7);

    // One client gains nothing, and pays for the hand-off.
    writing.concurrency = 1;
    double hand_off_s = (double)(layout.slot_bytes + K * layout.token_bytes) / 50e9;
    assert_near(forecast_best(&writing, FAMILY_SPLIT).request_s -
                    forecast_best(&writing, FAMILY_REPLICAS).request_s,
                hand_off_s, 0.01);
}

// Six MLA layers attend, so stages can be no more than six times as fast.
static void stages_speed_up_only_long_prompts(void **state) {
    (void)state;
    struct scenario scenario = h200s(8, MILLION - K, K, 1);
    double lone_s = forecast_best(&scenario, FAMILY_REPLICAS).first_token_s;
    struct forecast staged = forecast_best(&scenario, FAMILY_STAGES);
    assert_int_equal(staged.prefill.stages, 7);
    assert_true(staged.first_token_s > lone_s / 6 && staged.first_token_s < lone_s / 5);

    scenario.prompt_tokens = 4 * K; // One chunk.
    assert_true(forecast_best(&scenario, FAMILY_STAGES).first_token_s >
                forecast_best(&scenario, FAMILY_REPLICAS).first_token_s);
}

static void no_layout_has_more_workers_than_gpus(void **state) {
    (void)state;
    for (int32_t gpus = 1; gpus <= 11; gpus += 2) {
        struct scenario scenario = h200s(gpus, 8 * K, 256, 40 * gpus);
        for (int family = 0; family < FAMILY_COUNT; family++) {
            struct forecast best = forecast_best(&scenario, family);
            assert_in_range(best.prefill.replicas * MAX(best.prefill.ranks, best.prefill.stages) +
                                best.decode.replicas * best.decode.ranks,
                            gpus > 1 || family == FAMILY_REPLICAS, gpus);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(steps_are_within_a_tenth_of_measurements),
        cmocka_unit_test(first_tokens_are_within_a_tenth_of_measurements),
        cmocka_unit_test(throughput_is_within_a_tenth_of_measurements),
        cmocka_unit_test(an_h100_is_within_a_tenth_of_measurements),
        cmocka_unit_test(an_h100_needs_fp8_or_a_group),
        cmocka_unit_test(a_small_cache_cuts_the_context),
        cmocka_unit_test(requests_that_do_not_fit_wait),
        cmocka_unit_test(groups_win_only_with_batches_and_a_fast_link),
        cmocka_unit_test(a_split_follows_the_work_and_spares_decoding_its_pauses),
        cmocka_unit_test(stages_speed_up_only_long_prompts),
        cmocka_unit_test(no_layout_has_more_workers_than_gpus),
    };
    return cmocka_run_group_tests(tests, set_up, NULL);
}
