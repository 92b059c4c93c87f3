// Portable vector code, and the scalar functions that several operations share.
#pragma once

#include <math.h>

#include "kernels/ops/linear.h"

// Sanitizers make the innermost loops over ten times slower, too slow for long prompts in tests.
#define UNSANITIZED __attribute__((no_sanitize("address", "undefined")))

// Compiles a function twice, and picks at load time: one binary runs on any x86-64.
// The picking would run before ThreadSanitizer has started.
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define VECTORISED UNSANITIZED __attribute__((target_clones("arch=x86-64-v3", "default")))
#else
#define VECTORISED UNSANITIZED
#endif

// For helpers of such functions, which must be compiled as part of each clone.
#define VECTOR_HELPER static inline UNSANITIZED __attribute__((always_inline))

// Keeps small arrays of vectors in registers.
#define UNROLLED _Pragma("GCC unroll 8")

enum {
    LANES = 8
};

// It may be loaded from and stored to any float array.
typedef float floats __attribute__((vector_size(LANES * sizeof(float)), aligned(4), may_alias));

static inline float sigmoid(float x) {
    return 1.0F / (1.0F + expf(-x));
}

static inline float silu(float x) {
    return x * sigmoid(x);
}

static inline float round_to_bf16(float x) {
    return bf16_to_float(bf16_from_float(x));
}

static inline void widen(const bf16 *in, size_t count, float *out) {
    for (size_t i = 0; i < count; i++) {
        out[i] = bf16_to_float(in[i]);
    }
}

static inline void narrow(const float *in, size_t count, bf16 *out) {
    for (size_t i = 0; i < count; i++) {
        out[i] = bf16_from_float(in[i]);
    }
}

static inline float sum_of_squares(const float *x, size_t count) {
    double sum = 0;
    for (size_t i = 0; i < count; i++) {
        sum += (double)x[i] * x[i];
    }
    return (float)sum;
}

// The result is rounded to bf16 and kept as float. `out` may be `in`.
static inline void normalize(struct rms_norm norm, const float *in, size_t count, float *out) {
    float scale = 1.0F / sqrtf(sum_of_squares(in, count) / (float)count + norm.epsilon);
    for (size_t i = 0; i < count; i++) {
        out[i] = round_to_bf16(bf16_to_float(norm.gain[i]) * (in[i] * scale));
    }
}
