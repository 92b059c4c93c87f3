// Writes and reads the lines of the latent cache.
#pragma once

#include "kernels/cuda/fp8.cuh"
#include "kernels/cuda/mla.cuh"

constexpr int LANE_PIECES = MLA_LATENT_DIM / PIECE / WARP; // When a warp takes one line.
constexpr int KEY_PIECES = MLA_SHARED_KEY_DIM / PIECE;

DEVICE_INLINE char *mla_cache_line(const mla_args &args, int page, int line) {
    return args.cache + page * args.page_bytes + int64_t(line * MLA_LINE_BYTES(args.fp8_cache));
}

DEVICE_INLINE uint4 *mla_cached_key(const mla_args &args, char *line) {
    return reinterpret_cast<uint4 *>(line + MLA_LINE_BYTES(args.fp8_cache)) - KEY_PIECES;
}

// What mla_widen() needs for one piece of the latent. Gains must be under 4,096.
DEVICE_INLINE uint4 mla_widening_scales(const mla_args &args, int piece) {
    float scales[PIECE];
    unpack_piece(scales, load_piece(args.weights.latent_norm.gain + piece * PIECE));
#pragma unroll
    for (float &scale : scales) {
        scale *= 0x1p120f / MLA_FP8_SCALE;
    }
    return pack_piece(scales);
}

DEVICE_INLINE uint4 mla_widen(uint2 packed, uint4 scales) {
    return {widen_fp8<0>(packed.x, scales.x), widen_fp8<1>(packed.x, scales.y),
            widen_fp8<0>(packed.y, scales.z), widen_fp8<1>(packed.y, scales.w)};
}

// One warp norms a token's latent and puts it in the cache, with the shared key. It waits for the
// kernels before it once it has the address and the gains.
DEVICE_INLINE void mla_append(const mla_args &args, int token, int first_page, int position) {
    int lane = threadIdx.x % WARP;
    int page = args.batch.pages[first_page + position / PAGE_TOKENS];
    char *line = mla_cache_line(args, page, position % PAGE_TOKENS);
    float gains[LANE_PIECES][PIECE];
#pragma unroll
    for (int i = 0; i < LANE_PIECES; i++) {
        const bf16 *gain = args.weights.latent_norm.gain + (i * WARP + lane) * PIECE;
        unpack_piece(gains[i], load_piece(gain));
    }
    wait_for_prior_kernels();

    const bf16 *raw = mla_projected(args, token, args.heads);
    uint4 key = load_piece(raw + MLA_LATENT_DIM + lane % KEY_PIECES * PIECE);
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
#pragma unroll
        for (int j = 0; j < PIECE; j++) {
            v[j] *= scale * (args.fp8_cache ? MLA_FP8_SCALE : gains[i][j]);
        }
        if (args.fp8_cache) {
            reinterpret_cast<uint2 *>(line)[i * WARP + lane] = {
                narrow_fp8(v[0], v[1]) | narrow_fp8(v[2], v[3]) << 16,
                narrow_fp8(v[4], v[5]) | narrow_fp8(v[6], v[7]) << 16};
        } else {
            reinterpret_cast<uint4 *>(line)[i * WARP + lane] = pack_piece(v);
        }
    }
    if (args.fp8_cache && !isfinite(squares)) {
        key.x = pack_bf16(NAN, NAN);
    }
    if (lane < KEY_PIECES) {
        mla_cached_key(args, line)[lane] = key;
    }
}
