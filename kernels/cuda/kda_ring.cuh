// What passes between the blocks of KDA's prefill kernel. kda_prefill.cu has the overview.
#pragma once

#include "kernels/cuda/kda.cuh"
#include "kernels/cuda/wgmma.cuh"

namespace kda {

constexpr int TILE = 16; // Tokens in one step of the recurrence.
constexpr int GROUP_TILES = 4;
constexpr int GROUP = GROUP_TILES * TILE;
constexpr int STEPS = DIM / 16; // Tensor-core instructions along a head's channels.

constexpr int BLOCK_TEAMS = 3; // A team is a warpgroup that prepares groups.
constexpr int TEAM_BLOCKS = 3;
constexpr int TEAMS = TEAM_BLOCKS * BLOCK_TEAMS;

// One token decays a channel by at most 2^-13, so a tile's cumulative decay, times LIFT = 2^104,
// and its reciprocal both lie within 2^±104. That leaves 2^23 of float's range for keys and state.
constexpr float FLOOR_BITS = 13;
constexpr float LIFT_BITS = FLOOR_BITS * TILE / 2;
constexpr float UNLIFT = 0x1p-104F;

// An 8 x 8 matrix of bf16, as wgmma reads it unswizzled; also one register of an mma fragment.
using core_matrix = uint32_t[WARP];

// The operands of one step. With G the tile's cumulative log-decay, and q and k not normalised:
//
//   P  = (k LIFT e^G) S                  read[.][0, 1]
//   E  = v - key_scale P
//   S' = decay S + write' E
//   o  = (q LIFT e^G) S / LIFT + mix E   read[.][2, 3]
struct alignas(128) tile {
    core_matrix read[DIM / 8][2 * TILE / 8]; // [channel][token]
    core_matrix write[DIM / 8][TILE / 8];    // [channel][token]
    core_matrix mix[TILE / 8][TILE / 8];     // [output token][token]
    // In each 16, a quad's lane t finds 2t, 2t + 1, 2t + 8 and 2t + 9 together.
    float4 decay[DIM / 4];
    float4 key_scale[TILE / 4];
    union alignas(128) {
        uint4 values[TILE * DIM / 8];     // See value_index().
        uint2 outputs[TILE / 2][DIM / 2]; // Two tokens of two channels; they replace the values.
    };
};

// Where tokens 2t, 2t + 1, 2t + 8 and 2t + 9 of a pair of channels lie, so that a team's stores
// fill whole lines and the recurrence's loads meet no bank conflict.
DEVICE_INLINE int value_index(int t, int pair) {
    int line = 2 * t + pair % 2;
    return line * WARP + (pair / 2 ^ line);
}

// Each team owns one slot of its head's ring, and that slot's flag.
struct ring {
    tile (*slots)[GROUP_TILES];
    uint32_t *flags;
};

// A flag's values for the head's group number `index`.
DEVICE_INLINE uint32_t filled_mark(int index) {
    return 2 * index + 1;
}

DEVICE_INLINE uint32_t consumed_mark(int index) {
    return 2 * index + 2;
}

// Publishes what this thread wrote, and what the threads that it has met at a barrier wrote.
DEVICE_INLINE void flag_set(uint32_t *flag, uint32_t mark) {
    asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(flag), "r"(mark) : "memory");
}

DEVICE_INLINE void flag_wait(const uint32_t *flag, uint32_t mark) {
    uint32_t seen;
    do {
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(flag) : "memory");
    } while (seen != mark);
}

// Up to GROUP tokens of one row. Every part of the kernel walks the same sequence of groups.
struct group {
    int index;
    int row_index;
    int offset; // Of its first token in the row.
    int row_count;

    DEVICE_INLINE explicit group(const batch &batch)
        : index(0), row_index(batch.decode_rows), offset(0),
          row_count(batch.rows[row_index].count) {
    }

    DEVICE_INLINE bool exists() const {
        return row_count > 0;
    }

    DEVICE_INLINE int tokens() const {
        return min(row_count - offset, GROUP);
    }

    DEVICE_INLINE int tiles() const {
        return CEIL_DIV(tokens(), TILE);
    }

    DEVICE_INLINE void advance(const batch &batch, int groups = 1) {
#pragma unroll 1
        for (int i = 0; i < groups && exists(); i++) {
            index++;
            offset += GROUP;
            if (offset >= row_count) {
                offset = 0;
                row_index++;
                row_count = row_index < batch.row_count ? batch.rows[row_index].count : 0;
            }
        }
    }
};

// Describes core matrices that lie `depth_bytes` apart along the depth, `row_bytes` along M or N.
DEVICE_INLINE uint64_t plain_operand(const void *first, uint32_t depth_bytes, uint32_t row_bytes) {
    return ((shared_address(first) & 0x3ffff) >> 4) | (depth_bytes >> 4 << 16) |
           (uint64_t(row_bytes >> 4) << 32);
}

// The same operand, `bytes` further on.
DEVICE_INLINE uint64_t operand_after(uint64_t operand, uint32_t bytes) {
    return operand + (bytes >> 4);
}

} // namespace kda
