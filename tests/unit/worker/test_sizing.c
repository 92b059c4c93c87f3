#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "common/arith.h"
#include "worker/model/sizing.h"

enum {
    MILLION = 1 << 20
};

static const struct state_layout PUBLISHED = {.slot_bytes = 43417600, .page_bytes = 2064384};
static const struct capacity WANTED = {.lanes = 256, .context_tokens = MILLION};

static void check_plan(const struct state_layout *layout, uint64_t bytes, bool fixed) {
    struct capacity capacity = WANTED;
    struct error error;
    int32_t least_pages = 1 + (fixed ? MILLION / PAGE_TOKENS : 1);
    bool possible = bytes >= 2 * layout->slot_bytes + least_pages * layout->page_bytes;
    assert_int_equal(sizing_device(layout, bytes, fixed, &capacity, &error) == STATUS_OK, possible);
    if (possible) {
        assert_true(sizing_bytes(layout, capacity.size) <= bytes);
        assert_in_range(capacity.lanes, 1, MIN(WANTED.lanes, capacity.size.slots - 1));
        assert_in_range(capacity.context_tokens, fixed ? MILLION : PAGE_TOKENS, MILLION);
        assert_true(capacity.size.pages > CEIL_DIV(capacity.context_tokens, PAGE_TOKENS));
    }
    struct tier_size host = sizing_host(layout, bytes, MILLION);
    assert_true(sizing_bytes(layout, host) <= bytes);
}

static void any_budget_that_can_hold_a_sequence_does_and_is_never_overdrawn(void **state) {
    (void)state;
    const struct state_layout layouts[] = {
        PUBLISHED, {.slot_bytes = PUBLISHED.slot_bytes}, {.page_bytes = PUBLISHED.page_bytes}};
    for (size_t i = 0; i < COUNT_OF(layouts); i++) {
        for (uint64_t bytes = 0; bytes < UINT64_C(1) << 40; bytes += 1 + bytes / 200) {
            check_plan(&layouts[i], bytes, false);
            check_plan(&layouts[i], bytes, true);
        }
    }
}

static void the_published_model_gets_its_whole_context_before_more_slots(void **state) {
    (void)state;
    const struct {
        double gigabytes;
        int32_t lanes;
    } cases[] = {{10, 34}, {20, 229}, {30, 256}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct capacity capacity = WANTED;
        struct error error;
        assert_int_equal(sizing_device(&PUBLISHED, (uint64_t)(cases[i].gigabytes * 1e9), false,
                                       &capacity, &error),
                         STATUS_OK);
        assert_int_equal(capacity.context_tokens, MILLION);
        assert_int_equal(capacity.lanes, cases[i].lanes);
    }
}

static void
the_default_host_tier_holds_its_whole_context_where_the_host_can_spare_it(void **state) {
    (void)state;
    const uint64_t gib = UINT64_C(1) << 30;
    struct tier_size size = sizing_host(&PUBLISHED, sizing_host_default_bytes(128 * gib), MILLION);
    assert_true(size.pages > MILLION / PAGE_TOKENS);
    assert_int_equal(sizing_host_default_bytes(16 * gib), 2 * gib);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_budget_that_can_hold_a_sequence_does_and_is_never_overdrawn),
        cmocka_unit_test(the_published_model_gets_its_whole_context_before_more_slots),
        cmocka_unit_test(the_default_host_tier_holds_its_whole_context_where_the_host_can_spare_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
