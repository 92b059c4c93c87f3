// Large fleets under one coordinator, while workers are killed and drained. It also prints the
// processor time that the coordinator's core takes, which means something only in a build with no
// sanitizer.
#include <stdio.h>

#include "common/flags.h"
#include "common/log.h"
#include "tests/sim/front.h"
#include "tests/sim/scenario.h"

enum {
    PREFILL_SHARE = 4,
    LONG_PROMPT_TOKENS = 8500, // Long enough for its pages to be prefetched.
};

static const int64_t SPAN_NS = NS_PER_S;

static int64_t worker_count = 256;
static int64_t requests_per_worker = 4;
static int64_t output_tokens = 40;

struct fleet {
    struct world *world;
    struct front *front;
    struct client **clients;
    int32_t client_count;
};

// About the real model's pace on one GPU.
static struct node_config config_of(int32_t number) {
    struct node_config config = script_config();
    config.role = number % PREFILL_SHARE == 0 ? DELTAD__WORKER__ROLE__ROLE_PREFILL
                                              : DELTAD__WORKER__ROLE__ROLE_DECODE;
    config.lanes = 64;
    config.slots = 144;
    config.pages = 400;
    config.context_tokens = 16384;
    config.reserve_tokens = 256;
    config.step_ns = 10 * NS_PER_MS;
    config.budget_ns = 50 * NS_PER_MS;
    config.spoils = false;
    return config;
}

static void arrive(void *argument) {
    struct fleet *fleet = argument;
    struct world *world = fleet->world;
    int32_t index = fleet->client_count++;
    int32_t length =
        index % 256 == 0 ? LONG_PROMPT_TOKENS : (int32_t)world_between(world, 100, 1500);
    int32_t *prompt = world_alloc(world, length, sizeof *prompt);
    for (int32_t i = 0; i < length; i++) {
        prompt[i] = (int32_t)(world_mix(index / 2, i) % ORACLE_POISON);
    }
    struct ask ask = {prompt, length, 1, .max_tokens = (int32_t)output_tokens, .seed = index};
    fleet->clients[index] = client_start(fleet->front, ask);
}

static void strike(void *argument) {
    struct fleet *fleet = argument;
    struct world *world = fleet->world;
    struct node *node = node_find(world, (int32_t)world_between(world, 1, worker_count));
    if (node != NULL && world_chance(world, 500)) {
        node_kill(node);
    } else if (node != NULL) {
        node_drain(node, 10 * NS_PER_S);
    }
}

static void run_fleet(struct fleet *fleet, int32_t requests) {
    struct world *world = fleet->world;
    for (int32_t i = 0; i < requests; i++) {
        world_after(world, world_between(world, 0, SPAN_NS), NULL, arrive, fleet);
    }
    for (int32_t i = 0; i < worker_count / 16; i++) {
        world_after(world, world_between(world, 0, SPAN_NS), NULL, strike, fleet);
    }
    world_run(world, SPAN_NS);
    int64_t end_ns = world->now_ns + 100 * NS_PER_S;
    for (int32_t i = 0; i < fleet->client_count; i++) {
        while (fleet->clients[i]->outcome == OUTCOME_OPEN && world->now_ns < end_ns) {
            world_run(world, NS_PER_S / 10);
        }
    }
    world_run(world, NS_PER_S);
}

static void every_stream_is_whole_and_every_worker_has_a_share(void **state) {
    (void)state;
    int32_t requests = (int32_t)(worker_count * requests_per_worker);
    struct world *world = world_create(1);
    struct fleet fleet = {world, .clients = world_alloc(world, requests, sizeof(struct client *))};
    for (int32_t number = 1; number <= worker_count; number++) {
        struct node_config config = config_of(number);
        node_start(world, number, &config);
    }
    fleet.front = front_start(world, (struct front_config){(int32_t)worker_count, 512, true});
    world_run(world, NS_PER_S / 10);
    assert_int_equal(front_in_service(fleet.front), worker_count);
    run_fleet(&fleet, requests);

    assert_string_equal(world->violation, "");
    for (int32_t i = 0; i < requests; i++) {
        assert_int_equal(fleet.clients[i]->outcome, OUTCOME_WHOLE);
    }
    struct front_counts counts = front_counts(fleet.front);
    front_kill(fleet.front);
    for (int32_t number = 1; number <= worker_count; number++) {
        struct node *node = node_find(world, number);
        if (node != NULL) {
            assert_true(node_is_idle(node));
            assert_true(node_counts(node)->computed_tokens > 0);
            node_kill(node);
        }
    }
    printf("%lld workers, %d requests, %lld tokens, %lld batches: %.0f ms in the coordinator, %.2f "
           "us a token\n",
           (long long)worker_count, requests, (long long)counts.tokens, (long long)counts.batches,
           (double)counts.busy_ns / NS_PER_MS,
           (double)counts.busy_ns / NS_PER_US / (double)counts.tokens);
    assert_true(counts.migrations > 0 && counts.recoveries > 0 && counts.prefetches > 0);
    world_destroy(world);
}

int main(int argc, char **argv) {
    const struct flag flags[] = {
        {"workers", "N", "One in four prefills.", .integer = &worker_count, .least = 256,
         .most = 4096},
        {"requests", "N", "For each worker, within one second.", .integer = &requests_per_worker,
         .least = 4, .most = 64},
        {"tokens", "N", "In each answer.", .integer = &output_tokens, .least = 40, .most = 4096},
    };
    const struct command command = {"sim_fleet [options]", "Simulates a large fleet.", flags,
                                    .flag_count = COUNT_OF(flags)};
    struct error error;
    if (flags_parse(&command, &argc, argv, &error) != STATUS_OK) {
        log_error("%s", error.message);
        return 1;
    }
    log_configure("sim", LOG_ERROR, LOG_TEXT);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_stream_is_whole_and_every_worker_has_a_share),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
