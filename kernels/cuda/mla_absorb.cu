// Absorbs the key expansion into the queries.
//
// A block serves 128 of one head's 512 latent columns, a warp 32 of them. The warp holds its
// 128 x 32 weights in registers as mma's second operand and passes 16 rows at a time over them.
// Depth and columns are permuted so that every load and store is a whole run of bytes. There is no
// shared memory and no barrier.
#include "kernels/cuda/mla_absorbed.cuh"

namespace {

constexpr int WARP_COLUMNS = 32;
constexpr int HEAD_BLOCKS = MLA_LATENT_DIM / (GROUP_WARPS * WARP_COLUMNS);
constexpr int ROWS = 16;
constexpr int MAX_ROW_BLOCKS = 2;            // Leaves room for the next kernel.
constexpr int SPANS = MLA_HEAD_KEY_DIM / 32; // Four lanes' pieces: two products deep.
constexpr int TILES = WARP_COLUMNS / 8;

// [span][pair of depths][tile]. Lane 4g + t has depths 8t to 8t + 7 of a span, at column 4g + tile.
using weight_registers = uint32_t[SPANS][PIECE / 2][TILES];

DEVICE_INLINE void load_weights(weight_registers &weights, const bf16 *matrix) {
    int lane = threadIdx.x % WARP;
    matrix += lane % 4 * PIECE * MLA_LATENT_DIM + lane / 4 * TILES;
#pragma unroll
    for (int span = 0; span < SPANS; span++) {
#pragma unroll
        for (int pair = 0; pair < PIECE / 2; pair++) {
            const bf16 *line = matrix + (span * 32 + pair * 2) * MLA_LATENT_DIM;
            uint2 even = __ldcg(reinterpret_cast<const uint2 *>(line));
            uint2 odd = __ldcg(reinterpret_cast<const uint2 *>(line + MLA_LATENT_DIM));
            interleave(weights[span][pair][0], weights[span][pair][1], even.x, odd.x);
            interleave(weights[span][pair][2], weights[span][pair][3], even.y, odd.y);
        }
    }
}

DEVICE_INLINE void store_query(const absorbed_work &work, int row, int head, int column,
                               uint4 piece) {
    int line = head % HEAD_GROUP;
    bf16 *group = work.queries + (row * work.padded_heads + head - line) * MLA_CACHE_DIM;
    bf16 *start = group + (column / PANEL * HEAD_GROUP + line) * PANEL;
    reinterpret_cast<uint4 *>(start)[(column % PANEL / PIECE) ^ (line % 8)] = piece;
}

// Two lanes hold 16 columns. For FP8 tiles, the first gets the even pairs and the second the odd.
DEVICE_INLINE uint4 in_fp8_order(uint4 own) {
    bool second = threadIdx.x % 2 == 1;
    uint32_t low = __shfl_xor_sync(ALL_LANES, second ? own.x : own.y, 1);
    uint32_t high = __shfl_xor_sync(ALL_LANES, second ? own.z : own.w, 1);
    return second ? uint4{low, high, own.y, own.w} : uint4{own.x, own.z, low, high};
}

DEVICE_INLINE void absorb_rows(const mla_args &args, const absorbed_work &work,
                               const weight_registers &weights, int head, int head_warp,
                               int first_row) {
    int lane = threadIdx.x % WARP;
    int last_row = args.batch.row_count - 1;
    uint4 queries[2][SPANS];
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const bf16 *query =
            mla_projected(args, min(first_row + half * 8 + lane / 4, last_row), head);
#pragma unroll
        for (int span = 0; span < SPANS; span++) {
            queries[half][span] = load_piece(query + span * 32 + lane % 4 * PIECE);
        }
    }
    // A head has as many warps as there are rows here, so each copies one row's shared-key part.
    static_assert(HEAD_BLOCKS * GROUP_WARPS == ROWS);
    int copied_row = min(first_row + head_warp, last_row);
    int copied = lane % (MLA_SHARED_KEY_DIM / PIECE) * PIECE;
    uint4 shared_part =
        load_piece(mla_projected(args, copied_row, head) + MLA_HEAD_KEY_DIM + copied);

    float sums[TILES][4] = {};
#pragma unroll
    for (int span = 0; span < SPANS; span++) {
        uint4 upper = queries[0][span];
        uint4 lower = queries[1][span];
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            const auto &pairs = weights[span];
            mma(sums[tile], {upper.x, lower.x, upper.y, lower.y}, pairs[0][tile], pairs[1][tile]);
            mma(sums[tile], {upper.z, lower.z, upper.w, lower.w}, pairs[2][tile], pairs[3][tile]);
        }
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
        float values[PIECE];
#pragma unroll
        for (int i = 0; i < PIECE; i++) {
            values[i] = sums[i % TILES][half * 2 + i / TILES];
        }
        int row = first_row + half * 8 + lane / 4;
        uint4 piece = args.fp8_cache ? in_fp8_order(pack_piece(values)) : pack_piece(values);
        if (row <= last_row) {
            int column = head_warp * WARP_COLUMNS + lane % 4 * PIECE;
            store_query(work, row, head, column, piece);
        }
    }
    if (first_row + head_warp <= last_row && lane < MLA_SHARED_KEY_DIM / PIECE) {
        store_query(work, copied_row, head, MLA_LATENT_DIM + copied, shared_part);
    }
}

__global__ __maxnreg__(144) void mla_absorb_kernel(mla_args args, absorbed_work work) {
    if (work.appended) {
        wait_for_prior_kernels(); // The next two kernels read rows and cache as soon as they start.
    }
    let_next_kernel_start();
    int head = blockIdx.x / HEAD_BLOCKS;
    int head_warp = blockIdx.x % HEAD_BLOCKS * GROUP_WARPS + threadIdx.x / WARP;
    weight_registers weights;
    const bf16 *matrix = args.weights.expand + size_t(head) * MLA_EXPANDED_DIM * MLA_LATENT_DIM;
    load_weights(weights, matrix + head_warp * WARP_COLUMNS);
    for (int first = blockIdx.y * ROWS; first < args.batch.row_count; first += gridDim.y * ROWS) {
        wait_for_prior_kernels(); // In the loop, so that the weights are rearranged before it.
        absorb_rows(args, work, weights, head, head_warp, first);
    }
}

} // namespace

void mla_absorb(struct queue *queue, const mla_args &args, const absorbed_work &work) {
    dim3 grid(args.heads * HEAD_BLOCKS, MIN(CEIL_DIV(args.batch.row_count, ROWS), MAX_ROW_BLOCKS));
    launch(queue, mla_absorb_kernel, {grid, WARPGROUP}, args, work);
}
