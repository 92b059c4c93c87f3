// A team is one warpgroup of KDA's prefill kernel. It takes a group of 64 tokens from the
// projections to the recurrence's operands (kda_stage.cuh, kda_solve.cuh), and later from the
// recurrence's outputs to the result (kda_finish.cuh). This is what those phases share.
#pragma once

#include "kernels/cuda/kda_solve.cuh"

namespace kda {

// A wgmma operand of depth DIM, unswizzled.
template <int ROWS>
struct deep_operand {
    uint4 pieces[ROWS / 8][DIM / 8][8];

    DEVICE_INLINE uint64_t describe(int first_row, int step) const {
        return plain_operand(shared_address(pieces),
                             first_row / 8 * sizeof pieces[0] + 2 * step * CORE_BYTES, CORE_BYTES,
                             sizeof pieces[0]);
    }
};

struct alignas(128) team_memory {
    staged_tile keys[GROUP_TILES];
    staged_tile sources[GROUP_TILES];
    union {
        deep_operand<GROUP> low_rank;
        staged_tile queries[GROUP_TILES];
    };
    alignas(16) float decay_bits[GROUP_TILES][DIM];
    float2 query_squares[WARPGROUP / WARP][GROUP / 2];
};

struct team_block_memory {
    deep_operand<DIM> decay_up;
    deep_operand<DIM> gate_up;
    team_memory teams[BLOCK_TEAMS];
    // Copied here because waiting on a flag empties L1.
    alignas(16) uint2 taps[PARTS][DIM];
    alignas(16) float biases[DIM]; // In base 2.
    alignas(16) float half_gains[DIM];
    float rate; // In floors.
};

static_assert(BLOCK_TEAMS * WARPGROUP == PARTS * DIM, "a thread copies each channel's taps");

// The decay's weights are the M operand: row g + 8h of warp w's share of product b is channel
// 32w + 4g + 2b + h. The output gate's are the N operand, with pairs transposed 4 x 4 within each
// 32 rows and each 32 of depth, so that a thread's 8 neighbouring channels make up its fragments.
DEVICE_INLINE void fetch_head_weights(const kda_args &args, int head, team_block_memory &shared) {
    const bf16 *decay_up = gate_weights(args, DECAY_GATE, head);
    const bf16 *gate_up = gate_weights(args, OUTPUT_GATE, head);
    for (int i = threadIdx.x; i < DIM * DIM / 8; i += BLOCK_TEAMS * WARPGROUP) {
        int g = i % 8;
        int eighth = i / 8 % (DIM / 8);
        int block = i / DIM;
        int channel = block / 2 % 4 * 32 + 4 * g + block / 8 * 2 + block % 2;
        copy_16_async(&shared.decay_up.pieces[block][eighth][g],
                      decay_up + channel * DIM + 8 * eighth);

        channel = block / 4 * 32 + g / 2 * 8 + block % 4 * 2 + g % 2;
#pragma unroll
        for (int pair = 0; pair < 4; pair++) {
            uint32_t to = shared_address(&shared.gate_up.pieces[block][eighth / 4 * 4 + pair][g]);
            asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to + eighth % 4 * 4),
                         "l"(gate_up + channel * DIM + 8 * eighth + 2 * pair)
                         : "memory");
        }
    }
    int part = threadIdx.x / DIM;
    int channel = threadIdx.x % DIM;
    shared.taps[part][channel] =
        reinterpret_cast<const uint2 *>(args.weights.conv)[part_column(args, part, head) + channel];
    if (part == 0) {
        shared.biases[channel] = args.weights.dt_bias[head * DIM + channel] * LOG2_E;
    } else if (part == 1) {
        shared.half_gains[channel] = 0.5F * load_bf16(args.weights.o_norm.gain + channel);
    } else if (channel == 0) {
        shared.rate = expf(args.weights.a_log[head]) / FLOOR_BITS;
    }
    wait_for_copies();
    async_fence();
    __syncthreads();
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
    }

    DEVICE_INLINE lines(const kda_args &args, const group &group, int column)
        : lines(args, group.first_token(), group.tokens(), column) {
    }

    template <typename T = bf16>
    DEVICE_INLINE const T *at(int token) const {
        return reinterpret_cast<const T *>(first + int64_t(min(token, last)) * stride_bytes);
    }
};

struct team {
    const kda_args &args;
    int head;
    team_block_memory &block;
    int number; // In its block.
    tile *slot;
    uint32_t *flag;
    team_memory &shared = block.teams[number];
    int thread = threadIdx.x % WARPGROUP;
    int warp = thread / WARP;
    int g = thread % WARP / 4;
    int t = thread % 4;

    DEVICE_INLINE void sync() const {
        named_sync(1 + number, WARPGROUP);
    }
};

} // namespace kda
