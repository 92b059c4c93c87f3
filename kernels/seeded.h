// Hashing and seeded noise, which must come out the same on both back ends.
#pragma once

#include <math.h>
#include <stdint.h>

#ifdef __CUDACC__
#define BOTH_SIDES __host__ __device__ inline
#else
#define BOTH_SIDES static inline __attribute__((always_inline))
#endif

#define GOLDEN_GAMMA UINT64_C(0x9e3779b97f4a7c15)

// The SplitMix64 finaliser: one to one, and every input bit reaches every output bit.
BOTH_SIDES uint64_t mix_bits(uint64_t bits) {
    bits = (bits ^ (bits >> 30)) * UINT64_C(0xbf58476d1ce4e5b9);
    bits = (bits ^ (bits >> 27)) * UINT64_C(0x94d049bb133111eb);
    return bits ^ (bits >> 31);
}

// Word `index` of the stream that `seed` names. Nearby seeds give unrelated streams.
BOTH_SIDES uint64_t seeded_bits(uint64_t seed, uint64_t index) {
    return mix_bits(mix_bits(seed + GOLDEN_GAMMA) + index * GOLDEN_GAMMA);
}

// One to one in each half, so any change within 8 bytes changes the result.
BOTH_SIDES uint64_t digest_block(uint64_t low, uint64_t high, uint64_t offset) {
    return mix_bits(mix_bits(low + (offset + 1) * GOLDEN_GAMMA) ^ high);
}

// A seeded word gives four weights, 16 bits each.
BOTH_SIDES float seeded_weight(uint64_t bits, unsigned quarter, float mean, float spread) {
    float unit = ((float)(uint16_t)(bits >> (16 * quarter)) - 32767.5F) * 0x1p-15F;
    return fmaf(unit, spread, mean);
}

// The largest of logit + noise is a draw from the softmax. The uniform value is finest near 0,
// where the large noise that picks rare tokens comes from.
BOTH_SIDES float gumbel_noise(uint64_t bits) {
    float uniform = fminf((float)(bits | 1) * 0x1p-64F, 0x1.fffffep-1F);
#ifdef __CUDA_ARCH__
    // The fast logarithm has no relative accuracy near 1, where a short series has.
    float series = uniform * (1 + uniform * (0.5F + uniform * (1 / 3.0F + uniform * 0.25F)));
    return -__logf(uniform < 0x1p-5F ? series : -__logf(1 - uniform));
#else
    return -logf(-log1pf(-uniform));
#endif
}
