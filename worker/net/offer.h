// The bytes that tell a receiver how to reach a source and what to read there, and the matching
// of a receiver's pieces against them. No UCX calls.
#pragma once

#include "worker/net/net.h"

enum {
    // The pools come first, under their own indices.
    REGION_STAGING = NET_MAX_POOLS,
    REGION_COUNT,
};

enum offer_flag {
    OFFER_ON_GPU = 1 << 0,     // The pools are GPU memory.
    OFFER_DIRECT = 1 << 1,     // UCX knows the pools, so gets may read them.
    OFFER_GPU_DIRECT = 1 << 2, // The RDMA port can reach them on the GPU.
};

struct blob {
    const void *data;
    uint64_t bytes;
};

struct offer_region {
    uint64_t base;
    uint64_t bytes; // 0 where there is no such region.
    struct blob key;
};

// A source. The blobs are borrowed.
struct identity {
    uint64_t id; // Random, so that a restarted worker is a new peer.
    uint64_t flags;
    struct blob address;
    struct offer_region regions[REGION_COUNT];
};

// A range as it travels.
struct span {
    uint64_t pool;
    uint64_t offset;
    uint64_t bytes;
};

// Points into the bytes that it was parsed from.
struct offer {
    struct identity source;
    size_t span_count;
    const uint8_t *spans; // Not aligned.
};

// Bytes that are contiguous on both sides.
struct segment {
    struct span from;
    int32_t to_pool;
    uint64_t to_offset;
};

bool span_fits(const struct span *span, const struct identity *owner);

uint8_t *offer_encode(const struct identity *source, const struct net_range *ranges,
                      size_t range_count, size_t *offer_bytes);

// UCX trusts the addresses and keys that it is given, so a checksum covers them.
enum status offer_parse(const uint8_t *data, size_t bytes, struct offer *offer,
                        struct error *error);

// Cuts the pieces where the offer's ranges end, and joins what is adjacent on both sides. Release
// the segments with free().
enum status offer_match(const struct offer *offer, const struct identity *receiver,
                        const struct net_piece *pieces, size_t piece_count,
                        struct segment **segments, size_t *segment_count, struct error *error);
