// Conversions between E4M3 and wider types.
#pragma once

#include "kernels/cuda/ptx.cuh"

constexpr uint32_t TWO_TO_120 = 0x7b807b80; // Twice, in bf16.

// Bytes LOW and HIGH of `packed`, from E4M3 to bf16, exactly. Hopper has no instruction for it: the
// bits are moved into place, and a product with 2^120 corrects the exponent's bias. That product
// may carry a scale too.
template <int LOW, int HIGH>
DEVICE_INLINE uint32_t widen_fp8_bytes(uint32_t packed, uint32_t factors) {
    constexpr uint32_t SIGN_EXTEND = 0x8080 | LOW * 0x11 | HIGH * 0x1100;
    uint32_t pair;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(packed), "n"(SIGN_EXTEND));
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(pair) : "r"(pair << 4 & 0x87f087f0), "r"(factors));
    return pair;
}

template <int HALF>
DEVICE_INLINE uint32_t widen_fp8(uint32_t packed, uint32_t factors = TWO_TO_120) {
    return widen_fp8_bytes<2 * HALF, 2 * HALF + 1>(packed, factors);
}

// Two bytes, rounded to the nearest.
DEVICE_INLINE uint32_t narrow_fp8(float low, float high) {
    uint16_t pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
}
