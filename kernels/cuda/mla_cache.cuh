// Makes, writes and reads the lines of the latent cache. A warp takes a line: lane i has pieces i
// and 32 + i of the latent, and the first eight lanes have the shared key.
#pragma once

#include "kernels/cuda/fp8.cuh"
#include "kernels/cuda/mla.cuh"

constexpr int LANE_PIECES = MLA_LATENT_DIM / PIECE / WARP;
constexpr int KEY_PIECES = MLA_SHARED_KEY_DIM / PIECE;

DEVICE_INLINE char *mla_cache_line(const mla_args &args, int first_page, int position) {
    int page = args.batch.pages[first_page + position / PAGE_TOKENS];
    int offset = position % PAGE_TOKENS * MLA_LINE_BYTES(args.fp8_cache);
    return args.cache + page * args.page_bytes + offset;
}

DEVICE_INLINE uint4 *mla_cached_key(const mla_args &args, char *line) {
    return reinterpret_cast<uint4 *>(line + MLA_LINE_BYTES(args.fp8_cache)) - KEY_PIECES;
}

DEVICE_INLINE uint4 lane_gains(const bf16 *gains, int i) {
    return reinterpret_cast<const uint4 *>(gains)[i * WARP + threadIdx.x % WARP];
}

// What mla_widen() needs for a piece with these gains, which must be under 4,096.
DEVICE_INLINE uint4 mla_widening_factors(uint4 gains) {
    float factors[PIECE];
    unpack_piece(factors, gains);
#pragma unroll
    for (float &factor : factors) {
        factor *= 0x1p120f / MLA_FP8_SCALE;
    }
    return pack_piece(factors);
}

DEVICE_INLINE uint4 mla_widen(uint2 packed, uint4 factors) {
    return {widen_fp8<0>(packed.x, factors.x), widen_fp8<1>(packed.x, factors.y),
            widen_fp8<0>(packed.y, factors.z), widen_fp8<1>(packed.y, factors.w)};
}

struct new_line {
    uint4 latent[LANE_PIECES]; // As attention sees it, in either type of cache.
    uint2 narrow[LANE_PIECES]; // As an FP8 cache holds it.
    uint4 key;
};

DEVICE_INLINE new_line mla_make_line(const mla_args &args, int token, const bf16 *gains) {
    int lane = threadIdx.x % WARP;
    const bf16 *raw = mla_projected(args, token, args.heads);
    new_line line = {};
    line.key = load_piece(raw + MLA_LATENT_DIM + lane % KEY_PIECES * PIECE);
    float values[LANE_PIECES][PIECE];
    float squares = 0;
#pragma unroll
    for (int i = 0; i < LANE_PIECES; i++) {
        unpack_piece(values[i], load_piece(raw + (i * WARP + lane) * PIECE));
#pragma unroll
        for (float value : values[i]) {
            squares += value * value;
        }
    }
    squares = warp_sum(squares);
    float scale = rsqrtf(squares / MLA_LATENT_DIM + args.weights.latent_norm.epsilon);
#pragma unroll
    for (int i = 0; i < LANE_PIECES; i++) {
        float(&v)[PIECE] = values[i];
        float gain[PIECE];
        unpack_piece(gain, lane_gains(gains, i));
#pragma unroll
        for (int j = 0; j < PIECE; j++) {
            v[j] *= scale * (args.fp8_cache ? MLA_FP8_SCALE : gain[j]);
        }
        if (args.fp8_cache) {
            line.narrow[i] = {narrow_fp8(v[0], v[1]) | narrow_fp8(v[2], v[3]) << 16,
                              narrow_fp8(v[4], v[5]) | narrow_fp8(v[6], v[7]) << 16};
            line.latent[i] = mla_widen(line.narrow[i], mla_widening_factors(lane_gains(gains, i)));
        } else {
            line.latent[i] = pack_piece(v);
        }
    }
    if (args.fp8_cache && !isfinite(squares)) {
        line.key.x = pack_bf16(NAN, NAN);
    }
    return line;
}

DEVICE_INLINE void mla_store_line(const mla_args &args, char *to, const new_line &line) {
    int lane = threadIdx.x % WARP;
#pragma unroll
    for (int i = 0; i < LANE_PIECES; i++) {
        if (args.fp8_cache) {
            reinterpret_cast<uint2 *>(to)[i * WARP + lane] = line.narrow[i];
        } else {
            reinterpret_cast<uint4 *>(to)[i * WARP + lane] = line.latent[i];
        }
    }
    if (lane < KEY_PIECES) {
        mla_cached_key(args, to)[lane] = line.key;
    }
}
