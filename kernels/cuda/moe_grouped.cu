// Both products of every expert, in one persistent kernel.
//
// Tiling. A tile is 256 rows of weights by one chunk of up to 160 tokens. Weights are wgmma's M and
// tokens its N, so padding stays under 16 tokens an expert. Each of two warpgroups holds two slabs
// of 64 rows: the gate and the up rows of 64 features, or 128 rows of down. The tensor map deals
// rows so that a thread's sums are neighbouring features, which it stores with no transposition.
//
// Order. Blocks draw tiles from one counter, all of gate and up before any of down. A down tile
// waits for the chunk's tiles_done; those tiles were drawn earlier, so by blocks that are running.
//
// Memory. A ring of stages, each 64 deep. One warp fetches weights with the copy engine, and two
// gather token lines with cp.async. FP8 weights are widened in registers.
//
// Barriers. `filled` and `drained` guard a stage. A scheduling warp runs one tile ahead, through
// `posted` and `finished`, and it alone pays for the fence that publishes a finished tile.
#include "kernels/cuda/moe.cuh"
#include "kernels/cuda/wgmma.cuh"

namespace {

constexpr int SLAB_ROWS = 64;
constexpr int MULTIPLIERS = 2; // Warpgroups.
constexpr int SLABS = 2 * MULTIPLIERS;
constexpr int GATE_UP_FEATURES = MULTIPLIERS * SLAB_ROWS;
constexpr int DOWN_FEATURES = SLABS * SLAB_ROWS;
constexpr int STAGE_DEPTH = 64;
constexpr int WGMMA_DEPTH = 16;
constexpr int STEPS = STAGE_DEPTH / WGMMA_DEPTH;
constexpr int LINE_BYTES = STAGE_DEPTH * sizeof(bf16);
constexpr int GATHER_THREADS = 2 * WARP;
constexpr int THREADS = (1 + MULTIPLIERS) * WARPGROUP;
constexpr int TILES_AHEAD = 2;

enum tile_kind : int32_t {
    TILE_GATE_UP,
    TILE_DOWN,
    TILE_NONE,
};

struct tile {
    tile_kind kind;
    int32_t chunk;
    int32_t expert;
    int32_t first_feature;
    int32_t first_line;
    int32_t count;
    int32_t depth;
    bool alone;
    bool input_ready;
    int32_t sources[CHUNK_TOKENS]; // The line of the input that each token is read from.
};

template <typename Weight>
struct shared_memory {
    static constexpr int STAGES = sizeof(Weight) == 1 ? 6 : 4;

    struct alignas(1024) {
        Weight slabs[SLABS][SLAB_ROWS][STAGE_DEPTH];
        bf16 lines[CHUNK_TOKENS][STAGE_DEPTH];
    } stages[STAGES];
    uint64_t filled[STAGES];
    uint64_t drained[STAGES];
    uint64_t posted[TILES_AHEAD];
    uint64_t finished[TILES_AHEAD];
    tile tiles[TILES_AHEAD];
};

struct grouped_args {
    CUtensorMap gate_up;
    CUtensorMap down;
    const float *gate_up_scales;
    const float *down_scales;
    moe_scratch scratch;
    int32_t token_count;
    int32_t hidden;
    int32_t width;
    const char *first_weights[2]; // Gate and up, of the experts that are likely to come first.
};

DEVICE_INLINE void draw_tile(const grouped_args &args, int chunk_count, tile &tile) {
    const moe_scratch &scratch = args.scratch;
    int lane = threadIdx.x % WARP;
    int ticket = lane == 0 ? atomicAdd(&scratch.progress->tiles_taken, 1) : 0;
    ticket = __shfl_sync(ALL_LANES, ticket, 0);
    int gate_up_tiles = args.width / GATE_UP_FEATURES;
    bool down = ticket >= chunk_count * gate_up_tiles;
    int tiles = down ? CEIL_DIV(args.hidden, DOWN_FEATURES) : gate_up_tiles;
    ticket -= down ? chunk_count * gate_up_tiles : 0;
    int index = ticket / tiles;
    if (index >= chunk_count) {
        if (lane == 0) {
            tile.kind = TILE_NONE;
        }
        return;
    }
    moe_chunk chunk = scratch.chunks[index];
    const int32_t *tokens =
        scratch.tokens + size_t(chunk.expert) * args.token_count + chunk.first_rank;
#pragma unroll
    for (int i = lane; i < CHUNK_TOKENS; i += WARP) {
        int rank = min(i, chunk.count - 1);
        tile.sources[i] = down ? chunk.first_line + rank : tokens[rank];
    }
    if (lane == 0) {
        tile.kind = down ? TILE_DOWN : TILE_GATE_UP;
        tile.chunk = index;
        tile.expert = chunk.expert;
        tile.first_feature = ticket % tiles * (down ? DOWN_FEATURES : GATE_UP_FEATURES);
        tile.first_line = chunk.first_line;
        tile.count = chunk.count;
        tile.alone = chunk.alone;
        tile.depth = down ? args.width : args.hidden;
        tile.input_ready = !down || load_acquire(&scratch.tiles_done[index]) == gate_up_tiles;
    }
}

template <typename Weight>
DEVICE_INLINE void schedule(const grouped_args &args, shared_memory<Weight> &shared) {
    int chunk_count = args.scratch.progress->chunk_count;
    // It goes on after the last tile, until each one that is still posted has been published.
    int empty_draws = 0;
    for (ring_cursor at; empty_draws < TILES_AHEAD; at.advance(TILES_AHEAD)) {
        tile &tile = shared.tiles[at.stage];
        barrier_wait(shared_address(&shared.finished[at.stage]), at.parity ^ 1);
        if (threadIdx.x == 0 && tile.kind == TILE_GATE_UP) {
            add_release(&args.scratch.tiles_done[tile.chunk], 1);
        }
        draw_tile(args, chunk_count, tile);
        __syncwarp();
        empty_draws += tile.kind == TILE_NONE;
        barrier_arrive(shared_address(&shared.posted[at.stage]));
    }
}

// Calls work(tile, its index in shared.tiles) for each tile of this block.
template <typename Weight, typename Work>
DEVICE_INLINE void for_each_tile(shared_memory<Weight> &shared, Work work) {
    for (ring_cursor at;; at.advance(TILES_AHEAD)) {
        barrier_wait(shared_address(&shared.posted[at.stage]), at.parity);
        if (shared.tiles[at.stage].kind == TILE_NONE) {
            return;
        }
        work(shared.tiles[at.stage], at.stage);
    }
}

DEVICE_INLINE void load_slab(uint32_t to, const CUtensorMap *map, int depth, int feature, int group,
                             uint32_t barrier, uint64_t policy) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".L2::cache_hint [%0], [%1, {%2, 0, %3, %4}], [%5], %6;" ::"r"(to),
                 "l"(map), "r"(depth), "r"(feature), "r"(group), "r"(barrier), "l"(policy)
                 : "memory");
}

template <typename Weight>
DEVICE_INLINE void load_weights(const grouped_args &args, shared_memory<Weight> &shared) {
    ring_cursor at;
    for_each_tile(shared, [&](const tile &tile, int) {
        bool down = tile.kind == TILE_DOWN;
        const CUtensorMap *map = down ? &args.down : &args.gate_up;
        // See weight_map(): a slab is four groups, of 32 rows for down and of 16 otherwise.
        int first_group = down ? (tile.expert * args.hidden + tile.first_feature) / 32
                               : (tile.expert * 2 * args.width + tile.first_feature) / 16;
        int second_slab_group = down ? 0 : args.width / 16;
        int second_slab_feature = down ? 2 : 0;
        uint64_t policy = tile.alone ? EVICT_FIRST : EVICT_NORMAL;
        for (int depth = 0, end = tile.depth; depth < end; depth += STAGE_DEPTH) {
            auto &slabs = shared.stages[at.stage].slabs;
            uint32_t filled = shared_address(&shared.filled[at.stage]);
            barrier_wait(shared_address(&shared.drained[at.stage]), at.parity ^ 1);
            barrier_arrive_expecting(filled, sizeof slabs);
#pragma unroll
            for (int slab = 0; slab < SLABS; slab++) {
                load_slab(shared_address(slabs[slab]), map, depth, slab % 2 * second_slab_feature,
                          first_group + slab / 2 * 4 + slab % 2 * second_slab_group, filled,
                          policy);
            }
            at.advance(shared.STAGES);
        }
    });
}

// 16 bytes, or zeros.
DEVICE_INLINE void copy_piece(uint32_t to, const uint4 *from, bool wanted) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(wanted ? 16 : 0)
                 : "memory");
}

template <typename Weight>
DEVICE_INLINE void gather_lines(const grouped_args &args, shared_memory<Weight> &shared) {
    constexpr int PIECES = LINE_BYTES / 16;
    constexpr int PASS_LINES = GATHER_THREADS / PIECES;
    constexpr int PASSES = CHUNK_TOKENS / PASS_LINES;
    constexpr int BURST = 4; // Passes with no branch between them, so that their copies overlap.
    int piece = threadIdx.x % PIECES;
    int line = threadIdx.x % GATHER_THREADS / PIECES;
    int swizzled = line * LINE_BYTES + (piece ^ line) * 16;
    ring_cursor at;
    for_each_tile(shared, [&](const tile &tile, int) {
        int count = tile.count;
        uint32_t offsets[PASSES]; // In pieces.
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            offsets[pass] = tile.sources[pass * PASS_LINES + line] * uint32_t(tile.depth / 8);
        }
        const bf16 *input = tile.kind == TILE_DOWN ? args.scratch.activations : args.scratch.normed;
        const uint4 *from = reinterpret_cast<const uint4 *>(input) + piece;
        while (!tile.input_ready &&
               load_acquire(&args.scratch.tiles_done[tile.chunk]) < args.width / GATE_UP_FEATURES) {
        }
        for (int left = tile.depth; left > 0; left -= STAGE_DEPTH, from += PIECES) {
            uint32_t to = shared_address(shared.stages[at.stage].lines) + swizzled;
            asm volatile(
                ""
                : "+l"(from)); // Or the compiler keeps a pointer for each pass, and spills.
            barrier_wait(shared_address(&shared.drained[at.stage]), at.parity ^ 1);
#pragma unroll
            for (int pass = 0; pass < PASSES; pass++) {
                if (pass % BURST == 0 && pass * PASS_LINES >= count) {
                    break;
                }
                copy_piece(to + pass * PASS_LINES * LINE_BYTES, from + offsets[pass],
                           pass * PASS_LINES + line < count);
            }
            arrive_after_copies(shared_address(&shared.filled[at.stage]));
            at.advance(shared.STAGES);
        }
    });
}

// Where a multiplying thread stands in wgmma's layout.
struct place {
    int group = threadIdx.x / WARPGROUP - 1;
    int warp = threadIdx.x % WARPGROUP / WARP;
    int row = threadIdx.x % WARP / 4;
    int column = threadIdx.x % 4 * 2;
};

DEVICE_INLINE void release(uint64_t *barrier) {
    if (threadIdx.x % WARP == 0) {
        barrier_arrive(shared_address(barrier));
    }
}

template <int SUMS>
DEVICE_INLINE void multiply(shared_memory<bf16> &shared, ring_cursor &at, int depth,
                            float (&sums)[2][SUMS]) {
    constexpr int STEP_UNITS = WGMMA_DEPTH * sizeof(bf16) / 16;
    int first_slab = 2 * __shfl_sync(ALL_LANES, place().group, 0);
    int previous = 0;
#pragma unroll 1
    for (int done = 0; done < depth; done += STAGE_DEPTH) {
        auto &stage = shared.stages[at.stage];
        uint64_t lines = swizzled_operand(shared_address(stage.lines));
        uint64_t slabs = swizzled_operand(shared_address(stage.slabs[first_slab]));
        barrier_wait(shared_address(&shared.filled[at.stage]), at.parity);
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
#pragma unroll
            for (int slab = 0; slab < 2; slab++) {
                wgmma(sums[slab], slabs + slab * sizeof stage.slabs[0] / 16 + step * STEP_UNITS,
                      lines + step * STEP_UNITS, true);
            }
        }
        wgmma_commit();
        wgmma_wait<1>();
        if (done > 0) {
            release(&shared.drained[previous]);
        }
        previous = at.stage;
        at.advance(shared.STAGES);
    }
    wgmma_wait<0>();
    release(&shared.drained[previous]);
}

// One warpgroup widens its weights while the other has the tensor cores.
template <int SUMS>
DEVICE_INLINE void multiply(shared_memory<uint8_t> &shared, ring_cursor &at, int depth,
                            float (&sums)[2][SUMS]) {
    constexpr int STEP_UNITS = WGMMA_DEPTH * sizeof(bf16) / 16;
    place me;
#pragma unroll 1
    for (int done = 0; done < depth; done += STAGE_DEPTH) {
        auto &stage = shared.stages[at.stage];
        uint64_t lines = swizzled_operand(shared_address(stage.lines));
        barrier_wait(shared_address(&shared.filled[at.stage]), at.parity);
        uint32_t weights[STEPS][2][4];
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            int swizzled = (step ^ me.row / 2) * WGMMA_DEPTH + me.column;
#pragma unroll
            for (int i = 0; i < 8; i++) {
                const uint8_t *row =
                    stage.slabs[2 * me.group + i / 4][16 * me.warp + me.row + i % 2 * 8];
                uint16_t pair = *reinterpret_cast<const uint16_t *>(row + swizzled + i / 2 % 2 * 8);
                weights[step][i / 4][i % 4] = widen_fp8<0>(pair);
            }
            wgmma_fence();
#pragma unroll
            for (int slab = 0; slab < 2; slab++) {
                wgmma(sums[slab], weights[step][slab], lines + step * STEP_UNITS, true);
            }
        }
        wgmma_commit();
        wgmma_wait<0>();
        release(&shared.drained[at.stage]);
        at.advance(shared.STAGES);
    }
}

// sums[slab][4 i + 2 half + j] belongs to token 8 i + column + j. Scales are in the order (slab,
// half).
template <int SUMS>
DEVICE_INLINE void store_activations(const grouped_args &args, const tile &tile, int feature,
                                     const float (&sums)[2][SUMS], float4 scales) {
    int column = place().column;
    int tokens_left = tile.count - column;
    bf16 *to = args.scratch.activations + size_t(tile.first_line + column) * args.width + feature;
#pragma unroll
    for (int i = 0; i < SUMS / 2; i++) {
        int token = i / 2 * 8 + i % 2;
        int low = i / 2 * 4 + i % 2;
        uint32_t pair = pack_bf16(swiglu(sums[0][low] * scales.x, sums[1][low] * scales.z),
                                  swiglu(sums[0][low + 2] * scales.y, sums[1][low + 2] * scales.w));
        if (token < 2 * SUMS - CHUNK_STEP || token < tokens_left) {
            *reinterpret_cast<uint32_t *>(to + token * args.width) = pair;
        }
    }
}

template <int SUMS>
DEVICE_INLINE void store_outputs(const grouped_args &args, const tile &tile, int feature,
                                 const float (&sums)[2][SUMS], float4 scales) {
    int column = place().column;
    int tokens_left = tile.count - column;
    bf16 *to = args.scratch.outputs + size_t(tile.first_line + column) * args.hidden + feature;
#pragma unroll
    for (int i = 0; i < SUMS / 2; i++) {
        int token = i / 2 * 8 + i % 2;
        int low = i / 2 * 4 + i % 2;
        uint2 four = {pack_bf16(sums[0][low] * scales.x, sums[0][low + 2] * scales.y),
                      pack_bf16(sums[1][low] * scales.z, sums[1][low + 2] * scales.w)};
        if (token < 2 * SUMS - CHUNK_STEP || token < tokens_left) {
            *reinterpret_cast<uint2 *>(to + token * args.hidden) = four;
        }
    }
}

DEVICE_INLINE float4 load_scales(const grouped_args &args, const tile &tile, int feature) {
    if (tile.kind == TILE_DOWN) {
        const float *scales = args.down_scales + tile.expert * args.hidden;
        return __ldg(reinterpret_cast<const float4 *>(scales + min(feature, args.hidden - 4)));
    }
    const float *scales = args.gate_up_scales + tile.expert * 2 * args.width + feature;
    float2 gate = __ldg(reinterpret_cast<const float2 *>(scales));
    float2 up = __ldg(reinterpret_cast<const float2 *>(scales + args.width));
    return {gate.x, gate.y, up.x, up.y};
}

// Runs the tile with the least N, from TOKENS down, that holds it.
template <int TOKENS, typename Weight>
DEVICE_INLINE void run_tile(const grouped_args &args, shared_memory<Weight> &shared,
                            ring_cursor &at, const tile &tile, int count) {
    if constexpr (TOKENS > CHUNK_STEP) {
        if (count <= TOKENS - CHUNK_STEP) {
            run_tile<TOKENS - CHUNK_STEP>(args, shared, at, tile, count);
            return;
        }
    }
    place me;
    bool down = tile.kind == TILE_DOWN;
    int feature = tile.first_feature + (me.group * 32 + me.warp * 8 + me.row) * (down ? 4 : 2);
    float4 scales = sizeof(Weight) == 1 ? load_scales(args, tile, feature) : float4{1, 1, 1, 1};
    float sums[2][TOKENS / 2] = {};
    multiply(shared, at, __shfl_sync(ALL_LANES, tile.depth, 0), sums);
    pin_registers(sums[0]);
    pin_registers(sums[1]);
    if (!down) {
        store_activations(args, tile, feature, sums, scales);
    } else if (feature < args.hidden) {
        store_outputs(args, tile, feature, sums, scales);
    }
}

// The memory is idle while the tokens are routed.
template <typename Weight>
DEVICE_INLINE void prefetch_first_experts(const grouped_args &args) {
    int row_bytes = args.hidden * sizeof(Weight);
    int rows = CEIL_DIV(2 * args.width, gridDim.x);
    int first = blockIdx.x * rows;
    rows = min(rows, 2 * args.width - first);
    for (const char *weights : args.first_weights) {
        if (rows > 0) {
            bulk_prefetch(weights + first * row_bytes, rows * row_bytes);
        }
    }
}

template <typename Weight>
__global__ void __launch_bounds__(THREADS, 1)
    moe_products(const __grid_constant__ grouped_args args) {
    extern __shared__ __align__(1024) char memory[];
    auto &shared = *reinterpret_cast<shared_memory<Weight> *>(memory);
    if (threadIdx.x == 0) {
        for (int i = 0; i < shared.STAGES; i++) {
            barrier_init(shared_address(&shared.filled[i]), 1 + GATHER_THREADS);
            barrier_init(shared_address(&shared.drained[i]), MULTIPLIERS * WARPGROUP / WARP);
        }
        for (int i = 0; i < TILES_AHEAD; i++) {
            barrier_init(shared_address(&shared.posted[i]), WARP);
            barrier_init(shared_address(&shared.finished[i]), MULTIPLIERS * WARPGROUP);
            shared.tiles[i].kind = TILE_NONE;
        }
        async_fence();
        prefetch_first_experts<Weight>(args);
    }
    __syncthreads();
    wait_for_prior_kernels();
    let_next_kernel_start(); // Only now, since moe_combine reads the picks before its own wait.

    if (threadIdx.x < WARPGROUP) {
        registers_lower<56>();
        if (threadIdx.x < WARP) {
            schedule(args, shared);
        } else if (threadIdx.x == WARP) {
            load_weights(args, shared);
        } else if (threadIdx.x >= WARPGROUP - GATHER_THREADS) {
            gather_lines(args, shared);
        }
    } else {
        registers_raise<224>();
        ring_cursor at;
        for_each_tile(shared, [&](const tile &tile, int index) {
            run_tile<CHUNK_TOKENS>(args, shared, at, tile, __shfl_sync(ALL_LANES, tile.count, 0));
            barrier_arrive(shared_address(&shared.finished[index]));
        });
    }
}

// A thread of wgmma holds rows r and r + 8 of each 16. This map views the matrix in groups of
// 8 `features` rows and fills a slab so that those are two of the thread's `features` neighbours.
template <typename Weight>
CUtensorMap weight_map(struct queue *queue, const Weight *weights, uint64_t rows, uint64_t depth,
                       uint64_t features) {
    constexpr bool FP8 = sizeof(Weight) == 1;
    uint64_t row_bytes = depth * sizeof(Weight);
    return tensor_map(queue, FP8 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
                      weights,
                      {{depth, 0, STAGE_DEPTH},
                       {8, features * row_bytes, 8},
                       {features, row_bytes, 2},
                       {rows / (8 * features), 8 * features * row_bytes, 4}},
                      FP8 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B);
}

template <typename Weight>
void launch_products(struct queue *queue, const moe_args &args, const moe_scratch &scratch,
                     const Weight *gate_up, const Weight *down) {
    uint64_t experts = args.shape.experts + args.shape.shared_experts;
    int width = args.shape.width;
    grouped_args grouped = {weight_map(queue, gate_up, experts * 2 * width, args.hidden, 2),
                            weight_map(queue, down, experts * args.hidden, width, 4),
                            args.weights.gate_up_fp8.scales,
                            args.weights.down_fp8.scales,
                            scratch,
                            args.batch.token_count,
                            args.hidden,
                            width};
    size_t expert_size = size_t(2) * width * args.hidden;
    size_t shared_or_second = args.shape.shared_experts > 0 ? args.shape.experts : 1 % experts;
    grouped.first_weights[0] =
        reinterpret_cast<const char *>(gate_up + shared_or_second * expert_size);
    grouped.first_weights[1] = reinterpret_cast<const char *>(gate_up);
    launch(queue, moe_products<Weight>, {queue->sm_count, THREADS, sizeof(shared_memory<Weight>)},
           grouped);
}

} // namespace

void moe_grouped(struct queue *queue, const moe_args &args, const moe_scratch &scratch) {
    const moe_weights &weights = args.weights;
    if (weights.gate_up != nullptr) {
        launch_products(queue, args, scratch, weights.gate_up, weights.down);
    } else {
        launch_products(queue, args, scratch, weights.gate_up_fp8.values, weights.down_fp8.values);
    }
}
