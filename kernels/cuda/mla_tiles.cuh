// Brings one block's share of the paged cache into shared memory as swizzled bf16 tiles.
//
// A row's last tile is shifted so that its tokens end at the last line, and the lines before them
// are zeros. Nothing past a row's length is read. Only that tile holds a new token, so only it
// waits for the kernel before.
#pragma once

#include "kernels/cuda/mla_absorbed.cuh"

constexpr int TILE_STAGES = 2;
constexpr int CACHE_PANELS = MLA_CACHE_DIM / PANEL;
constexpr int LATENT_PANELS = MLA_LATENT_DIM / PANEL;
constexpr int PAGE_TILES = PAGE_TOKENS / DECODE_TILE;
constexpr int TILE_PANEL_BYTES = DECODE_TILE * PANEL_LINE_BYTES;
constexpr int NO_ROW = -1;

struct tile_ring {
    alignas(1024) char tiles[TILE_STAGES][CACHE_PANELS][TILE_PANEL_BYTES];
    uint64_t full[TILE_STAGES];
    uint64_t empty[TILE_STAGES];
};

struct schedule {
    struct split split;
    int share;
    int position[MAX_BATCH_ROWS];
    int first_page[MAX_BATCH_ROWS];
};

struct tile {
    int row; // NO_ROW after the block's last tile.
    int page;
    int place; // Among the page's tiles.
    int tokens;
    bool last;
};

// Walks through the block's tiles.
struct cursor {
    const struct schedule &schedule;
    const struct batch &batch;
    int unit = blockIdx.x * schedule.share;
    int end = min(unit + schedule.share, schedule.split.start[MAX_BATCH_ROWS]);
    int row = NO_ROW;

    DEVICE_INLINE tile next() {
        const int *start = schedule.split.start;
        if (unit < end && unit >= start[row + 1]) {
            row = last_at_most(batch.row_count, unit, [&](int i) { return start[i]; });
            unit = max(unit, start[row] + 1);
        }
        if (unit >= end) {
            return {NO_ROW, 0, 0, 0, false};
        }
        int index = unit++ - start[row] - 1;
        int left = schedule.position[row] + 1 - index * DECODE_TILE;
        return {row, batch.pages[schedule.first_page[row] + index / PAGE_TILES], index % PAGE_TILES,
                min(left, DECODE_TILE), left <= DECODE_TILE};
    }
};

DEVICE_INLINE void prefetch_tile(const mla_args &args, const tile &tile) {
    if (tile.row != NO_ROW) {
        bulk_prefetch(mla_cache_line(args, tile.page, tile.place * DECODE_TILE),
                      tile.tokens * MLA_LINE_BYTES(args.fp8_cache));
    }
}

DEVICE_INLINE void await_empty(tile_ring &ring, unsigned step) {
    barrier_wait(shared_address(&ring.empty[step % TILE_STAGES]), (step / TILE_STAGES + 1) % 2);
}

// One thread, for a bf16 cache. The copy engine makes the zeros, from a start that is out of range.
DEVICE_INLINE void copy_tiles(tile_ring &ring, cursor tiles, const CUtensorMap &cache) {
    for (unsigned step = 0;; step++) {
        tile now = tiles.next();
        if (now.row == NO_ROW) {
            return;
        }
        if (now.last) {
            wait_for_prior_kernels();
        }
        await_empty(ring, step);
        uint32_t full = shared_address(&ring.full[step % TILE_STAGES]);
        barrier_arrive_expecting(full, sizeof ring.tiles[0]);
        asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     ".L2::cache_hint [%0], [%1, {0, %2, 0, %3, %4}], [%5], %6;" ::"r"(
                         shared_address(ring.tiles[step % TILE_STAGES])),
                     "l"(&cache), "r"(now.tokens - DECODE_TILE), "r"(now.place), "r"(now.page),
                     "r"(full), "l"(EVICT_FIRST)
                     : "memory");
    }
}

// One thread's part of an FP8 tile: the same eight latent columns of every other line, and the
// same piece of every sixteenth shared key.
struct narrow_tile {
    static constexpr int LATENT_THREADS = MLA_LATENT_DIM / PIECE;
    static constexpr int LATENT_STEP = WARPGROUP / LATENT_THREADS;
    static constexpr int KEY_STEP = WARPGROUP / KEY_PIECES;

    unsigned thread = threadIdx.x % WARPGROUP;
    uint2 latents[DECODE_TILE / LATENT_STEP];
    uint4 keys[DECODE_TILE / KEY_STEP];

    DEVICE_INLINE void load(const mla_args &args, const tile &tile) {
        constexpr int LINE_BYTES = MLA_FP8_LINE_BYTES;
        int blank = DECODE_TILE - tile.tokens;
        const char *start = mla_cache_line(args, tile.page, tile.place * DECODE_TILE - blank);
#pragma unroll
        for (int i = 0; i < DECODE_TILE / LATENT_STEP; i++) {
            int line = i * LATENT_STEP + thread / LATENT_THREADS;
            const auto *from = reinterpret_cast<const uint2 *>(start + line * LINE_BYTES);
            latents[i] = line >= blank ? __ldcg(from + thread % LATENT_THREADS) : uint2{};
        }
#pragma unroll
        for (int i = 0; i < DECODE_TILE / KEY_STEP; i++) {
            int line = i * KEY_STEP + thread / KEY_PIECES;
            const auto *from =
                reinterpret_cast<const uint4 *>(start + line * LINE_BYTES + MLA_LATENT_DIM);
            keys[i] = line >= blank ? __ldcg(from + thread % KEY_PIECES) : uint4{};
        }
    }

    DEVICE_INLINE void store(char (&panels)[CACHE_PANELS][TILE_PANEL_BYTES], uint4 scales) const {
        auto *latent_panel = reinterpret_cast<uint4 *>(panels[thread % LATENT_THREADS / 8]);
        auto *key_panel = reinterpret_cast<uint4 *>(panels[LATENT_PANELS]);
#pragma unroll
        for (int i = 0; i < DECODE_TILE / LATENT_STEP; i++) {
            int line = i * LATENT_STEP + thread / LATENT_THREADS;
            latent_panel[line * 8 + (thread ^ line) % 8] = mla_widen(latents[i], scales);
        }
#pragma unroll
        for (int i = 0; i < DECODE_TILE / KEY_STEP; i++) {
            int line = i * KEY_STEP + thread / KEY_PIECES;
            key_panel[line * 8 + (thread ^ line) % 8] = keys[i];
        }
    }
};

// A warpgroup, for an FP8 cache. Registers hold only one tile, so the next two are asked into L2.
DEVICE_INLINE void widen_tiles(tile_ring &ring, cursor tiles, const mla_args &args) {
    narrow_tile own;
    uint4 scales = mla_widening_scales(args, own.thread % narrow_tile::LATENT_THREADS);
    tile now = tiles.next();
    tile next = tiles.next();
    if (own.thread == 0) {
        prefetch_tile(args, next);
    }
    for (unsigned step = 0; now.row != NO_ROW; step++) {
        if (now.last) {
            wait_for_prior_kernels();
        }
        own.load(args, now);
        now = next;
        next = tiles.next();
        if (own.thread == 0) {
            prefetch_tile(args, next);
        }
        await_empty(ring, step);
        own.store(ring.tiles[step % TILE_STAGES], scales);
        async_fence();
        barrier_arrive(shared_address(&ring.full[step % TILE_STAGES]));
    }
}
