// Operations on plain memory: the digest that guards moved state, and seeded weights.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "kernels/bf16.h"

// A piece of a longer message, so that the digest does not depend on how pages are scattered.
struct digest_piece {
    const void *data; // 16-byte aligned.
    uint64_t bytes;   // A multiple of 16.
    uint64_t offset;  // Of this piece in the message; a multiple of 16.
};

// *digest += a hash of each 16 bytes with its offset in the message. Both back ends give the same
// value. It detects damage; it is not cryptographic.
struct digest_args {
    int32_t piece_count;
    const struct digest_piece *pieces; // Device memory.
    uint64_t *digest;
};

// out[i] = mean + spread * u, with u uniform in (-1, 1) and fixed by (seed, i) on both back ends.
struct randomize_args {
    uint64_t seed;
    float mean;
    float spread;
    size_t count;
    bf16 *out;
};
