// Kimi Delta Attention, from the input projections to the gated, normed heads: short convolution,
// L2 norms, decay gate, delta rule, output norm and output gate.
#pragma once

#include "common/arith.h"
#include "kernels/ops/batch.h"
#include "kernels/ops/linear.h"

enum {
    KDA_HEAD_DIM = 128, // Also the rank of the two gates.
    KDA_CONV_TAPS = 4,
};

// A line of `projected` is q, k and v (heads * 128 each), f_a and g_a (128 each), then beta's
// logit for each head, padded to a multiple of 32.
#define KDA_PROJECTED_WIDTH(heads) ((3 * (heads) + 2) * KDA_HEAD_DIM + ROUND_UP(heads, 32))

// One layer's share of a state slot: float S[heads][key 128][value 128], then the last three
// inputs of the convolution, oldest first, as bf16 [3][q, k, v: 3 * heads * 128].
#define KDA_MATRIX_BYTES(heads) ((size_t)(heads)*KDA_HEAD_DIM * KDA_HEAD_DIM * sizeof(float))
#define KDA_HISTORY_BYTES(heads)                                                                   \
    ((size_t)(KDA_CONV_TAPS - 1) * 3 * (heads)*KDA_HEAD_DIM * sizeof(bf16))

struct kda_weights {
    const bf16 *conv;       // [3 * heads * 128][4]; the last tap meets the current token.
    const bf16 *decay_up;   // f_b: [heads * 128][128]
    const bf16 *gate_up;    // g_b: [heads * 128][128]
    const float *a_log;     // [heads]
    const float *dt_bias;   // [heads * 128]
    struct rms_norm o_norm; // [128]
};

struct kda_args {
    struct batch batch;
    int32_t heads;
    struct kda_weights weights;
    const bf16 *projected; // [token_count][KDA_PROJECTED_WIDTH(heads)]
    char *states;          // This layer's share of slot 0.
    size_t slot_bytes;     // From one slot to the next.
    bf16 *out;             // [token_count][heads * 128]
};
