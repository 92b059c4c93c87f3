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
    uint4 latent[LANE_PIECES]; // In FP8, the first half of each.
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
            line.latent[i].x = narrow_fp8(v[0], v[1]) | narrow_fp8(v[2], v[3]) << 16;
            line.latent[i].y = narrow_fp8(v[4], v[5]) | narrow_fp8(v[6], v[7]) << 16;
        } else {
            line.latent[i] = pack_piece(v);
        }
    }
    if (args.fp8_cache && !isfinite(squares)) {
        line.key.x = pack_bf16(NAN, NAN);
    }
    return line;
}

// place(i) points to where the line's i-th 16 bytes go.
template <typename Place>
DEVICE_INLINE void mla_store_line(const new_line &line, bool fp8, Place place) {
    unsigned lane = threadIdx.x % WARP;
#pragma unroll
    for (int i = 0; i < LANE_PIECES; i++) {
        if (fp8) {
            uint2 *halves = reinterpret_cast<uint2 *>(place((i * WARP + lane) / 2));
            halves[lane % 2] = {line.latent[i].x, line.latent[i].y};
        } else {
            *place(i * WARP + lane) = line.latent[i];
        }
    }
    if (lane < KEY_PIECES) {
        *place(MLA_LINE_BYTES(fp8) / sizeof(uint4) - KEY_PIECES + lane) = line.key;
    }
}

DEVICE_INLINE void mla_append_line(const mla_args &args, const new_line &line, char *to) {
    mla_store_line(line, args.fp8_cache,
                   [&](unsigned i) { return reinterpret_cast<uint4 *>(to) + i; });
}
