// Pulls between two processes, on the GPU where there is one, by every route.
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <errno.h>
#include <limits.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/alloc.h"
#include "common/arith.h"
#include "common/clock.h"
#include "tests/net/peer.h"

#define MIB (UINT64_C(1) << 20)
#define SLOT_POOL_BYTES (5 * MIB + 48)
#define PAGE_POOL_BYTES (40 * MIB) // More than the staging holds.
#define PAGE_BYTES UINT64_C(4112)
#define SCATTERED_PIECES 300
#define PATIENT_NS (120 * NS_PER_S)
// Soft-RoCE runs under emulation, where connecting alone can take seconds.
#define IMPATIENT_NS ((route.transport == NET_RDMA ? 15 : 3) * NS_PER_S)
#define IDLE_WATCH_NS (200 * NS_PER_MS)

struct route {
    enum net_transport transport;
    bool source_stages;
    bool receiver_stages;
};

struct pair {
    struct peer_config source_config;
    struct source source;
    struct peer receiver;
    uint8_t *offer;
    size_t offer_bytes;
    bool may_renew; // A busy peer is to be stopped.
};

static struct route route;
static const struct net_range all_pages = {1, 0, PAGE_POOL_BYTES};

static void offer(struct pair *pair, const struct net_range *ranges, size_t count) {
    free(pair->offer);
    pair->offer = source_offer(&pair->source, ranges, count, &pair->offer_bytes);
}

static struct pair *open_pair(int64_t stall_ns) {
    struct pair *pair = alloc_array(1, sizeof(*pair));
    pair->source_config = (struct peer_config){
        .transport = route.transport,
        .always_stage = route.source_stages,
        .pool_bytes = {SLOT_POOL_BYTES, PAGE_POOL_BYTES},
    };
    pair->source = source_start(&pair->source_config);
    struct peer_config config = {
        .transport = route.transport,
        .always_stage = route.receiver_stages,
        .stall_ns = stall_ns,
        .pool_bytes = {2 * SLOT_POOL_BYTES, PAGE_POOL_BYTES + MIB},
    };
    peer_open(&pair->receiver, &config, RECEIVER_SEED);
    offer(pair, &all_pages, 1);
    return pair;
}

static void close_pair(struct pair *pair) {
    assert_true(source_stop(&pair->source));
    assert_true(pair->may_renew || pair->receiver.renewals == 0);
    peer_close(&pair->receiver);
    free(pair->offer);
    free(pair);
}

static void start(struct outcome *outcome, struct pair *pair, uint64_t id, struct net_range to) {
    struct net_piece piece = {to.offset, to};
    outcome_start(outcome, &pair->receiver, id, pair->offer, pair->offer_bytes, &piece, 1);
}

static void expect_success(struct outcome *outcome) {
    if (outcome_wait(outcome) != STATUS_OK) {
        fail_msg("%s", outcome->result.error.message);
    }
}

static void expect_pulled(struct pair *pair, struct net_range range) {
    struct outcome outcome;
    start(&outcome, pair, 0, range);
    expect_success(&outcome);
    assert_true(peer_holds(&pair->receiver, range, SOURCE_SEED, range));
}

static bool is_untouched(const struct pair *pair, struct net_range range) {
    return peer_holds(&pair->receiver, range, RECEIVER_SEED, range);
}

// Only CUDA IPC lets a receiver read a source that has died.
static bool outlives_source(const struct outcome *outcome) {
    return strcmp(outcome->result.transport, "cuda_ipc") == 0;
}

static void expect_route(const struct pair *pair, const struct net_result *result) {
    bool asked_to_stage = route.source_stages || route.receiver_stages;
    if (pair->receiver.device->kind == DEVICE_CPU || asked_to_stage) {
        assert_int_equal(result->staged, asked_to_stage);
    }
    const char *local =
        pair->receiver.device->kind == DEVICE_CUDA && !result->staged ? "cuda_ipc" : "shm";
    const char *names[] = {[NET_AUTO] = local, [NET_RDMA] = "rdma", [NET_TCP] = "tcp"};
    assert_string_equal(result->transport, names[route.transport]);
}

static void scattered_pages_land_in_pools_of_another_size(void **state) {
    (void)state;
    enum {
        PAGES = 700,
        SKIPPED = 3, // The receiver already has these.
    };
    struct pair *pair = open_pair(PATIENT_NS);
    struct net_range ranges[1 + PAGES] = {{0, 16, SLOT_POOL_BYTES - 16}};
    struct net_piece pieces[1 + PAGES - SKIPPED] = {{0, {0, SLOT_POOL_BYTES, ranges[0].bytes}}};
    for (uint64_t i = 0; i < PAGES; i++) {
        // Runs of five at the source; runs of three at the receiver, with a page between.
        ranges[1 + i] =
            (struct net_range){1, (i / 5 * 37 % 140 * 5 + i % 5) * PAGE_BYTES, PAGE_BYTES};
        if (i >= SKIPPED) {
            pieces[1 + i - SKIPPED] = (struct net_piece){ranges[0].bytes + i * PAGE_BYTES,
                                                         {1, (i + i / 3) * PAGE_BYTES, PAGE_BYTES}};
        }
    }
    offer(pair, ranges, COUNT_OF(ranges));
    struct outcome outcome;
    outcome_start(&outcome, &pair->receiver, 0, pair->offer, pair->offer_bytes, pieces,
                  COUNT_OF(pieces));
    expect_success(&outcome);

    expect_route(pair, &outcome.result);
    assert_int_equal(outcome.result.bytes, ranges[0].bytes + (PAGES - SKIPPED) * PAGE_BYTES);
    assert_true(peer_holds(&pair->receiver, pieces[0].to, SOURCE_SEED, ranges[0]));
    assert_true(is_untouched(pair, (struct net_range){0, 0, SLOT_POOL_BYTES}));
    assert_true(is_untouched(pair, (struct net_range){0, 2 * SLOT_POOL_BYTES - 16, 16}));
    assert_true(is_untouched(pair, (struct net_range){1, 0, SKIPPED * PAGE_BYTES}));
    for (uint64_t i = SKIPPED; i < PAGES; i++) {
        assert_true(
            peer_holds(&pair->receiver, pieces[1 + i - SKIPPED].to, SOURCE_SEED, ranges[1 + i]));
        assert_true(
            is_untouched(pair, (struct net_range){1, (i / 3 * 4 + 3) * PAGE_BYTES, PAGE_BYTES}));
    }
    close_pair(pair);
}

static void concurrent_pulls_each_end_once_whether_cancelled_or_not(void **state) {
    (void)state;
    enum {
        PULLS = 20
    };
    struct pair *pair = open_pair(PATIENT_NS);
    net_prepare(pair->receiver.net, pair->offer, pair->offer_bytes);
    struct outcome outcomes[PULLS];
    const uint64_t bytes = PAGE_POOL_BYTES / PULLS;
    for (uint64_t i = 0; i < PULLS; i++) {
        start(&outcomes[i], pair, i, (struct net_range){1, i * bytes, bytes});
        if (i % 3 == 2) {
            net_cancel(pair->receiver.net, i);
        }
    }
    for (uint64_t i = 0; i < PULLS; i++) {
        struct net_range range = {1, i * bytes, bytes};
        if (outcome_wait(&outcomes[i]) == STATUS_OK) {
            assert_true(peer_holds(&pair->receiver, range, SOURCE_SEED, range));
        } else {
            assert_int_equal(outcomes[i].result.error.status, STATUS_CANCELLED);
            assert_int_equal(i % 3, 2);
        }
    }
    expect_pulled(pair, all_pages);
    close_pair(pair);
    for (int i = 0; i < PULLS; i++) {
        assert_int_equal(outcomes[i].completions, 1);
    }
}

static void a_dead_source_fails_the_pull_and_its_successor_serves(void **state) {
    (void)state;
    struct pair *pair = open_pair(IMPATIENT_NS);
    expect_pulled(pair, (struct net_range){1, 0, PAGE_BYTES});
    source_kill(&pair->source);
    struct outcome outcomes[2]; // Over the old link, and over one that cannot be made.
    for (size_t i = 0; i < COUNT_OF(outcomes); i++) {
        start(&outcomes[i], pair, i, all_pages);
        enum status status = outcome_wait(&outcomes[i]);
        assert_true(status == STATUS_UNAVAILABLE || status == STATUS_DEADLINE_EXCEEDED ||
                    outlives_source(&outcomes[i]));
    }
    pair->source = source_start(&pair->source_config);
    offer(pair, &all_pages, 1);
    expect_pulled(pair, (struct net_range){1, MIB, MIB});
    close_pair(pair);
    assert_int_equal(outcomes[0].completions, 1);
    assert_int_equal(outcomes[1].completions, 1);
}

// Some transports read a frozen process; the others must give up, and write nothing once it thaws.
static void a_frozen_source_leaves_no_late_write(void **state) {
    (void)state;
    struct pair *pair = open_pair(IMPATIENT_NS);
    struct net_range first = {1, 0, PAGE_BYTES};
    struct net_range rest = {1, MIB, PAGE_POOL_BYTES - MIB};
    expect_pulled(pair, first);
    source_freeze(&pair->source);
    struct outcome outcome;
    start(&outcome, pair, 1, rest);
    enum status status = outcome_wait(&outcome);
    kill(pair->source.pid, SIGCONT);
    if (status == STATUS_OK) {
        assert_false(outcome.result.staged);
        assert_true(peer_holds(&pair->receiver, rest, SOURCE_SEED, rest));
    } else {
        assert_int_equal(status, STATUS_DEADLINE_EXCEEDED);
        for (int i = 0; i < 10; i++) {
            expect_pulled(pair, (struct net_range){1, 0, MIB});
        }
        assert_true(is_untouched(pair, rest));
    }
    close_pair(pair);
    assert_int_equal(outcome.completions, 1);
}

static int64_t processor_time_ns(void) {
    struct timespec used;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
    return used.tv_sec * NS_PER_S + used.tv_nsec;
}

static void expect_idle(void) {
    for (int attempt = 0; attempt < 20; attempt++) {
        int64_t before_ns = processor_time_ns();
        usleep(IDLE_WATCH_NS / NS_PER_US);
        if (processor_time_ns() - before_ns < IDLE_WATCH_NS / 50) {
            return;
        }
    }
    fail_msg("the progress thread does not sleep");
}

// A pull may fail only if the address that it was given has been replaced.
static void turn_the_tables(struct pair *pair) {
    pair->may_renew = route.transport == NET_AUTO;
    size_t bytes;
    uint8_t *own = net_offer(pair->receiver.net, &all_pages, 1, &bytes);
    while (source_start_pulling(&pair->source, own, bytes, all_pages) != STATUS_OK) {
        uint8_t *failed = own;
        size_t failed_bytes = bytes;
        own = net_offer(pair->receiver.net, &all_pages, 1, &bytes);
        assert_memory_not_equal(own, failed, MIN(bytes, failed_bytes));
        free(failed);
    }
    free(own);
}

// Where they stage, each of these readers goes with chunks on loan.
static void readers_that_freeze_and_die_leave_a_source_idle_and_serving(void **state) {
    (void)state;
    struct pair *pair = open_pair(IMPATIENT_NS);
    pair->source_config.stall_ns = IMPATIENT_NS;
    expect_pulled(pair, (struct net_range){1, 0, PAGE_BYTES});
    for (int i = 0; i < (route.source_stages ? 6 : 2); i++) {
        turn_the_tables(pair);
        source_freeze(&pair->source);
        expect_idle();
        source_kill(&pair->source);
        pair->source = source_start(&pair->source_config);
    }
    expect_idle();
    close_pair(pair);
}

static int count_shared_mappings(void) {
    FILE *maps = fopen("/proc/self/maps", "r");
    assert_non_null(maps);
    char line[PATH_MAX];
    int count = 0;
    while (fgets(line, sizeof(line), maps) != NULL) {
        count += strstr(line, "/SYSV") != NULL || strstr(line, "/dev/shm/") != NULL;
    }
    fclose(maps);
    return count;
}

// It dies with all that we can send it unread: answers to its gets, and gets of our own.
static void kill_a_busy_peer(struct pair *pair) {
    turn_the_tables(pair);
    source_freeze(&pair->source);
    struct net_piece pieces[SCATTERED_PIECES];
    for (uint64_t i = 0; i < COUNT_OF(pieces); i++) {
        pieces[i] = (struct net_piece){2 * i * PAGE_BYTES, {0, i * PAGE_BYTES, PAGE_BYTES}};
    }
    struct outcome outcome;
    outcome_start(&outcome, &pair->receiver, 1, pair->offer, pair->offer_bytes, pieces,
                  COUNT_OF(pieces));
    expect_idle();
    source_kill(&pair->source);
    outcome_wait(&outcome);
}

static void a_dead_peer_s_shared_memory_is_unmapped(void **state) {
    (void)state;
    struct pair *pair = open_pair(PATIENT_NS);
    int alone = count_shared_mappings();
    struct outcome outcome;
    start(&outcome, pair, 0, (struct net_range){1, 0, PAGE_BYTES});
    expect_success(&outcome);
    if (strcmp(outcome.result.transport, "shm") == 0 && !outcome.result.staged) {
        assert_true(count_shared_mappings() > alone);
        kill_a_busy_peer(pair);
        int64_t deadline_ns = clock_now_ns() + PATIENT_NS;
        while (count_shared_mappings() > alone && clock_now_ns() < deadline_ns) {
            usleep(IDLE_WATCH_NS / NS_PER_US);
        }
        assert_int_equal(count_shared_mappings(), alone);
    }
    close_pair(pair);
}

struct halt {
    sem_t begun;
    sem_t lifted;
};

static void halt_the_net(void *context, uint64_t pull_id, const struct net_result *result) {
    (void)pull_id;
    (void)result;
    struct halt *halt = context;
    sem_post(&halt->begun);
    sem_wait(&halt->lifted);
}

// The receiver wakes to a pull from a peer, whose own link to it has timed out unanswered.
static void a_link_may_cross_one_that_was_given_up(void **state) {
    (void)state;
    struct pair *pair = open_pair(IMPATIENT_NS);
    struct peer_config config = pair->source_config;
    config.stall_ns = IMPATIENT_NS;
    struct peer other;
    peer_open(&other, &config, SOURCE_SEED);
    struct net_piece piece = {0, {1, 0, PAGE_BYTES}};
    struct halt halt;
    sem_init(&halt.begun, 0, 0);
    sem_init(&halt.lifted, 0, 0);
    net_pull(pair->receiver.net, 0, pair->offer, pair->offer_bytes, &piece, 1, halt_the_net, &halt);
    sem_wait(&halt.begun);

    size_t bytes;
    uint8_t *own = net_offer(pair->receiver.net, &all_pages, 1, &bytes);
    struct outcome unanswered;
    outcome_start(&unanswered, &other, 0, own, bytes, &piece, 1);
    bool needs_no_answer = route.transport == NET_RDMA && !route.source_stages;
    assert_int_equal(outcome_wait(&unanswered),
                     needs_no_answer ? STATUS_OK : STATUS_DEADLINE_EXCEEDED);
    free(own);

    free(pair->offer);
    pair->offer = net_offer(other.net, &all_pages, 1, &pair->offer_bytes);
    struct outcome crossing;
    start(&crossing, pair, 1, piece.to);
    sem_post(&halt.lifted);
    outcome_wait(&crossing); // UCX may pair it with the closed link, which fails it.
    expect_pulled(pair, (struct net_range){1, MIB, PAGE_BYTES});
    peer_close(&other);
    close_pair(pair);
}

static void closing_ends_the_pulls_that_remain(void **state) {
    (void)state;
    struct pair *pair = open_pair(IMPATIENT_NS);
    expect_pulled(pair, (struct net_range){1, 0, PAGE_BYTES});
    source_freeze(&pair->source);
    struct outcome outcome;
    start(&outcome, pair, 1, all_pages);
    net_close(pair->receiver.net);
    pair->receiver.net = NULL;
    assert_int_equal(outcome.completions, 1);
    source_kill(&pair->source);
    close_pair(pair);
}

static void a_damaged_offer_is_refused(void **state) {
    (void)state;
    struct pair *pair = open_pair(PATIENT_NS);
    pair->offer[pair->offer_bytes / 2] ^= 1;
    struct outcome outcome;
    net_prepare(pair->receiver.net, pair->offer, pair->offer_bytes);
    start(&outcome, pair, 1, all_pages);
    assert_int_equal(outcome_wait(&outcome), STATUS_INVALID_ARGUMENT);
    assert_true(is_untouched(pair, all_pages));
    close_pair(pair);
}

// As a container's profile may. It holds for this process and its children from here on.
static int forbid_reading_other_processes(void **state) {
    (void)state;
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 1, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_writev, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {COUNT_OF(filter), filter};
    return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
           prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program);
}

// Arguments pick the routes that start with the first, and the tests that match the second. "rdma"
// needs a device, and runs only when named.
int main(int argc, char **argv) {
    source_main(argc, argv);
    if (argc > 2) {
        cmocka_set_test_filter(argv[2]);
    }
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(scattered_pages_land_in_pools_of_another_size),
        cmocka_unit_test(concurrent_pulls_each_end_once_whether_cancelled_or_not),
        cmocka_unit_test(a_damaged_offer_is_refused),
        cmocka_unit_test(a_dead_source_fails_the_pull_and_its_successor_serves),
        cmocka_unit_test(a_frozen_source_leaves_no_late_write),
        cmocka_unit_test(readers_that_freeze_and_die_leave_a_source_idle_and_serving),
        cmocka_unit_test(a_dead_peer_s_shared_memory_is_unmapped),
        cmocka_unit_test(a_link_may_cross_one_that_was_given_up),
        cmocka_unit_test(closing_ends_the_pulls_that_remain),
    };
    const struct {
        const char *name;
        struct route route;
        size_t test_count;
        CMFixtureFunction setup;
    } groups[] = {
        {"direct", {NET_AUTO, false, false}, COUNT_OF(tests), NULL},
        {"staged", {NET_AUTO, true, true}, COUNT_OF(tests), NULL},
        {"source-staged", {NET_AUTO, true, false}, 1, NULL},
        {"receiver-staged", {NET_AUTO, false, true}, 1, NULL},
        {"tcp", {NET_TCP, false, false}, COUNT_OF(tests), NULL},
        {"tcp-staged", {NET_TCP, true, true}, 1, NULL},
        {"rdma", {NET_RDMA, false, false}, COUNT_OF(tests), NULL},
        {"rdma-staged", {NET_RDMA, true, true}, COUNT_OF(tests), NULL},
        {"confined", {NET_AUTO, false, false}, 1, forbid_reading_other_processes},
    };
    int failures = 0;
    for (size_t i = 0; i < COUNT_OF(groups); i++) {
        route = groups[i].route;
        if (argc > 1 ? strncmp(groups[i].name, argv[1], strlen(argv[1])) == 0
                     : route.transport != NET_RDMA) {
            print_message("Route: %s\n", groups[i].name);
            failures += _cmocka_run_group_tests(groups[i].name, tests, groups[i].test_count,
                                                groups[i].setup, NULL);
        }
    }
    return failures > 0;
}
