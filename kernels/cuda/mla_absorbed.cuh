// The absorbed form, in three kernels whose launches depend only on the number of rows:
//   mla_absorb.cu   turns each head's query into a 576-wide one;
//   mla_decode.cu   appends, and attends over the cache, cut evenly among its blocks;
//   mla_combine.cu  merges each row's partial results and expands them into values.
// Each loads its weights or its first tiles while the kernels before it still run.
#pragma once

#include "kernels/cuda/mla.cuh"

constexpr int HEAD_GROUP = 32;         // Heads that one block attends for.
constexpr int DECODE_TILE = 64;        // Cached tokens that it takes at a time.
constexpr int MAX_DECODE_BLOCKS = 144; // Hopper has no more multiprocessors.
constexpr int GROUP_WARPS = WARPGROUP / WARP;

// A block's result for a row goes in slot `block + row`, which no other pair has, since both
// ascend together. Heads are padded to whole groups; those added hold anything.
struct absorbed_work {
    bool appended; // See mla_absorbed().
    int blocks;
    int padded_heads;
    bf16 *queries;  // [rows][head groups][9 panels][HEAD_GROUP][PANEL], swizzled.
    bf16 *partials; // [slots][padded_heads][512], not yet divided; see mla_decode.cu for the order.
    float2 *softmax; // [slots][padded_heads]: the largest score, and the sum of weights.
};

void mla_absorb(struct queue *queue, const mla_args &args, const absorbed_work &work);
void mla_decode(struct queue *queue, const mla_args &args, const absorbed_work &work);
void mla_combine(struct queue *queue, const mla_args &args, const absorbed_work &work);

struct larger {
    DEVICE_INLINE float operator()(float a, float b) const {
        return fmaxf(a, b);
    }
};

struct sum {
    DEVICE_INLINE float operator()(float a, float b) const {
        return a + b;
    }
};

// Transposes two pairs of bf16. Volatile, so that it stays ahead of a wait that follows.
DEVICE_INLINE void interleave(uint32_t &lows, uint32_t &highs, uint32_t first, uint32_t second) {
    asm volatile("prmt.b32 %0, %1, %2, 0x5410;" : "=r"(lows) : "r"(first), "r"(second));
    asm volatile("prmt.b32 %0, %1, %2, 0x7632;" : "=r"(highs) : "r"(first), "r"(second));
}

// The rows' work laid end to end. A row takes one unit for changing rows, which costs about as
// much as a tile, and then one for each tile. Block b takes the b-th run of `share` units.
struct split {
    int start[MAX_BATCH_ROWS + 1]; // Each row's first unit, then the total.
    int warp_units[GROUP_WARPS];
};

// Called by a whole block, whose first warpgroup does the work. Returns the share.
DEVICE_INLINE int split_rows(split &split, const batch &batch, int blocks) {
    constexpr int ROWS = MAX_BATCH_ROWS / WARPGROUP;
    int lane = threadIdx.x % WARP;
    int warp = threadIdx.x / WARP;
    int ends[ROWS];
    int own = 0;
#pragma unroll
    for (int i = 0; i < ROWS; i++) {
        int row = threadIdx.x * ROWS + i;
        if (row < batch.row_count) {
            int units = batch.rows[row].position / DECODE_TILE + 2;
            own += batch.rows[row].count > 0 ? units : 0;
        }
        ends[i] = own;
    }
    int through = own;
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        int earlier = __shfl_up_sync(ALL_LANES, through, distance);
        through += lane >= distance ? earlier : 0;
    }
    if (lane == WARP - 1 && warp < GROUP_WARPS) {
        split.warp_units[warp] = through;
    }
    __syncthreads();
    if (warp < GROUP_WARPS) {
        int before = through - own;
        for (int i = 0; i < warp; i++) {
            before += split.warp_units[i];
        }
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
            split.start[threadIdx.x * ROWS + i + 1] = before + ends[i];
        }
    }
    if (threadIdx.x == 0) {
        split.start[0] = 0;
    }
    __syncthreads();
    return max(CEIL_DIV(split.start[MAX_BATCH_ROWS], blocks), 1);
}
