// What passes between the blocks of KDA's prefill kernel. kda_prefill.cu has the overview.
#pragma once

#include "kernels/cuda/kda.cuh"
#include "kernels/cuda/kda_fragments.cuh"
#include "kernels/cuda/roles.cuh"
#include "kernels/cuda/wgmma.cuh"

namespace kda {

constexpr int TILE = 16; // Tokens in one step of the recurrence.
constexpr int GROUP_TILES = 4;
constexpr int GROUP = GROUP_TILES * TILE;
constexpr int STEPS = DIM / 16; // Tensor-core instructions along a head's channels.

constexpr int RING_GROUPS = 6; // More would spill from L2.
constexpr int RING_TILES = RING_GROUPS * GROUP_TILES;

// One token decays a channel by at most 2^-13, so a tile's cumulative decay, times LIFT = 2^104,
// and its reciprocal both lie within 2^±104. That leaves 2^23 of float's range for keys and state.
constexpr float FLOOR_BITS = 13;
constexpr float LIFT_BITS = FLOOR_BITS * TILE / 2;
constexpr float UNLIFT = 0x1p-104F;

constexpr int PANEL = 32; // Channels.
constexpr int PANELS = DIM / PANEL;
constexpr int EIGHTHS = PANEL / 8; // The mma results, 8 channels wide, that make up a panel.

// 8 tokens of a panel's channels, as wgmma reads them with the 64-byte swizzle. A lane stores its
// pairs from four mma results side by side, so channel 8j + 2t + e has place 8t + 2j + e.
struct panel_lines {
    uint4 pieces[WARP];

    DEVICE_INLINE void store(unsigned lane, const uint32_t (&pairs)[EIGHTHS]) {
        pieces[lane ^ lane / 8] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
};

// The operands of one step. With G the tile's cumulative log-decay, and q and k not normalised:
//
//   P  = (k LIFT e^G) S                       read[.][0, 1]
//   E  = v - key_scale P
//   S' = decay S + write' E
//   o  = query_scale (q LIFT e^G) S + mix E   read[.][2, 3]
struct alignas(128) tile {
    panel_lines read[PANELS][2 * TILE / 8];
    panel_lines write[PANELS][TILE / 8]; // In fp16.
    core_matrix mix[TILE / 8][TILE / 8]; // In fp16: [output token][token].
    float4 decay[DIM / 4];
    float4 key_scale[TILE / 4]; // See set_scale().
    float4 query_scale[TILE / 4];
    union alignas(128) {
        uint4 values[TILE * DIM / 8];  // See value_index().
        uint2 outputs[TILE * DIM / 4]; // See output_index(). They replace the values.
    };
};

// A quad's lane t finds tokens 2t, 2t + 1, 2t + 8 and 2t + 9 together.
DEVICE_INLINE void set_scale(tile &out, part part, int token, float scale) {
    float4 *scales = part == KEY ? out.key_scale : out.query_scale;
    reinterpret_cast<float *>(&scales[token % 8 / 2])[token / 8 * 2 + token % 2] = scale * UNLIFT;
}

// Where tokens 2t, 2t + 1, 2t + 8 and 2t + 9 of a pair of channels lie, so that a team's stores
// fill whole lines and the recurrence's loads meet no bank conflict.
DEVICE_INLINE int value_index(int t, int pair) {
    int line = 2 * t + pair % 2;
    return line * WARP + (pair / 2 ^ line);
}

// Where tokens 2g and 2g + 1 of a pair of channels lie, so that a team's loads take whole lines.
DEVICE_INLINE unsigned output_index(unsigned g, unsigned pair) {
    unsigned load = pair / 16 * 2 + pair / 2 % 2;
    return (load * WARP + 4 * g + pair / 4 % 4) * 2 + pair % 2;
}

DEVICE_INLINE void wait_for_count(const uint32_t *counter, int count) {
    for (int polls = 0; int(load_acquire(counter)) < count;) {
        count_poll(polls);
    }
}

struct ring_counters {
    uint32_t filled[RING_GROUPS]; // Two warps a tile count each of these up.
    uint32_t consumed;            // Groups whose outputs are in the ring.
    uint32_t loaded;              // Groups that the recurrence has copied.
};

// A head's groups take its ring's slots in rotation. `index` is a group's number.
struct ring {
    tile *tiles;
    ring_counters *counters;

    DEVICE_INLINE tile *slot(unsigned index) const {
        return &tiles[index % RING_GROUPS * GROUP_TILES];
    }

    // For a whole warp.
    DEVICE_INLINE void report_filled(unsigned index) const {
        __syncwarp();
        if (elected()) {
            add_release(&counters->filled[index % RING_GROUPS], 1);
        }
    }

    DEVICE_INLINE void await_filled(int index) const {
        wait_for_count(&counters->filled[index % RING_GROUPS],
                       2 * GROUP_TILES * (index / RING_GROUPS + 1));
    }

    DEVICE_INLINE void await_loaded(int index) const {
        if (index >= 0) {
            wait_for_count(&counters->loaded, index + 1);
        }
    }

    DEVICE_INLINE void await_consumed(int index) const {
        if (index >= 0) {
            wait_for_count(&counters->consumed, index + 1);
        }
    }
};

// Up to GROUP tokens of one row. Every part of the kernel walks the same sequence of groups.
struct group {
    int index = 0;
    int offset = 0; // Of its first token in the row.
    int row_index;
    int row_count;
    int row_first_token;
    int slot_in;

    DEVICE_INLINE explicit group(const batch &batch) {
        enter_row(batch, batch.decode_rows);
    }

    DEVICE_INLINE void enter_row(const batch &batch, int next) {
        const row &row = batch.rows[min(next, batch.row_count - 1)];
        row_index = next;
        row_count = next < batch.row_count ? row.count : 0;
        row_first_token = row.first_token;
        slot_in = row.slot_in;
    }

    DEVICE_INLINE bool exists() const {
        return row_count > 0;
    }

    DEVICE_INLINE int first_token() const {
        return row_first_token + offset;
    }

    DEVICE_INLINE int tokens() const {
        return min(row_count - offset, GROUP);
    }

    DEVICE_INLINE int tiles() const {
        return CEIL_DIV(tokens(), TILE);
    }

    DEVICE_INLINE void advance(const batch &batch, int groups = 1) {
        index += groups;
        offset += groups * GROUP;
#pragma unroll 1
        while (exists() && offset >= row_count) {
            offset -= ROUND_UP(row_count, GROUP);
            enter_row(batch, row_index + 1);
        }
    }
};

// Like plain_operand() for panel_lines, whose next 8 tokens follow at once. They must be 512-byte
// aligned.
DEVICE_INLINE uint64_t panel_operand(uint32_t base, uint32_t offset_bytes, uint32_t panel_bytes) {
    constexpr uint64_t SWIZZLE_64 = uint64_t(2) << 62;
    return plain_operand(base, offset_bytes, panel_bytes, sizeof(panel_lines)) | SWIZZLE_64;
}

} // namespace kda
