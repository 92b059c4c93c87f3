#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "common/alloc.h"
#include "common/arith.h"
#include "worker/net/offer.h"

#define GIB (UINT64_C(1) << 30)

static const struct identity worker = {
    .id = 7,
    .flags = OFFER_DIRECT,
    .address = {"address", 7},
    .regions = {[0] = {GIB, 1000, {"slots", 5}},
                [1] = {16 * GIB, 16 * GIB, {"pages", 5}},
                [REGION_STAGING] = {2 * GIB, 4096, {"staging", 7}}},
};

static const struct net_range ranges[] = {
    {0, 900, 100}, {1, 5 * GIB, 64}, {1, 5 * GIB + 64, 64}, {1, 9, 0}, {1, 0, 64},
};

static enum status match(const struct net_piece *pieces, size_t piece_count,
                         struct segment **segments, size_t *segment_count) {
    size_t bytes;
    uint8_t *data = offer_encode(&worker, ranges, COUNT_OF(ranges), &bytes);
    struct offer offer;
    struct error error;
    assert_int_equal(offer_parse(data, bytes, &offer, &error), STATUS_OK);
    assert_int_equal(offer.span_count, 3);
    assert_memory_equal(offer.source.regions[1].key.data, "pages", 5);
    enum status status =
        offer_match(&offer, &worker, pieces, piece_count, segments, segment_count, &error);
    free(data);
    return status;
}

static void pieces_join_only_where_both_sides_are_adjacent(void **state) {
    (void)state;
    const struct net_piece pieces[] = {
        {100, {1, 9 * GIB, 64}},
        {164, {1, 9 * GIB + 64, 128}},
        {10, {0, 0, 20}},
        {30, {0, 21, 20}},
    };
    const struct segment expected[] = {
        {{1, 5 * GIB, 128}, 1, 9 * GIB},
        {{1, 0, 64}, 1, 9 * GIB + 128},
        {{0, 910, 20}, 0, 0},
        {{0, 930, 20}, 0, 21},
    };
    struct segment *segments;
    size_t count;
    assert_int_equal(match(pieces, COUNT_OF(pieces), &segments, &count), STATUS_OK);
    assert_int_equal(count, COUNT_OF(expected));
    for (size_t i = 0; i < COUNT_OF(expected); i++) {
        assert_memory_equal(&segments[i].from, &expected[i].from, sizeof(struct span));
        assert_int_equal(segments[i].to_pool, expected[i].to_pool);
        assert_int_equal(segments[i].to_offset, expected[i].to_offset);
    }
    free(segments);
}

static void pieces_outside_either_side_are_refused(void **state) {
    (void)state;
    const struct net_piece pieces[] = {
        {292, {0, 0, 1}}, {UINT64_MAX, {0, 0, 2}},     {0, {0, 999, 2}}, {0, {0, UINT64_MAX, 2}},
        {0, {2, 0, 1}},   {0, {REGION_STAGING, 0, 1}}, {0, {-1, 0, 1}},
    };
    for (size_t i = 0; i < COUNT_OF(pieces); i++) {
        struct segment *segments;
        size_t count;
        assert_int_equal(match(&pieces[i], 1, &segments, &count), STATUS_INVALID_ARGUMENT);
    }
}

static void every_cut_and_every_changed_byte_is_refused(void **state) {
    (void)state;
    size_t bytes;
    uint8_t *data = offer_encode(&worker, ranges, COUNT_OF(ranges), &bytes);
    struct offer offer;
    struct error error;
    for (size_t i = 0; i < bytes; i++) {
        assert_int_equal(offer_parse(data, i, &offer, &error), STATUS_INVALID_ARGUMENT);
        data[i] ^= 0x10;
        assert_int_equal(offer_parse(data, bytes, &offer, &error), STATUS_INVALID_ARGUMENT);
        data[i] ^= 0x10;
    }
    free(data);
}

static void a_right_checksum_does_not_let_a_range_leave_its_pool(void **state) {
    (void)state;
    size_t bytes;
    uint8_t *original = offer_encode(&worker, ranges, COUNT_OF(ranges), &bytes);
    size_t refused = 0;
    for (size_t i = sizeof(uint64_t); i < bytes; i++) {
        uint8_t *data = alloc_copy(original, bytes, 1);
        data[i] = UINT8_MAX;
        uint64_t checksum = XXH3_64bits(data + sizeof(checksum), bytes - sizeof(checksum));
        memcpy(data, &checksum, sizeof(checksum));
        struct offer offer = {0};
        struct error error;
        bool accepted = offer_parse(data, bytes, &offer, &error) == STATUS_OK;
        refused += !accepted;
        for (size_t k = 0; accepted && k < offer.span_count; k++) {
            struct span span;
            memcpy(&span, offer.spans + k * sizeof(span), sizeof(span));
            assert_in_range(span.pool, 0, NET_MAX_POOLS - 1);
            assert_true((unsigned __int128)span.offset + span.bytes <=
                        offer.source.regions[span.pool].bytes);
        }
        free(data);
    }
    assert_in_range(refused, 1, bytes - sizeof(uint64_t) - 1);
    free(original);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(pieces_join_only_where_both_sides_are_adjacent),
        cmocka_unit_test(pieces_outside_either_side_are_refused),
        cmocka_unit_test(every_cut_and_every_changed_byte_is_refused),
        cmocka_unit_test(a_right_checksum_does_not_let_a_range_leave_its_pool),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
