// Times the hand-off of a 128K-token context of the full model between two processes: one state
// slot and its pages, whole and scattered. Each pull lands somewhere new, and is checked.
//
//   bench_transfer [POOL_GIB [staged]]
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/alloc.h"
#include "common/arith.h"
#include "common/clock.h"
#include "tests/net/peer.h"

#define SLOT_BYTES UINT64_C(43417600)
#define PAGE_BYTES UINT64_C(516096)
#define PAGES UINT64_C(2048)

enum {
    SCATTER_STRIDE = 37, // Odd, so that it visits every run.
    CHECK_STRIDE = 61,
    RELEASE_POLLS = 50,
    RELEASE_POLL_US = 100000,
};

static double to_ms(int64_t ns) {
    return (double)ns / NS_PER_MS;
}

static double free_gib(const struct peer *peer) {
    size_t free_bytes;
    size_t total_bytes;
    peer->device->memory(peer->device, &free_bytes, &total_bytes);
    return (double)free_bytes / (1 << 30);
}

static bool time_pull(const struct source *source, const struct peer *receiver, uint64_t run_pages,
                      uint64_t shift_bytes) {
    uint64_t first_byte = receiver->config.pools[1].bytes - PAGES * PAGE_BYTES;
    struct net_range *ranges = alloc_array(1 + PAGES, sizeof(*ranges));
    ranges[0] = (struct net_range){0, 0, SLOT_BYTES};
    for (uint64_t i = 0; i < PAGES; i++) {
        uint64_t run = i / run_pages * SCATTER_STRIDE % (PAGES / run_pages);
        uint64_t page = run * run_pages + i % run_pages;
        ranges[1 + i] = (struct net_range){1, first_byte + page * PAGE_BYTES, PAGE_BYTES};
    }
    const struct net_piece pieces[] = {
        {0, ranges[0]},
        {SLOT_BYTES, {1, shift_bytes, PAGES * PAGE_BYTES}},
    };
    size_t offer_bytes;
    uint8_t *offer = source_offer(source, ranges, 1 + PAGES, &offer_bytes);
    struct outcome outcome;
    outcome_start(&outcome, receiver, 0, offer, offer_bytes, pieces, COUNT_OF(pieces));
    bool right = outcome_wait(&outcome) == STATUS_OK &&
                 peer_holds(receiver, ranges[0], SOURCE_SEED, ranges[0]);
    for (uint64_t i = 0; right && i < PAGES; i += CHECK_STRIDE) {
        struct net_range page = {1, shift_bytes + i * PAGE_BYTES, PAGE_BYTES};
        right = peer_holds(receiver, page, SOURCE_SEED, ranges[1 + i]);
    }
    const struct net_result *result = &outcome.result;
    printf("runs of %4ju pages: %.2f GB in %7.2f ms, %6.1f GB/s, %s%s, %s%s\n",
           (uintmax_t)run_pages, (double)result->bytes / 1e9, to_ms(result->elapsed_ns),
           (double)result->bytes / (double)result->elapsed_ns, result->transport,
           result->staged ? " staged" : "", right ? "right" : "WRONG ", result->error.message);
    free(offer);
    free(ranges);
    return right;
}

static void time_prepare(const struct source *source, const struct peer *receiver) {
    size_t offer_bytes;
    uint8_t *offer = source_offer(source, NULL, 0, &offer_bytes);
    struct outcome outcome;
    net_prepare(receiver->net, offer, offer_bytes);
    outcome_start(&outcome, receiver, 0, offer, offer_bytes, NULL, 0);
    outcome_wait(&outcome);
    printf("connecting and mapping: %.2f ms\n", to_ms(outcome.result.elapsed_ns));
    free(offer);
    usleep(RELEASE_POLL_US); // A prefill would run now.
}

// A source's restart would find no room if we kept its pools mapped.
static void time_release(struct source *source, const struct peer *receiver, double pool_gib) {
    double before_gib = free_gib(receiver);
    int64_t start_ns = clock_now_ns();
    source_kill(source);
    for (int i = 0; i < RELEASE_POLLS && free_gib(receiver) < before_gib + pool_gib; i++) {
        usleep(RELEASE_POLL_US);
    }
    printf("%.1f GiB came free within %.0f ms of the source's death\n",
           free_gib(receiver) - before_gib, to_ms(clock_now_ns() - start_ns));
}

int main(int argc, char **argv) {
    source_main(argc, argv);
    setvbuf(stdout, NULL, _IOLBF, 0);
    uint64_t pool_gib = MAX(2, argc > 1 ? strtoull(argv[1], NULL, 10) : 0);
    struct peer_config config = {
        .always_stage = argc > 2 && strcmp(argv[2], "staged") == 0,
        .pool_bytes = {SLOT_BYTES, pool_gib << 30},
        .filled_bytes = PAGES * PAGE_BYTES,
    };
    struct source source = source_start(&config);
    struct peer receiver;
    config.filled_bytes = SLOT_BYTES;
    peer_open(&receiver, &config, RECEIVER_SEED);
    const struct net_report *report = net_report(receiver.net);
    for (int32_t i = 0; i < report->count; i++) {
        printf("%s\n", report->findings[i].text);
    }
    time_prepare(&source, &receiver);

    const uint64_t run_pages[] = {PAGES, PAGES, 16, 1};
    bool right = true;
    for (size_t i = 0; i < COUNT_OF(run_pages); i++) {
        right &= time_pull(&source, &receiver, run_pages[i], i * PAGE_BYTES);
    }
    if (receiver.device->kind == DEVICE_CUDA) {
        time_release(&source, &receiver, (double)pool_gib);
    }
    right &= source_stop(&source);
    peer_close(&receiver);
    return right ? EXIT_SUCCESS : EXIT_FAILURE;
}
