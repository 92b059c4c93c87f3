// What the files of the mixture of experts share. A few tokens take one fused kernel (moe_few.cu).
// More are sorted by expert (moe_route.cu), multiplied (moe_grouped.cu) and summed (moe.cu).
#pragma once

#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/queue.cuh"

constexpr int MOE_MAX_EXPERTS = 1024;
constexpr int CHUNK_TOKENS = 160;
constexpr int CHUNK_STEP = 16;

// One expert of one token.
struct moe_pick {
    int32_t expert;
    int32_t rank; // Among that expert's tokens. It varies from run to run; no result depends on it.
    float weight;
};

// Up to CHUNK_TOKENS tokens of one expert.
struct alignas(16) moe_chunk {
    int32_t expert;
    int32_t first_rank;
    int32_t first_line;
    int32_t count;
};

struct moe_progress {
    uint32_t blocks_routed;
    uint32_t tiles_taken;
    uint32_t chunk_count;
};

// Every pick has a line, and an expert's lines are consecutive. Shared experts count as picks.
struct moe_scratch {
    bf16 *normed;         // [tokens][hidden]
    float *logits;        // [tokens][experts]
    moe_pick *picks;      // [tokens][experts_per_token + shared]
    int32_t *counts;      // [experts + shared]
    int32_t *first_lines; // [experts + shared]
    int32_t *tokens;      // [experts + shared][tokens], by rank.
    moe_chunk *chunks;
    uint32_t *tiles_done; // [chunk], of gate and up.
    moe_progress *progress;
    bf16 *activations; // [line][width]
    bf16 *outputs;     // [line][hidden]
};

size_t moe_few_scratch_bytes(const moe_shape &shape);
// Returns false, with nothing enqueued, if the batch or the shape is too large for that kernel.
bool moe_few(struct queue *queue, const moe_args &args);
void moe_route(struct queue *queue, const moe_args &args, const moe_scratch &scratch);
void moe_grouped(struct queue *queue, const moe_args &args, const moe_scratch &scratch);

DEVICE_INLINE bool is_padding(const batch &batch, int token) {
    return token < batch.decode_rows && batch.rows[token].count == 0;
}

DEVICE_INLINE float sum_of_squares(float4 x) {
    return x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w;
}

DEVICE_INLINE uint2 apply_norm(float4 x, float factor, uint2 gains) {
    float2 low = unpack_bf16(gains.x);
    float2 high = unpack_bf16(gains.y);
    return {pack_bf16(x.x * factor * low.x, x.y * factor * low.y),
            pack_bf16(x.z * factor * high.x, x.w * factor * high.y)};
}

// Flushing subnormals spares the scaling that __expf and __fdividef wrap around these instructions.
DEVICE_INLINE float swiglu(float gate, float up) {
    float decay;
    float share;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(decay) : "f"(gate * float(-M_LOG2E)));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(share) : "f"(1 + decay));
    return gate * share * up;
}

// Orders like the float, with NaN lowest, and is never 0.
DEVICE_INLINE uint32_t ordered_key(float value) {
    uint32_t bits = __float_as_uint(value);
    return isnan(value) ? 1 : bits ^ (int32_t(bits) < 0 ? 0xffffffff : 0x80000000);
}

// A warp chooses one token's experts. Entry i of a lane belongs to expert 32 i + lane. Returns a
// bit for each entry that was chosen, and turns the scores into weights.
template <int ENTRIES>
DEVICE_INLINE uint32_t choose_experts(const moe_shape &shape, float (&scores)[ENTRIES],
                                      const float (&biases)[ENTRIES]) {
    constexpr float RENORMALIZE_EPSILON = 1e-20F;
    int lane = threadIdx.x % WARP;
    uint32_t keys[ENTRIES];
#pragma unroll
    for (int i = 0; i < ENTRIES; i++) {
        keys[i] = i * WARP + lane < shape.experts ? ordered_key(scores[i] + biases[i]) : 0;
    }
    uint32_t chosen = 0;
    for (int pick = 0; pick < shape.experts_per_token; pick++) {
        uint32_t best_key = keys[0];
        uint32_t best = lane;
#pragma unroll
        for (int i = 1; i < ENTRIES; i++) {
            best = keys[i] > best_key ? i * WARP + lane : best;
            best_key = max(best_key, keys[i]);
        }
        bool leads = best_key == __reduce_max_sync(ALL_LANES, best_key);
        uint32_t winner = __reduce_min_sync(ALL_LANES, leads ? best : UINT32_MAX);
#pragma unroll
        for (int i = 0; i < ENTRIES; i++) {
            keys[i] = winner == i * WARP + lane ? 0 : keys[i];
        }
        chosen |= uint32_t(winner == best) << (best / WARP);
    }
    float total = 0;
#pragma unroll
    for (int i = 0; i < ENTRIES; i++) {
        total += (chosen >> i & 1) != 0 ? scores[i] : 0;
    }
    float divisor = shape.renormalize ? warp_sum(total) + RENORMALIZE_EPSILON : 1;
    float factor = shape.routed_scale / divisor;
#pragma unroll
    for (int i = 0; i < ENTRIES; i++) {
        scores[i] *= factor;
    }
    return chosen;
}

// Bytes 2 HALF and 2 HALF + 1 of `packed`, from E4M3 to bf16, exactly. Hopper has no instruction
// for it: the bits are moved into place, and a product with 2^120 corrects the exponent's bias.
template <int HALF>
DEVICE_INLINE uint32_t widen_fp8(uint32_t packed) {
    constexpr uint32_t SIGN_EXTEND = HALF == 0 ? 0x9180 : 0xb3a2;
    constexpr uint32_t TWO_TO_120 = 0x7b807b80;
    uint32_t pair;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(packed), "n"(SIGN_EXTEND));
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(pair) : "r"(pair << 4 & 0x87f087f0), "r"(TWO_TO_120));
    return pair;
}

DEVICE_INLINE uint32_t load_acquire(const uint32_t *word) {
    uint32_t value;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
    return value;
}

DEVICE_INLINE void add_release(uint32_t *word, uint32_t value) {
    asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(word), "r"(value) : "memory");
}

// A place in a ring of stages, with the parity of its barriers' current phase.
struct ring_cursor {
    int stage = 0;
    uint32_t parity = 0;

    DEVICE_INLINE void advance(int stages) {
        if (++stage == stages) {
            stage = 0;
            parity ^= 1;
        }
    }
};
