// A team is a warpgroup of KDA's prefill kernel that takes a group at a time, a tile to each warp.
// Its warps share no data but in the wgmma that expands a gate. This is what both kinds need.
#pragma once

#include "kernels/cuda/kda_ring.cuh"

namespace kda {

constexpr int BLOCK_TEAMS = 3;
constexpr int BLOCK_WARPS = BLOCK_TEAMS * GROUP_TILES;
constexpr int THREADS = BLOCK_TEAMS * WARPGROUP;

// The recurrence waits for a block's first team, so the others fetch the head's weights.
constexpr int FETCHERS = THREADS - WARPGROUP;

DEVICE_INLINE unsigned fetcher_index() {
    return threadIdx.x - WARPGROUP;
}

// One column of the lines from a group's first on. Tokens past its end repeat the last; no decay
// and a beta of 0 make them harmless.
struct lines {
    const char *first;
    int stride_bytes;
    int last;

    DEVICE_INLINE lines(const kda_args &args, int first_token, int tokens, int column)
        : first(reinterpret_cast<const char *>(projected_line(args, first_token) + column)),
          stride_bytes(KDA_PROJECTED_WIDTH(args.heads) * sizeof(bf16)), last(tokens - 1) {
        // Or the compiler folds each address into a longer calculation, all in 64 bits.
        asm("" : "+l"(first), "+r"(stride_bytes));
    }

    DEVICE_INLINE lines(const kda_args &args, const group &group, int column)
        : lines(args, group.first_token(), group.tokens(), column) {
    }

    template <typename T = bf16>
    DEVICE_INLINE const T *at(int token) const {
        return reinterpret_cast<const T *>(first + int64_t(min(token, last)) * stride_bytes);
    }
};

// A tile's inputs to a gate, as wgmma's register operand.
using low_rank_tile = uint32_t[STEPS][4];

// The same as loaded. Reordering them has to wait for the loads, so it is left until their use.
struct low_rank_lines {
    uint4 pieces[2][STEPS / 2];

    // Halving is what the output gate's tanh wants, and keeps the compiler from moving this up.
    DEVICE_INLINE void reorder_and_halve(low_rank_tile &to) const {
#pragma unroll
        for (int i = 0; i < STEPS; i++) {
            uint4 pairs = pieces[i % 2][i / 2];
            to[i / 2 * 2][i % 2] = pairs.x;
            to[i / 2 * 2][2 + i % 2] = pairs.y;
            to[i / 2 * 2 + 1][i % 2] = pairs.z;
            to[i / 2 * 2 + 1][2 + i % 2] = pairs.w;
        }
#pragma unroll
        for (int i = 0; i < 4 * STEPS; i++) {
            to[i / 4][i % 4] = halved(to[i / 4][i % 4]);
        }
    }
};

// A gate's weights, as wgmma's N operand. Pairs are transposed 4 x 4 within each 32 of depth, so
// that 16 bytes of a line make up a thread's fragments. The output gate's rows are permuted in the
// same way, so that a thread gets the logits of 8 neighbouring channels.
struct gate_operand {
    uint4 pieces[DIM / 8][DIM / 8][8];

    DEVICE_INLINE void fetch(const kda_args &args, int gate, int head) {
        constexpr int PIECES = DIM * DIM / 8;
        static_assert(PIECES % FETCHERS == 0);
        const auto *weights = reinterpret_cast<const uint4 *>(gate_weights(args, gate, head));
#pragma unroll
        for (int round = 0; round < PIECES / FETCHERS; round++) {
            unsigned i = round * FETCHERS + fetcher_index();
            unsigned g = i / 4 % 8;
            unsigned eighth = i / WARP % 4 * 4 + i % 4;
            unsigned block = i / DIM;
            unsigned permuted = block / 4 * 32 + g / 2 * 8 + block % 4 * 2 + g % 2;
            unsigned channel = gate == OUTPUT_GATE ? permuted : 8 * block + g;
            uint4 piece = __ldg(&weights[channel * DIM / 8 + eighth]);
            uint32_t pairs[] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
            for (int pair = 0; pair < 4; pair++) {
                (&pieces[block][eighth / 4 * 4 + pair][g].x)[eighth % 4] = pairs[pair];
            }
        }
    }

    // For 2 COUNT channels. The logits are there after wgmma_wait().
    template <int COUNT>
    DEVICE_INLINE void start_expanding(const low_rank_tile &low_rank, int first_channel,
                                       float (&logits)[COUNT]) const {
        uint32_t rows = shared_address(pieces[first_channel / 8]);
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            wgmma(logits, low_rank[step],
                  plain_operand(rows, 2 * step * CORE_BYTES, CORE_BYTES, sizeof pieces[0]),
                  step > 0);
        }
        wgmma_commit();
    }
};

// The inputs of a tile's convolution: the history, then the tile. The copy engine takes 8 channels
// too many, as padding against bank conflicts.
constexpr int INPUT_LINES = HISTORY + TILE;
constexpr int INPUT_WIDTH = DIM + 8;

struct alignas(128) input_lines {
    uint4 lines[INPUT_LINES][INPUT_WIDTH / 8];

    // Four channels to a lane.
    DEVICE_INLINE uint2 &at(int line, int lane) {
        return reinterpret_cast<uint2 *>(lines[line])[lane];
    }
};

// A warp's copy of COUNT parts of the projections, from FIRST on.
template <part FIRST, int COUNT>
struct tile_inputs {
    input_lines parts[COUNT];
    uint64_t arrived;
};

struct team {
    const kda_args &args;
    const CUtensorMap &projected;
    int head;
    int block_warp = warp_index();
    int number = block_warp / GROUP_TILES; // In its block.
    int warp = block_warp % GROUP_TILES;
    unsigned lane = held(threadIdx.x) % WARP;
    int g = lane / 4;
    int t = lane % 4;
    uint32_t parity = 0;

    template <part FIRST, int COUNT>
    DEVICE_INLINE void open(tile_inputs<FIRST, COUNT> &inputs) const {
        if (lane == 0) {
            barrier_init(shared_address(&inputs.arrived), 1);
        }
    }

    template <part FIRST, int COUNT>
    DEVICE_INLINE void fetch_inputs(const group &group, tile_inputs<FIRST, COUNT> &inputs) const {
        uint32_t barrier = shared_address(&inputs.arrived);
        async_fence();
        __syncwarp();
        if (lane == 0) {
            barrier_arrive_expecting(barrier, COUNT * sizeof(input_lines::lines));
#pragma unroll
            for (int i = 0; i < COUNT; i++) {
                tensor_load(shared_address(&inputs.parts[i]), projected,
                            part_column(args, FIRST + i, head),
                            group.first_token() + TILE * warp - HISTORY, barrier, EVICT_FIRST);
            }
        }
    }

    // Then replaces the lines that belong to other rows: by the history before, by zeros after.
    template <part FIRST, int COUNT>
    DEVICE_INLINE void await_inputs(const group &group, tile_inputs<FIRST, COUNT> &inputs) {
        uint2 history[COUNT * HISTORY];
        if (starts_row(group)) {
#pragma unroll
            for (int i = 0; i < COUNT * HISTORY; i++) {
                history[i] = load_history(args, group.slot_in, i % HISTORY,
                                          part_column(args, FIRST + i / HISTORY, head) + 4 * lane);
            }
            barrier_wait(shared_address(&inputs.arrived), parity);
#pragma unroll
            for (int i = 0; i < COUNT * HISTORY; i++) {
                inputs.parts[i / HISTORY].at(i % HISTORY, lane) = history[i];
            }
        } else {
            barrier_wait(shared_address(&inputs.arrived), parity);
        }
        parity ^= 1;
#pragma unroll 1
        for (int token = max(group.tokens() - TILE * warp, -HISTORY); token < TILE; token++) {
#pragma unroll
            for (input_lines &part : inputs.parts) {
                part.at(HISTORY + token, lane) = {};
            }
        }
        __syncwarp();
    }

    DEVICE_INLINE bool starts_row(const group &group) const {
        return group.offset == 0 && warp == 0;
    }

    // The operand's rows g and g + 8 get these two tokens of the tile.
    DEVICE_INLINE void load_low_rank(const group &group, int gate, int top, int bottom,
                                     low_rank_lines &low_rank) const {
        lines from(args, group, gate_column(args, gate) + 8 * t);
#pragma unroll
        for (int h = 0; h < 2; h++) {
            const uint4 *line = from.at<uint4>(TILE * warp + (h == 0 ? top : bottom));
#pragma unroll
            for (int i = 0; i < STEPS / 2; i++) {
                low_rank.pieces[h][i] = __ldcg(line + 4 * i);
            }
        }
    }

    // Falls to the warp with the row's first tile, which alone reads the old history.
    DEVICE_INLINE void store_history(const group &group, int part) const {
        if (!starts_row(group)) {
            return;
        }
        int column = part_column(args, part, head) + 4 * lane;
        lines from(args, group.row_first_token, group.row_count, column);
        uint2 history[HISTORY];
#pragma unroll
        for (int age = 0; age < HISTORY; age++) {
            int token = group.row_count - HISTORY + age;
            history[age] = token < 0 ? load_history(args, group.slot_in, token + HISTORY, column)
                                     : *from.at<uint2>(token);
        }
        int slot_out = args.batch.rows[group.row_index].slot_out;
#pragma unroll
        for (int age = 0; age < HISTORY; age++) {
            *slot_history(args, slot_out, age, column) = history[age];
        }
    }
};

} // namespace kda
