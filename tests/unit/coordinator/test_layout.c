#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "common/arith.h"
#include "daemon/serve/layout.h"

static const struct devices one_tight = {true, 1, 150e9, 98e9};
static const struct devices one_roomy = {true, 1, 150e9, 30e9};
static const struct devices eight = {true, 8, 150e9, 98e9};
static const struct devices laptop = {false, 1, 4e9, 1e7};

static void pools_fit_the_devices(void **state) {
    (void)state;
    static const struct {
        const struct devices *devices;
        struct layout given;
        struct layout fitted;
    } cases[] = {
        {&one_tight, {-1, -1}, {0, 1}}, {&one_roomy, {-1, -1}, {1, 1}}, {&laptop, {-1, -1}, {1, 1}},
        {&eight, {-1, -1}, {4, 4}},     {&eight, {0, -1}, {0, 8}},      {&eight, {-1, 6}, {2, 6}},
        {&eight, {-1, 8}, {0, 8}},      {&one_roomy, {2, -1}, {2, 1}},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct layout layout = cases[i].given;
        struct error error;
        assert_int_equal(layout_fit(&layout, cases[i].devices, 0.9, &error), STATUS_OK);
        assert_int_equal(layout.prefill, cases[i].fitted.prefill);
        assert_int_equal(layout.decode, cases[i].fitted.decode);
    }
}

static void two_copies_that_cannot_fit_are_refused(void **state) {
    (void)state;
    struct error error;
    assert_int_equal(layout_fit(&(struct layout){1, 1}, &one_tight, 0.9, &error),
                     STATUS_RESOURCE_EXHAUSTED);
}

static void only_workers_on_one_gpu_share_it(void **state) {
    (void)state;
    const struct devices two = {true, 2, 150e9, 30e9};
    const struct layout layout = {1, 2};
    for (int32_t worker = 0; worker < 3; worker++) {
        assert_int_equal(layout_device(&two, worker), worker == 1);
        assert_int_equal(layout_sharers(&layout, &two, worker), worker == 1 ? 1 : 2);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(pools_fit_the_devices),
        cmocka_unit_test(two_copies_that_cannot_fit_are_refused),
        cmocka_unit_test(only_workers_on_one_gpu_share_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
