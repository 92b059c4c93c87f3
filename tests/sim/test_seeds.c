// Random clusters under random faults. `sim_seeds --first SEED --count 1 --trace` replays one.
#include <stdio.h>

#include "common/flags.h"
#include "common/log.h"
#include "tests/sim/scenario.h"
#include "tests/sim/trial.h"

enum {
    USUAL_SEEDS = 2000
};

static int64_t first_seed = 1;
static int64_t seed_count = USUAL_SEEDS;
static bool tracing;

static struct trial_totals run_seeds(struct trial_options options) {
    struct trial_totals totals = {0};
    int failures = 0;
    for (int64_t seed = first_seed; seed < first_seed + seed_count; seed++) {
        struct error error;
        options.seed = seed;
        options.tracing = tracing;
        if (!trial_run(options, &totals, &error)) {
            printf("%s\n", error.message);
            failures++;
        }
    }
    const struct {
        const char *name;
        int64_t count;
    } reached[] = {
        {"whole requests", totals.whole},
        {"failed with NaN", totals.poisoned},
        {"crowded out by kept contexts", totals.crowded_out},
        {"abandoned", totals.abandoned},
        {"tokens", totals.fronts.tokens},
        {"transfers", totals.fronts.transfers},
        {"digest failures", totals.fronts.digest_failures},
        {"migrations", totals.fronts.migrations},
        {"recoveries", totals.fronts.recoveries},
        {"offloads", totals.nodes.offloads},
        {"reloads", totals.nodes.reloads},
        {"overlapped rows", totals.nodes.overlapped_rows},
    };
    for (size_t i = 0; i < COUNT_OF(reached); i++) {
        printf("%10lld %s\n", (long long)reached[i].count, reached[i].name);
        assert_true(reached[i].count > 0 || seed_count < USUAL_SEEDS);
    }
    printf("%10lld given up after three lost workers\n", (long long)totals.given_up);
    assert_int_equal(failures, 0);
    return totals;
}

static void every_request_ends_rightly_and_memory_comes_back(void **state) {
    (void)state;
    run_seeds((struct trial_options){0});
}

static void the_same_holds_for_groups(void **state) {
    (void)state;
    struct node_counts counts = run_seeds((struct trial_options){.groups = true}).nodes;
    printf("%10lld empty steps\n%10lld drained groups\n", (long long)counts.empty_steps,
           (long long)counts.group_drains);
    assert_true((counts.empty_steps > 0 && counts.group_drains > 0) || seed_count < USUAL_SEEDS);
}

static void the_same_holds_for_pipelines(void **state) {
    (void)state;
    struct node_counts counts =
        run_seeds((struct trial_options){.groups = true, .pipelines = true}).nodes;
    printf("%10lld steps behind two or more\n", (long long)counts.deep_steps);
    assert_true(counts.deep_steps > 0 || seed_count < USUAL_SEEDS);
}

static void a_seed_repeats_exactly(void **state) {
    (void)state;
    struct trial_totals totals[2] = {{0}};
    struct error error;
    for (uint64_t i = 0; i < 40; i++) {
        trial_run((struct trial_options){.seed = i / 2}, &totals[i % 2], &error);
    }
    assert_memory_equal(&totals[0], &totals[1], sizeof totals[0]);
}

// No get is altered in these trials, so only a source that reuses its memory can do the damage.
static void it_notices_when_the_confirmation_is_taken_out(void **state) {
    (void)state;
    struct trial_totals totals = {0};
    struct error error = {0};
    uint64_t seed = 1;
    while (seed <= USUAL_SEEDS &&
           trial_run((struct trial_options){seed, .skip_confirmation = true}, &totals, &error)) {
        seed++;
    }
    printf("%s\n", error.message);
    assert_non_null(strstr(error.message, "a wrong token"));
    assert_true(trial_run((struct trial_options){.seed = seed}, &totals, &error));
}

int main(int argc, char **argv) {
    const struct flag flags[] = {
        {"first", "SEED", "The first seed.", .integer = &first_seed, .most = 1e15},
        {"count", "N", "How many seeds.", .integer = &seed_count, .least = 1, .most = 1e9},
        {"trace", NULL, "Print every message and fault.", .toggle = &tracing},
    };
    const struct command command = {"sim_seeds [options]", "Runs the simulator.", flags,
                                    .flag_count = COUNT_OF(flags)};
    struct error error;
    if (flags_parse(&command, &argc, argv, &error) != STATUS_OK) {
        log_error("%s", error.message);
        return 1;
    }
    log_configure("sim", LOG_ERROR, LOG_TEXT);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_request_ends_rightly_and_memory_comes_back),
        cmocka_unit_test(the_same_holds_for_groups),
        cmocka_unit_test(the_same_holds_for_pipelines),
        cmocka_unit_test(a_seed_repeats_exactly),
        cmocka_unit_test(it_notices_when_the_confirmation_is_taken_out),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
