// The two products of decode attention, for either type of cache. Each returns with its last wgmma
// still running.
//
// The tensor cores read a bf16 tile where it lies. FP8 latents pass through registers, 64 x 64 at a
// time: one part is widened while the part before is multiplied. The order in which ldmatrix hands
// out bytes is left as it is, and made up for in the queries and in the value weights.
#pragma once

#include "kernels/cuda/mla_tiles.cuh"

constexpr int QUERY_PANEL_BYTES = HEAD_GROUP * PANEL_LINE_BYTES;
constexpr int QUERY_PARTS = 3;
constexpr int PART_DEPTH = MLA_CACHE_DIM / QUERY_PARTS;
constexpr int LATENT_PANELS = MLA_LATENT_DIM / PANEL;
constexpr int PANEL_STEPS = PANEL / STEP;
constexpr int FRAGMENT = HEAD_GROUP / 2; // A thread's part of a 64 x 32 product.

// Queries arrive in parts, so that the first product starts early.
struct query_buffer {
    alignas(1024) bf16 parts[QUERY_PARTS][PART_DEPTH * HEAD_GROUP];
    uint64_t ready[QUERY_PARTS];

    DEVICE_INLINE void await(int depth, int phase) const {
        if (depth % PART_DEPTH == 0) {
            barrier_wait(shared_address(&ready[depth / PART_DEPTH]), phase);
        }
    }

    DEVICE_INLINE uint64_t operand(int depth) const {
        return swizzled_operand(shared_address(parts)) + along_lines(depth, QUERY_PANEL_BYTES);
    }
};

using wide_panel = uint32_t[PANEL_STEPS][4];
using narrow_panel = uint32_t[2][4];

// Its groups of eight lines lie a whole band apart.
template <bool FP8>
DEVICE_INLINE uint64_t tile_operand(const band<FP8> *tile) {
    constexpr uint64_t FURTHER = uint64_t((sizeof *tile - BAND_PANEL_BYTES) / 16) << 32;
    return swizzled_operand(shared_address(tile)) + FURTHER;
}

// Runs the three stages for each 64 latent columns, overlapped.
template <typename Load, typename Widen, typename Multiply>
DEVICE_INLINE void through_registers(Load load, Widen widen, Multiply multiply) {
    narrow_panel narrow[2];
    wide_panel wide[2];
    load(narrow[0], 0);
#pragma unroll
    for (int panel = 0; panel < LATENT_PANELS; panel++) {
        if (panel + 1 < LATENT_PANELS) {
            load(narrow[(panel + 1) % 2], panel + 1);
        }
        if (panel >= 2) {
            wgmma_wait<1>();
        }
        widen(wide[panel % 2], narrow[panel % 2], panel);
        multiply(wide[panel % 2], panel);
        wgmma_commit();
    }
}

// Lane 4g + t gets columns 4t to 4t + 3 of each 16, where wgmma expects 2t, 2t + 1, 2t + 8, 2t + 9.
DEVICE_INLINE void start_latent_scores(float (&scores)[FRAGMENT], tile_feed<true> &feed, int stage,
                                       const query_buffer &queries, int phase) {
    unsigned lane = threadIdx.x % WARP;
    band<true> &own = feed.tiles[stage][threadIdx.x / WARP * WARP_BANDS + lane / 8 % 2];
    const uint2 *factors = reinterpret_cast<const uint2 *>(feed.factors) + lane % 4;
    auto load = [&](narrow_panel &narrow, int panel) {
        load_matrices(narrow[0], shared_address(&own.piece(lane % 8, panel * 4 + lane / 16)));
        load_matrices(narrow[1], shared_address(&own.piece(lane % 8, panel * 4 + 2 + lane / 16)));
    };
    auto widen = [&](wide_panel &wide, const narrow_panel &narrow, int panel) {
#pragma unroll
        for (int step = 0; step < PANEL_STEPS; step++) {
            const uint32_t *lines = narrow[step / 2] + step % 2 * 2;
            uint2 factor = factors[(panel * PANEL_STEPS + step) * 4];
            wide[step][0] = widen_fp8<0>(lines[0], factor.x);
            wide[step][1] = widen_fp8<0>(lines[1], factor.x);
            wide[step][2] = widen_fp8<1>(lines[0], factor.y);
            wide[step][3] = widen_fp8<1>(lines[1], factor.y);
        }
    };
    through_registers(load, widen, [&](const wide_panel &wide, int panel) {
        queries.await(panel * PANEL, phase);
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < PANEL_STEPS; step++) {
            int depth = panel * PANEL + step * STEP;
            wgmma(scores, wide[step], queries.operand(depth), depth > 0);
        }
    });
}

DEVICE_INLINE void start_latent_scores(float (&scores)[FRAGMENT], tile_feed<false> &feed, int stage,
                                       const query_buffer &queries, int phase) {
    uint64_t tile = tile_operand(feed.tiles[stage]);
#pragma unroll
    for (int depth = 0; depth < MLA_LATENT_DIM; depth += STEP) {
        if (depth % PART_DEPTH == 0) {
            queries.await(depth, phase);
            wgmma_fence();
        }
        wgmma(scores, tile + along_lines(depth, BAND_PANEL_BYTES), queries.operand(depth),
              depth > 0);
    }
}

// scores[64 tokens][32 heads] = tile . queries
template <bool FP8>
DEVICE_INLINE void start_scores(float (&scores)[FRAGMENT], tile_feed<FP8> &feed, int stage,
                                const query_buffer &queries, int phase) {
    start_latent_scores(scores, feed, stage, queries, phase);
    uint64_t keys =
        tile_operand(feed.tiles[stage]) + (band<FP8>::PANELS - 1) * BAND_PANEL_BYTES / 16;
#pragma unroll
    for (int depth = 0; depth < MLA_SHARED_KEY_DIM; depth += STEP) {
        wgmma(scores, keys + along_lines(depth, 0), queries.operand(MLA_LATENT_DIM + depth), true);
    }
    wgmma_commit();
}

// sums[512][32 heads] += transposed tile . weights
DEVICE_INLINE void start_sums(float (&sums)[LATENT_PANELS][FRAGMENT], tile_feed<false> &feed,
                              int stage, uint64_t weights) {
    uint64_t tile = tile_operand(feed.tiles[stage]);
    wgmma_fence();
#pragma unroll
    for (int depth = 0; depth < DECODE_TILE; depth += STEP) {
#pragma unroll
        for (int panel = 0; panel < LATENT_PANELS; panel++) {
            int offset = depth / BAND_LINES * sizeof(band<false>) + panel * BAND_PANEL_BYTES;
            wgmma<0, 1>(sums[panel], tile + offset / 16, weights + along_lines(depth, 0), true);
        }
    }
    wgmma_commit();
}

// Lane 4g + t gets columns 2g and 2g + 1 of each 16, where a bf16 tile gives it g and g + 8.
DEVICE_INLINE void start_sums(float (&sums)[LATENT_PANELS][FRAGMENT], tile_feed<true> &feed,
                              int stage, uint64_t weights) {
    unsigned lane = threadIdx.x % WARP;
    unsigned warp = threadIdx.x / WARP % GROUP_WARPS;
    band<true> *own = feed.tiles[stage] + lane / 8;
    const uint32_t *factors =
        reinterpret_cast<const uint32_t *>(feed.factors) + warp * 8 + lane / 4;
    auto load = [&](narrow_panel &narrow, int panel) {
        load_matrices_transposed(narrow[0],
                                 shared_address(&own[0].piece(lane % 8, panel * 4 + warp)));
        load_matrices_transposed(narrow[1],
                                 shared_address(&own[4].piece(lane % 8, panel * 4 + warp)));
    };
    auto widen = [&](wide_panel &wide, const narrow_panel &narrow, int panel) {
        uint32_t even;
        uint32_t odd;
        interleave(even, odd, factors[panel * PANEL / 2], factors[panel * PANEL / 2]);
#pragma unroll
        for (int i = 0; i < TILE_BANDS; i++) {
            wide[i / 2][i % 2 * 2] = widen_fp8_bytes<0, 2>(narrow[i / 4][i % 4], even);
            wide[i / 2][i % 2 * 2 + 1] = widen_fp8_bytes<1, 3>(narrow[i / 4][i % 4], odd);
        }
    };
    through_registers(load, widen, [&](const wide_panel &wide, int panel) {
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < PANEL_STEPS; step++) {
            wgmma(sums[panel], wide[step], weights + along_lines(step * STEP, 0), true);
        }
    });
}
