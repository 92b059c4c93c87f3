// A key team's work on each channel: the convolutions of q and k, the decay and its running sum.
//
// A warp takes its tile a panel at a time, with tokens as mma's rows. What runs along tokens is a
// product too: the convolution with diagonal matrices of taps, the sum with a triangle. The loop
// stays rolled, so that all of a team's code fits the multiprocessor's instruction cache.
#pragma once

#include "kernels/cuda/kda_team.cuh"

namespace kda {

struct key_weights {
    gate_operand decay_up;
    uint4 half_taps[VALUE][DIM / 8][WARP]; // Of q and k: four diagonal matrices.
    alignas(16) float biases[DIM];         // In base 2.

    DEVICE_INLINE void fetch(const kda_args &args, int head) {
        unsigned thread = fetcher_index();
        float bias = __ldg(&args.weights.dt_bias[head * DIM + thread % DIM]);
        decay_up.fetch(args, DECAY_GATE, head);
        const auto *conv = reinterpret_cast<const uint2 *>(args.weights.conv);
        constexpr int WARPS = FETCHERS / WARP;
        static_assert(VALUE * DIM / 8 % WARPS == 0);
        unsigned lane = thread % WARP;
#pragma unroll
        for (int round = 0; round < VALUE * DIM / 8 / WARPS; round++) {
            unsigned i = round * WARPS + thread / WARP;
            unsigned part = i / (DIM / 8);
            unsigned eighth = i % (DIM / 8);
            float taps[KDA_CONV_TAPS];
            unpack_four(__ldg(&conv[part_column(args, part, head) + 8 * eighth + lane / 4]), taps);
            half_taps[part][eighth][lane] = {diagonal(taps[0] / 2), diagonal(taps[1] / 2),
                                             diagonal(taps[2] / 2), diagonal(taps[3] / 2)};
        }
        if (thread < DIM) {
            biases[thread] = bias * LOG2_E;
        }
        async_fence();
    }
};

// What staging leaves in a warp's shared memory.
struct staged_tile {
    // The inputs q and k give way to the sources, k / (LIFT e^G): rounded, then the remainder.
    tile_inputs<QUERY, 2> inputs;
    alignas(16) float decay_bits[DIM]; // G_last in base 2.

    // This lane's address for ldmatrix or stmatrix, for 16 channels of the sources.
    DEVICE_INLINE uint32_t sources(unsigned lane, int step, bool remainder) const {
        return shared_address(&inputs.parts[0].lines[lane % TILE][lane / TILE]) +
               2 * step * sizeof(uint4) + remainder * sizeof(input_lines);
    }
};

// And in its registers. Where the source comes after the token, a sum may overflow.
struct tile_products {
    float source_key[2][4] = {};
    float source_query[2][4] = {};
    float query_squares[2] = {}; // This lane's share, for tokens g and g + 8.
};

struct stager {
    const key_weights &weights;
    scaled_softplus floors; // Gives a token's decay as a share of the floor.
    staged_tile &staged;
    const ring &slots;
    int index; // The group's.
    tile &out;
    int tokens; // From the tile's first to the group's end.
    unsigned lane;
    int g = lane / 4;
    int t = lane % 4;

    // Sums the shares of the tokens up to each row, in bits.
    DEVICE_INLINE void make_triangle(uint32_t (&triangle)[4]) const {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int last = min(g + i % 2 * 8, tokens - 1);
            int token = 2 * t + i / 2 * 8;
            triangle[i] =
                pack_bf16(token <= last ? -FLOOR_BITS : 0, token < last ? -FLOOR_BITS : 0);
        }
    }

    DEVICE_INLINE void add_biases(int panel, const float (&half_logits)[PANEL / 2],
                                  float (&biased)[EIGHTHS][4]) const {
#pragma unroll
        for (int j = 0; j < EIGHTHS; j++) {
            float2 bias = load_as<float2>(&weights.biases[PANEL * panel + 8 * j + 2 * t]);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                biased[j][i] =
                    fmaf(half_logits[4 * j + i], 2 * LOG2_E, i % 2 == 0 ? bias.x : bias.y);
            }
            pin_registers(biased[j]);
        }
    }

    // Turns biased logits into G in base 2.
    DEVICE_INLINE void sum_decays(const uint32_t (&triangle)[4], float (&bits)[EIGHTHS][4]) const {
#pragma unroll
        for (int j = 0; j < EIGHTHS; j += 2) {
            split_fragment shares;
#pragma unroll
            for (int half = 0; half < 2; half++) {
                float share[4];
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    share[i] = floors.at_most_1(bits[j + half][i]);
                    bits[j + half][i] = 0;
                }
                shares.set(half, share);
            }
            shares.transpose_quarters();
#pragma unroll
            for (int i = 0; i < 4; i += 2) {
                mma(bits[j + i / 2], triangle, shares.remainder[i], shares.remainder[i + 1]);
                mma(bits[j + i / 2], triangle, shares.rounded[i], shares.rounded[i + 1]);
            }
        }
    }

    DEVICE_INLINE void convolve(int part, int eighth, float (&result)[4]) const {
        const uint4 *first = &staged.inputs.parts[part].lines[lane % TILE + lane / TILE][eighth];
        uint32_t older[4];
        uint32_t newer[4];
        load_matrices(older, shared_address(first));
        load_matrices(newer, shared_address(first) + 2 * INPUT_WIDTH * sizeof(bf16));
        uint4 taps = weights.half_taps[part][eighth][lane];
        float halves[4] = {};
        mma(halves, older, taps.x, taps.y);
        mma(halves, newer, taps.z, taps.w);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            result[i] = silu_of_twice(halves[i]);
        }
    }

    DEVICE_INLINE void stage_panel(int panel, const float (&bits)[EIGHTHS][4],
                                   tile_products &products) const {
        uint32_t keys[2][EIGHTHS];
        uint32_t queries[2][EIGHTHS];
        split_fragment sources[EIGHTHS / 2];
#pragma unroll
        for (int j = 0; j < EIGHTHS; j++) {
            float query[4];
            float key[4];
            float source[4];
            convolve(QUERY, EIGHTHS * panel + j, query);
            convolve(KEY, EIGHTHS * panel + j, key);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                float lifted = fast_exp2(bits[j][i] + LIFT_BITS);
                products.query_squares[i / 2] += query[i] * query[i];
                source[i] = key[i] * fast_reciprocal(lifted);
                query[i] *= lifted;
                key[i] *= lifted;
            }
            sources[j / 2].set(j % 2, source);
#pragma unroll
            for (int h = 0; h < 2; h++) {
                keys[h][j] = pack_bf16(key[2 * h], key[2 * h + 1]);
                queries[h][j] = pack_bf16(query[2 * h], query[2 * h + 1]);
            }
        }
        __syncwarp();
#pragma unroll
        for (int j = 0; j < EIGHTHS; j += 2) {
            const split_fragment &source = sources[j / 2];
            store_matrices(staged.sources(lane, 2 * panel + j / 2, false), source.rounded);
            store_matrices(staged.sources(lane, 2 * panel + j / 2, true), source.remainder);
#pragma unroll
            for (int h = 0; h < 2; h++) {
                mma(products.source_key[h], source.rounded, keys[h][j], keys[h][j + 1]);
                mma(products.source_query[h], source.rounded, queries[h][j], queries[h][j + 1]);
            }
        }
        if (panel == 0) { // No sooner, as the recurrence may still be copying the slot.
            slots.await_loaded(index - RING_GROUPS);
        }
#pragma unroll
        for (int h = 0; h < 2; h++) {
            out.read[panel][h].store(lane, keys[h]);
            out.read[panel][2 + h].store(lane, queries[h]);
        }
    }

    DEVICE_INLINE void keep_last_decays(int panel, const float (&bits)[EIGHTHS][4]) const {
        auto *to = reinterpret_cast<float2 *>(&staged.decay_bits[PANEL * panel]) + t;
        if (g + 8 == TILE - 1) {
#pragma unroll
            for (int j = 0; j < EIGHTHS; j++) {
                to[4 * j] = {bits[j][2], bits[j][3]};
            }
        }
    }

    DEVICE_INLINE tile_products stage(const low_rank_tile &low_rank) const {
        tile_products products;
        float logits[PANEL / 2];
        weights.decay_up.start_expanding(low_rank, 0, logits);
        uint32_t triangle[4];
        make_triangle(triangle);
        wgmma_wait<0>();
#pragma unroll 1
        for (int panel = 0; panel < PANELS; panel++) {
            pin_registers(logits);
            float bits[EIGHTHS][4];
            add_biases(panel, logits, bits);
            if (panel + 1 < PANELS) {
                weights.decay_up.start_expanding(low_rank, PANEL * (panel + 1), logits);
            }
            sum_decays(triangle, bits);
            stage_panel(panel, bits, products);
            keep_last_decays(panel, bits);
            wgmma_wait<0>();
        }
        __syncwarp();
        return products;
    }
};

} // namespace kda
