// Attention of absorbed queries over the paged cache. A block on each multiprocessor has one
// warpgroup that computes and one that brings tiles (mla_tiles.cuh).
//
// Tiling. Both products are transposed, so that tokens and latent columns fill wgmma's 64 rows
// and 32 heads waste nothing: scores[64 tokens][32] = tile . queries, then
// sums[512][32] += transposed tile . weights.
//
// Memory. Shared memory holds two 72 KB tiles, one row's queries and one tile's weights.
//
// Barriers. Each tile has a `full` and an `empty`, and queries arrive on `queries_ready`. The
// computing warps meet twice a tile: to share their maxima, and then their weights.
#include "kernels/cuda/mla_tiles.cuh"

namespace {

constexpr int WARPS = WARPGROUP / WARP;
constexpr int QUERY_PANEL_BYTES = HEAD_GROUP * PANEL_LINE_BYTES;
constexpr int LANE_HEADS = HEAD_GROUP / 4;
constexpr int FRAGMENT = HEAD_GROUP / 2; // A thread's part of a 64 x 32 product.
constexpr int COMPUTE_REGISTERS = 200;

// Few enough to leave room for the kernels before and after this one.
template <bool FP8>
constexpr int LOAD_REGISTERS = FP8 ? 136 : 40;

struct shared_memory {
    tile_ring ring;
    char queries[CACHE_PANELS][QUERY_PANEL_BYTES];
    char weights[QUERY_PANEL_BYTES];
    float maxima[WARPS][4][LANE_HEADS];
    float totals[WARPS][4][LANE_HEADS];
    uint64_t queries_ready;
    struct schedule schedule;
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

DEVICE_INLINE void score(float (&scores)[FRAGMENT], const shared_memory &shared, int stage) {
    uint64_t tile = swizzled_operand(shared_address(shared.ring.tiles[stage]));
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
    int blank = DECODE_TILE - tile.tokens;
    float maxima[LANE_HEADS];
#pragma unroll
    for (int head = 0; head < LANE_HEADS; head++) {
        float &upper = scores[fragment_index(head, 0)];
        float &lower = scores[fragment_index(head, 1)];
        upper = line >= blank ? upper * MLA_SCORE_SCALE : -INFINITY;
        lower = line + 8 >= blank ? lower * MLA_SCORE_SCALE : -INFINITY;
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
    uint64_t tile = swizzled_operand(shared_address(shared.ring.tiles[stage]), TILE_PANEL_BYTES);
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
    named_sync(FIRST_GROUP_BARRIER, WARPGROUP);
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

DEVICE_INLINE void attend(shared_memory &shared, cursor tiles, const absorbed_work &work) {
    tile now = tiles.next();
    wait_for_prior_kernels();
    fetch_queries(shared, work, now.row);
    for (unsigned step = 0, rows_done = 0; now.row != NO_ROW; rows_done++) {
        int row = now.row;
        running run = {};
#pragma unroll
        for (float &maximum : run.maximum) {
            maximum = -INFINITY;
        }
        do {
            tile next = tiles.next();
            int stage = step % TILE_STAGES;
            float scores[FRAGMENT];
            barrier_wait(shared_address(&shared.ring.full[stage]), step++ / TILE_STAGES % 2);
            barrier_wait(shared_address(&shared.queries_ready), rows_done % 2);
            score(scores, shared, stage);
            mask_and_share_maxima(scores, shared, now);
            named_sync(FIRST_GROUP_BARRIER, WARPGROUP);
            if (next.row != row) {
                fetch_queries(shared, work, next.row);
            }
            weigh(run, scores, shared);
            named_sync(FIRST_GROUP_BARRIER, WARPGROUP);
            add_latents(run, shared, stage);
            if (threadIdx.x % WARP == 0) {
                barrier_arrive(shared_address(&shared.ring.empty[stage]));
            }
            now = next;
        } while (now.row == row);
        store_partial(run, shared, work, row);
    }
}

DEVICE_INLINE void prepare(shared_memory &shared, const batch &batch, int blocks, int loaders) {
    if (threadIdx.x < WARPGROUP) {
        int share = split_rows(shared.schedule.split, batch, blocks);
        if (threadIdx.x == 0) {
            shared.schedule.share = share;
        }
    } else {
        for (int i = threadIdx.x - WARPGROUP; i < batch.row_count; i += WARPGROUP) {
            shared.schedule.position[i] = batch.rows[i].position;
            shared.schedule.first_page[i] = batch.rows[i].first_page;
        }
    }
    if (threadIdx.x == 2 * WARPGROUP - 1) {
        for (int stage = 0; stage < TILE_STAGES; stage++) {
            barrier_init(shared_address(&shared.ring.full[stage]), loaders);
            barrier_init(shared_address(&shared.ring.empty[stage]), WARPS);
        }
        barrier_init(shared_address(&shared.queries_ready), 1);
        async_fence();
    }
    __syncthreads();
}

template <bool FP8>
__global__ __maxnreg__((COMPUTE_REGISTERS + LOAD_REGISTERS<FP8>) /
                       2) void mla_decode_kernel(const __grid_constant__ CUtensorMap cache,
                                                 mla_args args, absorbed_work work) {
    extern __shared__ __align__(1024) char memory[];
    shared_memory &shared = *reinterpret_cast<shared_memory *>(memory);
    let_next_kernel_start();
    if (!FP8 && threadIdx.x == WARPGROUP) {
        asm volatile("prefetch.tensormap [%0];" ::"l"(&cache));
    }
    prepare(shared, args.batch, work.blocks, FP8 ? WARPGROUP : 1);
    if (threadIdx.x < WARPGROUP) {
        registers_raise<COMPUTE_REGISTERS>();
        attend(shared, {shared.schedule, args.batch}, work);
    } else {
        registers_lower<LOAD_REGISTERS<FP8>>();
        if (FP8) {
            widen_tiles(shared.ring, {shared.schedule, args.batch}, args);
        } else if (threadIdx.x == WARPGROUP) {
            copy_tiles(shared.ring, {shared.schedule, args.batch}, cache);
        }
    }
}

CUtensorMap cache_map(struct queue *queue, const mla_args &args) {
    constexpr uint64_t LINE_BYTES = MLA_BF16_LINE_BYTES;
    return tensor_map(queue, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, args.cache,
                      {{PANEL, 0, PANEL},
                       {DECODE_TILE, LINE_BYTES, DECODE_TILE},
                       {CACHE_PANELS, PANEL_LINE_BYTES, CACHE_PANELS},
                       {PAGE_TILES, DECODE_TILE * LINE_BYTES, 1},
                       {uint64_t(args.page_count), args.page_bytes, 1}});
}

} // namespace

void mla_decode(struct queue *queue, const mla_args &args, const absorbed_work &work) {
    dim3 grid(work.blocks, work.padded_heads / HEAD_GROUP);
    launch_shape shape = {grid, 2 * WARPGROUP, sizeof(shared_memory)};
    if (args.fp8_cache) {
        launch(queue, mla_decode_kernel<true>, shape, {}, args, work);
    } else {
        launch(queue, mla_decode_kernel<false>, shape, cache_map(queue, args), args, work);
    }
}
