#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "common/arith.h"
#include "daemon/serve/layout.h"

static const double WHOLE = 98e9;
static const struct devices one = {true, 1, 150e9};
static const struct devices two = {true, 2, 150e9};
static const struct devices eight = {true, 8, 150e9};
static const struct devices laptop = {false, 1, 4e9};

static void pools_fit_the_devices(void **state) {
    (void)state;
    const struct {
        const struct devices *devices;
        double weight_bytes;
        int32_t ranks[2];
        int32_t given[2];
        int32_t fitted[2];
    } cases[] = {
        {&one, WHOLE, {1, 1}, {-1, -1}, {0, 1}},  {&one, 30e9, {1, 1}, {-1, -1}, {1, 1}},
        {&laptop, 1e7, {1, 1}, {-1, -1}, {1, 1}}, {&eight, WHOLE, {1, 1}, {-1, -1}, {4, 4}},
        {&eight, WHOLE, {1, 1}, {0, -1}, {0, 8}}, {&eight, WHOLE, {1, 1}, {-1, 6}, {2, 6}},
        {&eight, WHOLE, {1, 1}, {-1, 8}, {0, 8}}, {&one, 30e9, {1, 1}, {2, -1}, {2, 1}},
        {&eight, 51e9, {2, 2}, {-1, -1}, {2, 2}}, {&eight, 16e9, {8, 8}, {-1, -1}, {0, 1}},
        {&eight, 51e9, {2, 4}, {-1, -1}, {2, 1}}, {&two, 51e9, {2, 2}, {-1, -1}, {0, 1}},
        {&one, 51e9, {2, 2}, {-1, -1}, {0, 1}},   {&laptop, 1e7, {3, 3}, {-1, -1}, {1, 1}},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct layout layout = {
            {cases[i].given[0], cases[i].ranks[0], cases[i].weight_bytes, false},
            {cases[i].given[1], cases[i].ranks[1], cases[i].weight_bytes, false}};
        struct error error;
        assert_int_equal(layout_fit(&layout, cases[i].devices, 0.9, &error), STATUS_OK);
        assert_int_equal(layout.prefill.replicas, cases[i].fitted[0]);
        assert_int_equal(layout.decode.replicas, cases[i].fitted[1]);
    }
}

static void a_pipeline_that_is_asked_for_is_started(void **state) {
    (void)state;
    const int32_t stages_and_decoders[][2] = {{4, 4}, {7, 1}, {8, 1}};
    for (size_t i = 0; i < COUNT_OF(stages_and_decoders); i++) {
        struct layout layout = {{-1, stages_and_decoders[i][0], 30e9, true}, {-1, 1, WHOLE, false}};
        struct error error;
        assert_int_equal(layout_fit(&layout, &eight, 0.9, &error), STATUS_OK);
        assert_int_equal(layout.prefill.replicas, 1);
        assert_int_equal(layout.decode.replicas, stages_and_decoders[i][1]);
    }
}

static void two_copies_that_cannot_fit_are_refused(void **state) {
    (void)state;
    struct error error;
    assert_int_equal(
        layout_fit(&(struct layout){{1, 1, WHOLE, false}, {1, 1, WHOLE, false}}, &one, 0.9, &error),
        STATUS_RESOURCE_EXHAUSTED);
}

static void only_workers_on_one_gpu_share_it(void **state) {
    (void)state;
    const struct layout layout = {{1, 1, 30e9, false}, {2, 1, 30e9, false}};
    for (int32_t worker = 0; worker < 3; worker++) {
        assert_int_equal(layout_device(&two, worker), worker == 1);
        assert_int_equal(layout_sharers(&layout, &two, worker), worker == 1 ? 1 : 2);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(pools_fit_the_devices),
        cmocka_unit_test(a_pipeline_that_is_asked_for_is_started),
        cmocka_unit_test(two_copies_that_cannot_fit_are_refused),
        cmocka_unit_test(only_workers_on_one_gpu_share_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
