// Attention of absorbed queries over the paged cache: one warpgroup on each multiprocessor.
//
// Tiling. Both products are transposed, so that tokens and latent columns fill wgmma's 64 rows
// and 32 heads waste nothing: scores[64 tokens][32] = tile . queries, then
// sums[512][32] += transposed tile . weights.
//
// Memory. Shared memory holds two 72 KB tiles, the queries and the weights. A row's last tile is
// fetched from before its start, so that the copy engine fills its first lines with zeros and
// never reads past the length. Its line 0 then gets the new token, the only thing in the cache
// that has to wait for the kernel before.
//
// Barriers. Thread 0 starts all copies, which end on `tile_ready` and `queries_ready`. Each tile
// has three __syncthreads(): for the warps' maxima, for the weights, and before its refill.
#include "kernels/cuda/mla_absorbed.cuh"

namespace {

constexpr int WARPS = WARPGROUP / WARP;
constexpr int STAGES = 2;
constexpr int PANELS = MLA_CACHE_DIM / PANEL;
constexpr int LATENT_PANELS = MLA_LATENT_DIM / PANEL;
constexpr int PAGE_TILES = PAGE_TOKENS / DECODE_TILE;
constexpr int TILE_PANEL_BYTES = DECODE_TILE * PANEL_LINE_BYTES;
constexpr int QUERY_PANEL_BYTES = HEAD_GROUP * PANEL_LINE_BYTES;
constexpr int LANE_HEADS = HEAD_GROUP / 4;
constexpr int FRAGMENT = HEAD_GROUP / 2; // A thread's part of a 64 x 32 product.
constexpr int NO_ROW = -1;

struct shared_memory {
    char tiles[STAGES][PANELS][TILE_PANEL_BYTES];
    char queries[PANELS][QUERY_PANEL_BYTES];
    char weights[QUERY_PANEL_BYTES];
    float maxima[WARPS][4][LANE_HEADS];
    float totals[WARPS][4][LANE_HEADS];
    uint64_t tile_ready[STAGES];
    uint64_t queries_ready;
    int position[MAX_BATCH_ROWS];
    int first_page[MAX_BATCH_ROWS];
    struct split split;
};

// Lane 4g + t holds lines g and g + 8 of its warp's 16, for heads 8j + 2t and 8j + 2t + 1.
struct running {
    float sums[LATENT_PANELS][FRAGMENT];
    float maximum[LANE_HEADS];
    float total[LANE_HEADS]; // Over this thread's tokens alone.
};

DEVICE_INLINE constexpr int fragment_index(int lane_head, int half) {
    return lane_head / 2 * 4 + half * 2 + lane_head % 2;
}

DEVICE_INLINE int group_head(int lane_head) {
    return lane_head / 2 * 8 + threadIdx.x % 4 * 2 + lane_head % 2;
}

struct tile {
    int row;
    int page;
    int place;  // Among the page's tiles.
    int cached; // Tokens before the new one. Under DECODE_TILE in a row's last tile alone.
};

struct cursor {
    int unit;
    int end;
    int row;
};

DEVICE_INLINE tile next_tile(cursor &at, const shared_memory &shared, const batch &batch) {
    const int *start = shared.split.start;
    if (at.unit < at.end && at.unit >= start[at.row + 1]) {
        at.row = last_at_most(batch.row_count, at.unit, [&](int i) { return start[i]; });
        at.unit = max(at.unit, start[at.row] + 1);
    }
    if (at.unit >= at.end) {
        return {NO_ROW, 0, 0, 0};
    }
    int index = at.unit++ - start[at.row] - 1;
    return {at.row, batch.pages[shared.first_page[at.row] + index / PAGE_TILES], index % PAGE_TILES,
            min(shared.position[at.row] - index * DECODE_TILE, DECODE_TILE)};
}

DEVICE_INLINE void fetch_tile(shared_memory &shared, const CUtensorMap &cache, const tile &tile,
                              int stage) {
    if (threadIdx.x != 0 || tile.row == NO_ROW) {
        return;
    }
    uint32_t barrier = shared_address(&shared.tile_ready[stage]);
    barrier_arrive_expecting(barrier, sizeof shared.tiles[stage]);
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".L2::cache_hint [%0], [%1, {0, %2, 0, %3, %4}], [%5], %6;" ::"r"(
                     shared_address(shared.tiles[stage])),
                 "l"(&cache), "r"(tile.cached - DECODE_TILE), "r"(tile.place), "r"(tile.page),
                 "r"(barrier), "l"(EVICT_FIRST)
                 : "memory");
}

DEVICE_INLINE void fetch_queries(shared_memory &shared, const absorbed_work &work, int row) {
    if (threadIdx.x != 0 || row == NO_ROW) {
        return;
    }
    uint32_t barrier = shared_address(&shared.queries_ready);
    int first_head = row * work.padded_heads + blockIdx.y * HEAD_GROUP;
    barrier_arrive_expecting(barrier, sizeof shared.queries);
    bulk_load(shared_address(shared.queries), work.queries + first_head * MLA_CACHE_DIM,
              sizeof shared.queries, barrier);
}

DEVICE_INLINE void await_tile(shared_memory &shared, const mla_args &args, const tile &tile,
                              int step) {
    constexpr int LINE_PIECES = MLA_CACHE_DIM / PIECE;
    int stage = step % STAGES;
    uint32_t barrier = shared_address(&shared.tile_ready[stage]);
    if (tile.cached == DECODE_TILE) {
        barrier_wait(barrier, step / STAGES % 2);
        return;
    }
    const uint4 *line = mla_cache_line(args, tile.page, tile.place * DECODE_TILE + tile.cached);
    uint4 piece = load_piece(line + threadIdx.x % LINE_PIECES);
    barrier_wait(barrier, step / STAGES % 2);
    if (threadIdx.x < LINE_PIECES) {
        reinterpret_cast<uint4 *>(shared.tiles[stage][threadIdx.x / 8])[threadIdx.x % 8] = piece;
    }
    async_fence();
    __syncthreads();
}

DEVICE_INLINE void score(float (&scores)[FRAGMENT], const shared_memory &shared, int stage) {
    uint64_t tile = swizzled_operand(shared_address(shared.tiles[stage]));
    uint64_t queries = swizzled_operand(shared_address(shared.queries));
    wgmma_fence();
#pragma unroll
    for (int depth = 0; depth < MLA_CACHE_DIM; depth += STEP) {
        wgmma(scores, tile + along_lines(depth, TILE_PANEL_BYTES),
              queries + along_lines(depth, QUERY_PANEL_BYTES), depth > 0);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin_registers(scores);
}

// Reduces over a warp's tokens, and leaves the result in `warps`.
template <typename Operation>
DEVICE_INLINE void share_with_block(float (&warps)[WARPS][4][LANE_HEADS],
                                    const float (&values)[LANE_HEADS], Operation operation) {
#pragma unroll
    for (int head = 0; head < LANE_HEADS; head++) {
        float value = values[head];
#pragma unroll
        for (int distance = 4; distance < WARP; distance *= 2) {
            value = operation(value, __shfl_xor_sync(ALL_LANES, value, distance));
        }
        if (threadIdx.x % WARP < 4) {
            warps[threadIdx.x / WARP][threadIdx.x % 4][head] = value;
        }
    }
}

DEVICE_INLINE void mask_and_share_maxima(float (&scores)[FRAGMENT], shared_memory &shared,
                                         const tile &tile) {
    int line = threadIdx.x / WARP * 16 + threadIdx.x % WARP / 4;
    int first_cached = DECODE_TILE - tile.cached;
    float maxima[LANE_HEADS];
#pragma unroll
    for (int head = 0; head < LANE_HEADS; head++) {
        float &upper = scores[fragment_index(head, 0)];
        float &lower = scores[fragment_index(head, 1)];
        upper = line == 0 || line >= first_cached ? upper * MLA_SCORE_SCALE : -INFINITY;
        lower = line + 8 >= first_cached ? lower * MLA_SCORE_SCALE : -INFINITY;
        maxima[head] = fmaxf(upper, lower);
    }
    share_with_block(shared.maxima, maxima, [](float a, float b) { return fmaxf(a, b); });
}

// Brings the running results to the new maxima, and leaves weights[head][token] in shared memory.
DEVICE_INLINE void weigh(running &run, float (&scores)[FRAGMENT], shared_memory &shared) {
    int lane = threadIdx.x % WARP;
#pragma unroll
    for (int head = 0; head < LANE_HEADS; head++) {
        float maximum = run.maximum[head];
#pragma unroll
        for (int warp = 0; warp < WARPS; warp++) {
            maximum = fmaxf(maximum, shared.maxima[warp][lane % 4][head]);
        }
        float shrink = exp2_fast(run.maximum[head] - maximum);
        run.maximum[head] = maximum;
        run.total[head] *= shrink;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int i = fragment_index(head, half);
            scores[i] = exp2_fast(scores[i] - maximum);
            run.total[head] += scores[i];
#pragma unroll
            for (auto &sums : run.sums) {
                sums[i] *= shrink;
            }
        }
    }
#pragma unroll
    for (int part = 0; part < 2; part++) {
        const float *values = scores + part * 8;
        int head = part * 16 + lane / 16 * 8 + lane % 8;
        int piece = (threadIdx.x / WARP * 2 + lane / 8 % 2) ^ (lane % 8);
        asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                         shared_address(shared.weights) + head * PANEL_LINE_BYTES + piece * 16),
                     "r"(pack_bf16(values[0], values[1])), "r"(pack_bf16(values[2], values[3])),
                     "r"(pack_bf16(values[4], values[5])), "r"(pack_bf16(values[6], values[7]))
                     : "memory");
    }
    async_fence();
}

DEVICE_INLINE void add_latents(running &run, const shared_memory &shared, int stage) {
    uint64_t tile = swizzled_operand(shared_address(shared.tiles[stage]), TILE_PANEL_BYTES);
    uint64_t weights = swizzled_operand(shared_address(shared.weights));
#pragma unroll
    for (auto &sums : run.sums) {
        pin_registers(sums);
    }
    wgmma_fence();
#pragma unroll
    for (int depth = 0; depth < DECODE_TILE; depth += STEP) {
#pragma unroll
        for (int panel = 0; panel < LATENT_PANELS; panel++) {
            wgmma<0, 1>(run.sums[panel], tile + across_lines(depth) + panel * TILE_PANEL_BYTES / 16,
                        weights + along_lines(depth, QUERY_PANEL_BYTES), true);
        }
    }
    wgmma_commit();
    wgmma_wait<0>();
#pragma unroll
    for (auto &sums : run.sums) {
        pin_registers(sums);
    }
}

// Sums leave in the order that the threads hold them: value 2m + r of piece 16w + 8h + g is latent
// column 64(4h + m) + 16w + 8r + g.
DEVICE_INLINE void store_partial(const running &run, shared_memory &shared,
                                 const absorbed_work &work, int row) {
    int first_head = (blockIdx.x + row) * work.padded_heads + blockIdx.y * HEAD_GROUP;
    int first_piece = threadIdx.x / WARP * 16 + threadIdx.x % WARP / 4;
#pragma unroll
    for (int head = 0; head < LANE_HEADS; head++) {
        bf16 *partial = work.partials + size_t(first_head + group_head(head)) * MLA_LATENT_DIM;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float values[PIECE];
#pragma unroll
            for (int i = 0; i < PIECE; i++) {
                values[i] = run.sums[half * 4 + i / 2][fragment_index(head, i % 2)];
            }
            reinterpret_cast<uint4 *>(partial)[first_piece + half * 8] = pack_piece(values);
        }
    }
    share_with_block(shared.totals, run.total, [](float a, float b) { return a + b; });
    __syncthreads();
    if (threadIdx.x < 4) {
#pragma unroll
        for (int head = 0; head < LANE_HEADS; head++) {
            float total = 0;
#pragma unroll
            for (int warp = 0; warp < WARPS; warp++) {
                total += shared.totals[warp][threadIdx.x][head];
            }
            work.softmax[first_head + group_head(head)] = {run.maximum[head], total};
        }
    }
}

DEVICE_INLINE cursor start_block(shared_memory &shared, const batch &batch, int blocks) {
    if (threadIdx.x == 0) {
        for (uint64_t &barrier : shared.tile_ready) {
            barrier_init(shared_address(&barrier), 1);
        }
        barrier_init(shared_address(&shared.queries_ready), 1);
        async_fence();
    }
    for (int i = threadIdx.x; i < batch.row_count; i += WARPGROUP) {
        shared.position[i] = batch.rows[i].position;
        shared.first_page[i] = batch.rows[i].first_page;
    }
    int share = split_rows(shared.split, batch, blocks);
    int first = blockIdx.x * share;
    return {first, min(first + share, shared.split.start[MAX_BATCH_ROWS]), NO_ROW};
}

__global__ __maxnreg__(208) void mla_decode_kernel(const __grid_constant__ CUtensorMap cache,
                                                   mla_args args, absorbed_work work) {
    extern __shared__ __align__(1024) char memory[];
    shared_memory &shared = *reinterpret_cast<shared_memory *>(memory);
    let_next_kernel_start();
    cursor at = start_block(shared, args.batch, work.blocks);
    tile now = next_tile(at, shared, args.batch);
    tile next = next_tile(at, shared, args.batch);
    fetch_tile(shared, cache, now, 0);
    fetch_tile(shared, cache, next, 1);
    wait_for_prior_kernels();
    fetch_queries(shared, work, now.row);

    for (int step = 0, rows_done = 0; now.row != NO_ROW; rows_done++) {
        int row = now.row;
        running run = {};
#pragma unroll
        for (float &maximum : run.maximum) {
            maximum = -INFINITY;
        }
        do {
            tile after = next_tile(at, shared, args.batch);
            int stage = step % STAGES;
            float scores[FRAGMENT];
            await_tile(shared, args, now, step++);
            barrier_wait(shared_address(&shared.queries_ready), rows_done % 2);
            score(scores, shared, stage);
            mask_and_share_maxima(scores, shared, now);
            __syncthreads();
            if (next.row != row) {
                fetch_queries(shared, work, next.row);
            }
            weigh(run, scores, shared);
            __syncthreads();
            add_latents(run, shared, stage);
            __syncthreads();
            fetch_tile(shared, cache, after, stage);
            now = next;
            next = after;
        } while (now.row == row);
        store_partial(run, shared, work, row);
    }
}

} // namespace

void mla_decode(struct queue *queue, const mla_args &args, const absorbed_work &work) {
    CUtensorMap cache = tensor_map(queue, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, args.cache,
                                   {{PANEL, 0, PANEL},
                                    {DECODE_TILE, MLA_LINE_BYTES, DECODE_TILE},
                                    {PANELS, PANEL_LINE_BYTES, PANELS},
                                    {PAGE_TILES, DECODE_TILE * MLA_LINE_BYTES, 1},
                                    {uint64_t(args.page_count), args.page_bytes, 1}});
    dim3 grid(work.blocks, work.padded_heads / HEAD_GROUP);
    launch(queue, mla_decode_kernel, {grid, WARPGROUP, sizeof(shared_memory)}, cache, args, work);
}
