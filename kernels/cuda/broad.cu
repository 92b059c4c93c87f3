// Dense products of thousands of tokens, in one persistent kernel.
//
// Tiling. A warpgroup takes a tile of 128 tokens by 192 columns, which cuts the published widths
// into nearly whole waves. A block's two warpgroups take turns: one stores its tile while the other
// has the tensor cores. The two blocks of a cluster take the same columns of neighbouring tokens.
//
// Memory. A ring of stages, each 64 deep. Each block fetches its own tokens, and half of the
// weights for both. Results leave through the copy engine, 8 lines of 128 bytes at a time. It also
// adds them to the residual, which thus never comes to the multiprocessor.
//
// Barriers. A stage's `filled` counts bytes from both blocks, and its `drained` a warpgroup of
// each. Named barriers pass the turn. Neither block leaves before the other is done with it.
#include "kernels/cuda/broad.cuh"

#include "kernels/cuda/cluster.cuh"
#include "kernels/cuda/roles.cuh"
#include "kernels/cuda/wgmma.cuh"

namespace broad {
namespace {

constexpr int CLUSTER = 2;
constexpr int MULTIPLIERS = 2; // Warpgroups.
constexpr int THREADS = (1 + MULTIPLIERS) * WARPGROUP;
constexpr int GROUP_WARPS = WARPGROUP / WARP;
constexpr int SLAB_TOKENS = 64;
constexpr int SLABS = 2;
constexpr int TILE_TOKENS = SLABS * SLAB_TOKENS;
constexpr int CLUSTER_TOKENS = CLUSTER * TILE_TOKENS;
constexpr int COLUMNS = 192;
constexpr int STAGES = 5;
constexpr int STAGE_DEPTH = 64;
constexpr int WGMMA_DEPTH = 16;
constexpr int STEP_UNITS = WGMMA_DEPTH * sizeof(bf16) / 16; // In a descriptor.
constexpr int PIECES = 3;                                   // That a warp has on their way out.
constexpr int PIECE_LINES = 8;
constexpr int PIECE_LINE_BYTES = 128;
constexpr int FIRST_TURN_BARRIER = 1;

struct broad_args {
    CUtensorMap in;
    CUtensorMap weight;
    CUtensorMap out;
    int tiles_down; // Of a cluster, along the tokens.
    int tiles_across;
    int depth;
    int band; // Of tiles_down.
    bool add;
};

struct shared_memory {
    struct alignas(1024) {
        bf16 slabs[SLABS][SLAB_TOKENS][STAGE_DEPTH];
        bf16 weights[COLUMNS][STAGE_DEPTH];
    } stages[STAGES];
    char pieces[MULTIPLIERS * GROUP_WARPS][PIECES][PIECE_LINES * PIECE_LINE_BYTES];
    uint64_t filled[STAGES];
    uint64_t drained[STAGES];
};

struct corner {
    int token;
    int column;
};

// The index, among all clusters' tiles, of this one's `turn`th.
DEVICE_INLINE int tile_index(int turn) {
    return (turn * gridDim.x + blockIdx.x) / CLUSTER;
}

DEVICE_INLINE bool has_turn(const broad_args &args, int turn) {
    return tile_index(turn) < args.tiles_down * args.tiles_across;
}

// Tiles sweep the weights once for each band of tokens, which stays in the L2 cache meanwhile.
DEVICE_INLINE corner tile_corner(const broad_args &args, int turn) {
    int index = tile_index(turn);
    int top = index / (args.band * args.tiles_across) * args.band;
    int height = min(args.band, args.tiles_down - top);
    index -= top * args.tiles_across;
    return {(top + index % height) * CLUSTER_TOKENS + int(blockIdx.x % CLUSTER) * TILE_TOKENS,
            index / height * COLUMNS};
}

DEVICE_INLINE void load_tiles(const broad_args &args, shared_memory &shared) {
    int own_half = blockIdx.x % CLUSTER * (COLUMNS / CLUSTER);
    ring_cursor at;
    for (int turn = 0; has_turn(args, turn); turn++) {
        corner tile = tile_corner(args, turn);
#pragma unroll 1
        for (int depth = 0; depth < args.depth; depth += STAGE_DEPTH, at.advance(STAGES)) {
            auto &stage = shared.stages[at.stage];
            uint32_t filled = shared_address(&shared.filled[at.stage]);
            barrier_wait(shared_address(&shared.drained[at.stage]), at.parity ^ 1);
            barrier_arrive_expecting(filled, sizeof stage);
            tensor_load_for_both(shared_address(stage.weights[own_half]), args.weight, depth,
                                 tile.column + own_half, filled);
            tensor_load(shared_address(stage.slabs), args.in, depth, tile.token, filled);
        }
    }
    for (int i = 0; i < STAGES; i++, at.advance(STAGES)) {
        barrier_wait(shared_address(&shared.drained[at.stage]), at.parity ^ 1);
    }
}

DEVICE_INLINE void multiply(const broad_args &args, shared_memory &shared, int turn,
                            float (&sums)[SLABS][COLUMNS / 2]) {
    int stages = args.depth / STAGE_DEPTH;
    ring_cursor at = {turn * stages % STAGES, uint32_t(turn * stages / STAGES % 2)};
    int previous = 0;
    if (turn > 0) {
        named_sync(FIRST_TURN_BARRIER + turn % MULTIPLIERS, MULTIPLIERS * WARPGROUP);
    }
#pragma unroll 1
    for (int done = 0; done < stages; done++) {
        auto &stage = shared.stages[at.stage];
        uint64_t a = swizzled_operand(shared_address(stage.slabs));
        uint64_t b = swizzled_operand(shared_address(stage.weights));
        barrier_wait(shared_address(&shared.filled[at.stage]), at.parity);
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < STAGE_DEPTH / WGMMA_DEPTH; step++) {
#pragma unroll
            for (int i = 0; i < SLABS; i++) {
                wgmma(sums[i], a + i * sizeof stage.slabs[0] / 16 + step * STEP_UNITS,
                      b + step * STEP_UNITS, done > 0 || step > 0);
            }
        }
        wgmma_commit();
        wgmma_wait<1>();
        if (done > 0) {
            arrive_in_cluster(shared_address(&shared.drained[previous]), CLUSTER);
        }
        previous = at.stage;
        at.advance(STAGES);
    }
    if (has_turn(args, turn + 1)) {
        named_arrive(FIRST_TURN_BARRIER + (turn + 1) % MULTIPLIERS, MULTIPLIERS * WARPGROUP);
    }
    wgmma_wait<0>();
    arrive_in_cluster(shared_address(&shared.drained[previous]), CLUSTER);
    pin_registers(sums[0]);
    pin_registers(sums[1]);
}

DEVICE_INLINE void send_piece(const broad_args &args, uint32_t piece, int column, int token) {
    if (args.add) { // NOLINT(bugprone-branch-clone): the check does not read assembly.
        asm volatile("cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group"
                     " [%0, {%1, %2}], [%3];" ::"l"(&args.out),
                     "r"(column), "r"(token), "r"(piece)
                     : "memory");
    } else {
        asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group"
                     " [%0, {%1, %2}], [%3];" ::"l"(&args.out),
                     "r"(column), "r"(token), "r"(piece)
                     : "memory");
    }
    asm volatile("cp.async.bulk.commit_group;\ncp.async.bulk.wait_group.read %0;" ::"n"(PIECES - 1)
                 : "memory");
}

// Lane 4g + t holds token g of the piece, and sums[4j + i] is its column 8j + 2t + i.
template <typename Out>
DEVICE_INLINE void fill_piece(char *piece, const float *sums) {
    constexpr int EIGHT_BYTES = 8 * sizeof(Out);
    int line = threadIdx.x % WARP / 4;
    int first = line * PIECE_LINE_BYTES + threadIdx.x % 4 * 2 * sizeof(Out);
#pragma unroll
    for (int j = 0; j < PIECE_LINE_BYTES / EIGHT_BYTES; j++) {
        char *to = piece + (first ^ line * 16 ^ j * EIGHT_BYTES);
        if constexpr (sizeof(Out) == sizeof(float)) {
            *reinterpret_cast<float2 *>(to) = {sums[4 * j], sums[4 * j + 1]};
        } else {
            *reinterpret_cast<uint32_t *>(to) = pack_bf16(sums[4 * j], sums[4 * j + 1]);
        }
    }
    async_fence();
    __syncwarp();
}

template <typename Out>
DEVICE_INLINE void run_tiles(const broad_args &args, shared_memory &shared) {
    constexpr int PIECE_COLUMNS = PIECE_LINE_BYTES / sizeof(Out);
    int warp = warp_index() - GROUP_WARPS;
    ring_cursor out;
    float sums[SLABS][COLUMNS / 2] = {};
    for (int turn = warp / GROUP_WARPS; has_turn(args, turn); turn += MULTIPLIERS) {
        multiply(args, shared, turn, sums);
        corner tile = tile_corner(args, turn);
#pragma unroll
        for (int i = 0; i < 2 * SLABS; i++) {
            int token = tile.token + i / 2 * SLAB_TOKENS + (warp % GROUP_WARPS * 2 + i % 2) * 8;
#pragma unroll
            for (int column = 0; column < COLUMNS; column += PIECE_COLUMNS) {
                char *piece = shared.pieces[warp][out.stage];
                fill_piece<Out>(piece, &sums[i / 2][column / 2 + i % 2 * 2]);
                if (elected()) {
                    send_piece(args, shared_address(piece), tile.column + column, token);
                }
                __syncwarp();
                out.advance(PIECES);
            }
        }
    }
    wait_for_bulk_stores();
}

template <typename Out>
__global__ void __launch_bounds__(THREADS, 1)
    broad_kernel(const __grid_constant__ broad_args args) {
    extern __shared__ __align__(1024) char memory[];
    auto &shared = *reinterpret_cast<shared_memory *>(memory);
    if (threadIdx.x == 0) {
        for (int i = 0; i < STAGES; i++) {
            barrier_init(shared_address(&shared.filled[i]), 1);
            barrier_init(shared_address(&shared.drained[i]), CLUSTER * GROUP_WARPS);
        }
        async_fence();
    }
    cluster_arrive();
    cluster_wait();
    wait_for_prior_kernels();
    let_next_kernel_start();

    if (warp_index() < GROUP_WARPS) {
        registers_lower<40>();
        if (warp_index() == 0 && elected()) {
            load_tiles(args, shared);
        }
    } else {
        registers_raise<232>();
        run_tiles<Out>(args, shared);
    }
}

CUtensorMap operand_map(struct queue *queue, const bf16 *base, uint64_t depth, uint64_t lines,
                        int64_t stride, uint32_t box_lines) {
    uint64_t line_bytes = (stride != 0 ? stride : depth) * sizeof(bf16);
    return tensor_map(queue, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, base,
                      {{depth, 0, STAGE_DEPTH}, {lines, line_bytes, box_lines}});
}

template <typename Out>
CUtensorMap result_map(struct queue *queue, CUtensorMapDataType type, const dense_product &p) {
    uint64_t line_bytes = (p.out_stride != 0 ? p.out_stride : p.columns) * sizeof(Out);
    return tensor_map(queue, type, p.out,
                      {{uint64_t(p.columns), 0, PIECE_LINE_BYTES / sizeof(Out)},
                       {uint64_t(p.rows), line_bytes, PIECE_LINES}});
}

} // namespace
} // namespace broad

void broad_product(struct queue *queue, const dense_product &p) {
    using namespace broad;
    constexpr double LEAST_USE = 0.85; // Of the whole waves of tiles.
    constexpr int BAND_TILES = 8;
    assert(p.depth % STAGE_DEPTH == 0);
    int tiles_down = CEIL_DIV(p.rows, CLUSTER_TOKENS);
    int tiles_across = CEIL_DIV(p.columns, COLUMNS);
    int clusters = queue->sm_count / CLUSTER;
    int waves = CEIL_DIV(tiles_down * tiles_across, clusters);
    double room = double(waves) * clusters * CLUSTER_TOKENS * COLUMNS;
    if (double(p.rows) * p.columns < LEAST_USE * room) {
        blas_product(queue, p);
        return;
    }
    broad_args args = {
        .in = operand_map(queue, p.in, p.depth, p.rows, p.in_stride, TILE_TOKENS),
        .weight =
            operand_map(queue, p.weight, p.depth, p.columns, p.weight_stride, COLUMNS / CLUSTER),
        .out = p.float_out ? result_map<float>(queue, CU_TENSOR_MAP_DATA_TYPE_FLOAT32, p)
                           : result_map<bf16>(queue, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, p),
        .tiles_down = tiles_down,
        .tiles_across = tiles_across,
        .depth = p.depth,
        .band = p.add ? 1 : BAND_TILES, // The residual is narrow, so the cache holds its weights.
        .add = p.add,
    };
    launch(queue, p.float_out ? broad_kernel<float> : broad_kernel<bf16>,
           {clusters * CLUSTER, THREADS, sizeof(shared_memory), CLUSTER}, args);
}
