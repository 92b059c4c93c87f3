// FP8 weights.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "kernels/bf16.h"

#define FP8_MAX 448.0F

// A matrix of E4M3 numbers, none of them NaN. A row stands for its values times its scale.
struct fp8_matrix {
    const uint8_t *values;
    const float *scales; // [rows]
};

// A row's scale takes its largest magnitude to FP8_MAX, and its values are rounded to the nearest,
// ties to even. A row that is not finite gets a scale that is not. Both back ends give the same
// values.
struct quantize_args {
    size_t rows;
    int32_t columns; // A multiple of 16.
    const bf16 *in;
    uint8_t *values;
    float *scales;
};

// Exact, also in bf16.
static inline float fp8_to_float(uint8_t value) {
    int32_t exponent = value >> 3 & 15;
    int32_t significand = (value & 7) + (exponent > 0 ? 8 : 0);
    float magnitude = (float)(significand << (exponent > 0 ? exponent - 1 : 0)) * 0x1p-9F;
    return (value & 0x80) != 0 ? -magnitude : magnitude;
}
