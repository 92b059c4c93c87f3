// Brings one block's share of the paged cache into shared memory as swizzled bf16 tiles.
//
// A tile is eight bands of eight lines, and each warp sees to two bands. A band is one copy of one
// run of bytes. An FP8 band
// lands in the last five of its nine panels and is widened in place.
//
// A row's last tile is fetched from before its start, so the copy engine fills its first lines with
// zeros and reads nothing past the length. Its line 0 then gets the new token, which is made here,
// so no copy has to wait for the kernels before.
#pragma once

#include "kernels/cuda/mla_absorbed.cuh"
#include "kernels/cuda/mla_cache.cuh"

constexpr int TILE_STAGES = 2;
constexpr int CACHE_PANELS = MLA_CACHE_DIM / PANEL;
constexpr int LATENT_PANELS = MLA_LATENT_DIM / PANEL;
constexpr int PAGE_TILES = PAGE_TOKENS / DECODE_TILE;
constexpr int BAND_LINES = 8;
constexpr int WARP_BANDS = DECODE_TILE / BAND_LINES / GROUP_WARPS;
constexpr int NO_ROW = -1;

// Piece p of line l lies at [l][p ^ l].
using band = uint4[CACHE_PANELS][BAND_LINES][PANEL / PIECE];

struct tile_feed {
    alignas(1024) band tiles[TILE_STAGES][DECODE_TILE / BAND_LINES];
    bf16 gains[MLA_LATENT_DIM];
    uint64_t landed[TILE_STAGES];
    int position[MAX_BATCH_ROWS];
    int first_page[MAX_BATCH_ROWS];
    struct split split;
};

struct tile {
    int row;    // NO_ROW after the block's last tile.
    int page;   // In lane 0 alone, so that no thread waits for it before the copy.
    int place;  // Among the page's tiles.
    int cached; // Tokens before the new one. Under DECODE_TILE in a row's last tile alone.
};

struct cursor {
    int unit;
    int end;
    int row;
};

// Lines are odd multiples of 128 bytes, and fetching 256 at a time loses a tenth of the bandwidth.
inline CUtensorMap cache_map(struct queue *queue, const mla_args &args) {
    uint32_t line_bytes = MLA_LINE_BYTES(args.fp8_cache);
    uint32_t panels = line_bytes / PANEL_LINE_BYTES;
    return tensor_map(queue, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, args.cache,
                      {{PANEL, 0, PANEL},
                       {DECODE_TILE, line_bytes, BAND_LINES},
                       {panels, PANEL_LINE_BYTES, panels},
                       {PAGE_TILES, uint64_t(DECODE_TILE) * line_bytes, 1},
                       {uint64_t(args.page_count), args.page_bytes, 1}},
                      CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
}

// Ends with a __syncthreads().
DEVICE_INLINE cursor open_feed(tile_feed &feed, const mla_args &args, const CUtensorMap &cache,
                               int blocks) {
    if (threadIdx.x == WARPGROUP - 1) {
        asm volatile("prefetch.tensormap [%0];" ::"l"(&cache));
        for (uint64_t &barrier : feed.landed) {
            barrier_init(shared_address(&barrier), GROUP_WARPS);
        }
        async_fence();
    }
#pragma unroll 1
    for (int i = threadIdx.x; i < args.batch.row_count; i += WARPGROUP) {
        feed.position[i] = args.batch.rows[i].position;
        feed.first_page[i] = args.batch.rows[i].first_page;
    }
    int share = split_rows(feed.split, args.batch, blocks);
    int first = blockIdx.x * share;
    return {first, min(first + share, feed.split.start[MAX_BATCH_ROWS]), NO_ROW};
}

// A __syncthreads() must follow.
DEVICE_INLINE void load_gains(tile_feed &feed, const mla_args &args) {
    static_assert(sizeof feed.gains == WARPGROUP * sizeof(uint2));
    const auto *gains = reinterpret_cast<const uint2 *>(args.weights.latent_norm.gain);
    reinterpret_cast<uint2 *>(feed.gains)[threadIdx.x] = gains[threadIdx.x];
}

DEVICE_INLINE tile next_tile(cursor &at, const tile_feed &feed, const batch &batch) {
    const int *start = feed.split.start;
    if (at.unit < at.end && at.unit >= start[at.row + 1]) {
        at.row = last_at_most(batch.row_count, at.unit, [&](int i) { return start[i]; });
        at.unit = max(at.unit, start[at.row] + 1);
    }
    if (at.unit >= at.end) {
        return {NO_ROW, 0, 0, 0};
    }
    int index = at.unit++ - start[at.row] - 1;
    const int *page = batch.pages + feed.first_page[at.row] + index / PAGE_TILES;
    return {at.row, threadIdx.x % WARP == 0 ? *page : 0, index % PAGE_TILES,
            min(feed.position[at.row] - index * DECODE_TILE, DECODE_TILE)};
}

DEVICE_INLINE void fetch_tile(tile_feed &feed, const mla_args &args, const CUtensorMap &cache,
                              const tile &tile, int stage) {
    if (threadIdx.x % WARP != 0 || tile.row == NO_ROW) {
        return;
    }
    int band_bytes = BAND_LINES * MLA_LINE_BYTES(args.fp8_cache);
    uint32_t landed = shared_address(&feed.landed[stage]);
    barrier_arrive_expecting(landed, WARP_BANDS * band_bytes);
#pragma unroll
    for (int i = 0; i < WARP_BANDS; i++) {
        int own = threadIdx.x / WARP * WARP_BANDS + i;
        uint32_t to = shared_address(feed.tiles[stage] + own + 1) - band_bytes;
        int line = own * BAND_LINES + tile.cached - DECODE_TILE;
        asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     ".L2::cache_hint [%0], [%1, {0, %2, 0, %3, %4}], [%5], %6;" ::"r"(to),
                     "l"(&cache), "r"(line), "r"(tile.place), "r"(tile.page), "r"(landed),
                     "l"(EVICT_FIRST)
                     : "memory");
    }
}

DEVICE_INLINE uint4 &band_piece(band &band, int line, unsigned piece) {
    return band[piece / 8][line][piece % 8 ^ line];
}

DEVICE_INLINE void widen_band(band &band, const uint4 (&factors)[LANE_PIECES]) {
    constexpr int FIRST_NARROW_PIECE = (MLA_BF16_LINE_BYTES - MLA_FP8_LINE_BYTES) / sizeof(uint4);
    unsigned lane = threadIdx.x % WARP;
    uint2 narrow[BAND_LINES][LANE_PIECES];
#pragma unroll
    for (int line = 0; line < BAND_LINES; line++) {
#pragma unroll
        for (int i = 0; i < LANE_PIECES; i++) {
            uint4 &both = band_piece(band, line, FIRST_NARROW_PIECE + (i * WARP + lane) / 2);
            narrow[line][i] = reinterpret_cast<uint2 *>(&both)[lane % 2];
        }
    }
    __syncwarp();
#pragma unroll
    for (int line = 0; line < BAND_LINES; line++) {
#pragma unroll
        for (int i = 0; i < LANE_PIECES; i++) {
            band_piece(band, line, i * WARP + lane) = mla_widen(narrow[line][i], factors[i]);
        }
    }
}

// For the first warp, whose band holds line 0.
DEVICE_INLINE void add_new_token(tile_feed &feed, const mla_args &args, band &first, int row,
                                 bool appends) {
    char *cached = mla_cache_line(args, feed.first_page[row], feed.position[row]);
    new_line line = mla_make_line(args, row, feed.gains);
#pragma unroll
    for (int i = 0; i < LANE_PIECES; i++) {
        band_piece(first, 0, i * WARP + threadIdx.x) = line.latent[i];
    }
    if (threadIdx.x < KEY_PIECES) {
        band_piece(first, 0, LANE_PIECES * WARP + threadIdx.x) = line.key;
    }
    async_fence(); // Before the store, which the fence would wait for.
    if (appends) {
        mla_store_line(args, cached, line);
    }
}

DEVICE_INLINE void widen_tile(tile_feed &feed, int stage) {
    uint4 factors[LANE_PIECES];
#pragma unroll
    for (int i = 0; i < LANE_PIECES; i++) {
        factors[i] = mla_widening_factors(lane_gains(feed.gains, i));
    }
#pragma unroll 1
    for (int i = 0; i < WARP_BANDS; i++) {
        widen_band(feed.tiles[stage][threadIdx.x / WARP * WARP_BANDS + i], factors);
    }
    async_fence();
    __syncwarp();
}

// Returns once `tile`, the block's number `step`, is whole. With `appends`, its new token also goes
// into the cache.
DEVICE_INLINE void await_tile(tile_feed &feed, const mla_args &args, const tile &tile,
                              unsigned step, bool appends) {
    int stage = step % TILE_STAGES;
    barrier_wait(shared_address(&feed.landed[stage]), step / TILE_STAGES % 2);
    if (args.fp8_cache) {
        widen_tile(feed, stage);
    }
    bool last = tile.cached < DECODE_TILE;
    if (last && threadIdx.x < WARP) {
        add_new_token(feed, args, feed.tiles[stage][0], tile.row, appends);
    }
    if (last || args.fp8_cache) {
        __syncthreads();
    }
}
