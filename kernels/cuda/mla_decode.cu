// Attention of absorbed queries over the paged cache: one warpgroup on each multiprocessor.
//
// Tiling. Both products are transposed, so that tokens and latent columns fill wgmma's 64 rows
// and 32 heads waste nothing: scores[64 tokens][32] = tile . queries, then
// sums[512][32] += transposed tile . weights.
//
// Memory. Shared memory holds two 72 KB tiles (mla_tiles.cuh), one row's queries and one tile's
// weights.
//
// Barriers. Queries arrive in three parts, each on its `queries_ready`, so that the first product
// starts early. Each tile has three __syncthreads(): for the warps' maxima, for the weights, and
// before its refill.
#include "kernels/cuda/mla_tiles.cuh"

namespace {

constexpr int QUERY_PANEL_BYTES = HEAD_GROUP * PANEL_LINE_BYTES;
constexpr int BAND_PANEL_BYTES = BAND_LINES * PANEL_LINE_BYTES;
constexpr int QUERY_PARTS = 3;
constexpr int PART_DEPTH = MLA_CACHE_DIM / QUERY_PARTS;
constexpr int LANE_HEADS = HEAD_GROUP / 4;
constexpr int FRAGMENT = HEAD_GROUP / 2; // A thread's part of a 64 x 32 product.

struct shared_memory {
    tile_feed feed;
    alignas(1024) bf16 queries[QUERY_PARTS][PART_DEPTH * HEAD_GROUP];
    char weights[QUERY_PANEL_BYTES];
    float maxima[GROUP_WARPS][4][LANE_HEADS];
    float totals[GROUP_WARPS][4][LANE_HEADS];
    uint64_t queries_ready[QUERY_PARTS];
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
    if (threadIdx.x != WARP || row == NO_ROW) {
        return;
    }
    int first_head = row * work.padded_heads + blockIdx.y * HEAD_GROUP;
    const bf16 *from = work.queries + first_head * MLA_CACHE_DIM;
#pragma unroll
    for (int part = 0; part < QUERY_PARTS; part++) {
        uint32_t ready = shared_address(&shared.queries_ready[part]);
        barrier_arrive_expecting(ready, sizeof shared.queries[part]);
        bulk_load(shared_address(shared.queries[part]), from + part * PART_DEPTH * HEAD_GROUP,
                  sizeof shared.queries[part], ready);
    }
}

// Its groups of eight lines lie a whole band apart.
DEVICE_INLINE uint64_t tile_operand(const shared_memory &shared, int stage) {
    constexpr uint64_t FURTHER = uint64_t((sizeof(band) - BAND_PANEL_BYTES) / 16) << 32;
    return swizzled_operand(shared_address(shared.feed.tiles[stage])) + FURTHER;
}

DEVICE_INLINE void score(float (&scores)[FRAGMENT], const shared_memory &shared, int stage,
                         int query_phase) {
    uint64_t tile = tile_operand(shared, stage);
    uint64_t queries = swizzled_operand(shared_address(shared.queries));
#pragma unroll
    for (int depth = 0; depth < MLA_CACHE_DIM; depth += STEP) {
        if (depth % PART_DEPTH == 0) {
            barrier_wait(shared_address(&shared.queries_ready[depth / PART_DEPTH]), query_phase);
            wgmma_fence();
        }
        wgmma(scores, tile + along_lines(depth, BAND_PANEL_BYTES),
              queries + along_lines(depth, QUERY_PANEL_BYTES), depth > 0);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin_registers(scores);
}

// Reduces over a warp's tokens, and leaves the result in `warps`.
template <typename Operation>
DEVICE_INLINE void share_with_block(float (&warps)[GROUP_WARPS][4][LANE_HEADS],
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
    int blank = DECODE_TILE - tile.cached;
    float maxima[LANE_HEADS];
#pragma unroll
    for (int head = 0; head < LANE_HEADS; head++) {
        float &upper = scores[fragment_index(head, 0)];
        float &lower = scores[fragment_index(head, 1)];
        upper = line == 0 || line >= blank ? upper * MLA_SCORE_SCALE : -INFINITY;
        lower = line + 8 >= blank ? lower * MLA_SCORE_SCALE : -INFINITY;
        maxima[head] = fmaxf(upper, lower);
    }
    share_with_block(shared.maxima, maxima, larger());
}

// Brings the running results to the new maxima, and leaves weights[head][token] in shared memory.
DEVICE_INLINE void weigh(running &run, float (&scores)[FRAGMENT], shared_memory &shared) {
    int lane = threadIdx.x % WARP;
#pragma unroll
    for (int head = 0; head < LANE_HEADS; head++) {
        float maximum = run.maximum[head];
#pragma unroll
        for (int warp = 0; warp < GROUP_WARPS; warp++) {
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

DEVICE_INLINE void pin_sums(running &run) {
#pragma unroll
    for (auto &sums : run.sums) {
        pin_registers(sums);
    }
}

DEVICE_INLINE void start_sums(running &run, const shared_memory &shared, int stage) {
    uint64_t tile = tile_operand(shared, stage);
    uint64_t weights = swizzled_operand(shared_address(shared.weights));
    pin_sums(run);
    wgmma_fence();
#pragma unroll
    for (int depth = 0; depth < DECODE_TILE; depth += STEP) {
#pragma unroll
        for (int panel = 0; panel < LATENT_PANELS; panel++) {
            int offset = depth / BAND_LINES * sizeof(band) + panel * BAND_PANEL_BYTES;
            wgmma<0, 1>(run.sums[panel], tile + offset / 16,
                        weights + along_lines(depth, QUERY_PANEL_BYTES), true);
        }
    }
    wgmma_commit();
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
    if (threadIdx.x < 4) {
#pragma unroll
        for (int head = 0; head < LANE_HEADS; head++) {
            float total = 0;
#pragma unroll
            for (int warp = 0; warp < GROUP_WARPS; warp++) {
                total += shared.totals[warp][threadIdx.x][head];
            }
            work.softmax[first_head + group_head(head)] = {run.maximum[head], total};
        }
    }
}

__global__ __maxnreg__(216) void mla_decode_kernel(const __grid_constant__ CUtensorMap cache,
                                                   mla_args args, absorbed_work work) {
    extern __shared__ __align__(1024) char memory[];
    shared_memory &shared = *reinterpret_cast<shared_memory *>(memory);
    tile_feed &feed = shared.feed;
    let_next_kernel_start();
    if (threadIdx.x == WARPGROUP - 1) {
        for (uint64_t &barrier : shared.queries_ready) {
            barrier_init(shared_address(&barrier), 1);
        }
    }
    cursor at = open_feed(feed, args, cache, work.blocks);
    tile now = next_tile(at, feed, args.batch);
    tile next = next_tile(at, feed, args.batch);
    fetch_tile(feed, args, cache, now, 0);
    fetch_tile(feed, args, cache, next, 1);
    load_gains(feed, args);
    __syncthreads();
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
            // The shuffle tells the compiler that descriptors can stay in uniform registers.
            int stage = __shfl_sync(ALL_LANES, step % TILE_STAGES, 0);
            await_tile(feed, args, now, step++, !work.appended && blockIdx.y == 0);
            tile after = next_tile(at, feed, args.batch);
            float scores[FRAGMENT];
            score(scores, shared, stage, rows_done % 2);
            mask_and_share_maxima(scores, shared, now);
            __syncthreads();
            weigh(run, scores, shared);
            __syncthreads();
            start_sums(run, shared, stage);
            if (next.row != row) {
                fetch_queries(shared, work, next.row);
                share_with_block(shared.totals, run.total, sum());
            }
            wgmma_wait<0>();
            pin_sums(run);
            __syncthreads();
            fetch_tile(feed, args, cache, after, stage);
            now = next;
            next = after;
        } while (now.row == row);
        store_partial(run, shared, work, row);
    }
}

} // namespace

void mla_decode(struct queue *queue, const mla_args &args, const absorbed_work &work) {
    dim3 grid(work.blocks, work.padded_heads / HEAD_GROUP);
    launch(queue, mla_decode_kernel, {grid, WARPGROUP, sizeof(shared_memory)},
           cache_map(queue, args), args, work);
}
