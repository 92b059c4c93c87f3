// bfloat16 on the host: the top half of a float.
#pragma once

#include <stdint.h>
#include <string.h>

typedef uint16_t bf16;

static inline __attribute__((always_inline)) float bf16_to_float(bf16 value) {
    uint32_t bits = (uint32_t)value << 16;
    float result;
    memcpy(&result, &bits, sizeof result);
    return result;
}

// Rounds to the nearest, ties to even. NaN stays NaN.
static inline __attribute__((always_inline)) bf16 bf16_from_float(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    uint32_t rounded = bits + 0x7fff + ((bits >> 16) & 1);
    return (bf16)((bits & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : rounded >> 16);
}
