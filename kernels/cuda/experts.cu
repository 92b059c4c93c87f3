// The mixture of experts across ranks. Routing and the products are those of the grouped path; the
// kernels here move lines, with a warp for each token or line, and sum them in a fixed order.
#include "kernels/cuda/moe.cuh"
#include "kernels/cuda/ops.cuh"

namespace {

constexpr int WARPS = 4;
constexpr int PIECE_VALUES = 8; // 16 bytes.
constexpr int BATCH = 3;        // Pieces that a lane has in flight.
constexpr int CLEAR_THREADS = 256;

struct term {
    int32_t line;
    float weight;
};

DEVICE_INLINE size_t warp_item() {
    return size_t(blockIdx.x) * WARPS + threadIdx.x / WARP;
}

// Lane r returns the token's line in the parcel of rank r.
DEVICE_INLINE int take_place(const dispatch_args &args, const moe_pick *picks, int token,
                             bool live) {
    const moe_shape &shape = args.moe.shape;
    int lane = threadIdx.x % WARP;
    uint32_t owners = 0;
    for (int i = lane; live && i < shape.experts_per_token; i += WARP) {
        owners |= 1U << EXPERT_OWNER(shape.experts, args.split.ranks, picks[i].expert);
    }
    if ((__reduce_or_sync(ALL_LANES, owners) >> lane & 1) == 0) {
        return NO_LINE;
    }
    return PARCEL_OF(args.split, lane) * args.moe.batch.token_count +
           (args.packed ? atomicAdd(&args.counts[lane], 1) : token);
}

DEVICE_INLINE void write_picks(const dispatch_args &args, const moe_pick *picks, int token,
                               bool live, int place) {
    const moe_shape &shape = args.moe.shape;
    int ranks = args.split.ranks;
    int count = PICKS_PER_LINE(shape);
    int held = FIRST_EXPERT(shape.experts, ranks, args.split.rank + 1) -
               FIRST_EXPERT(shape.experts, ranks, args.split.rank);
    for (int first = 0; first < count; first += WARP) {
        int i = first + threadIdx.x % WARP;
        bool routed = live && i < shape.experts_per_token;
        moe_pick pick = routed ? picks[i] : moe_pick{};
        int owner = routed ? EXPERT_OWNER(shape.experts, ranks, pick.expert) : -1;
        int expert = pick.expert - FIRST_EXPERT(shape.experts, ranks, owner);
        if (i < count) {
            bool shared = live && i < shape.shared_experts;
            args.lines.picks[size_t(token) * count + i] = {shared ? held + i : NO_EXPERT, 1.0F};
        }
        for (int rank = 0; rank < ranks; rank++) {
            int line = __shfl_sync(ALL_LANES, place, rank);
            if (!args.packed) {
                line = PARCEL_OF(args.split, rank) * args.moe.batch.token_count + token;
            }
            if (line != NO_LINE && i < count) {
                args.lines.picks[size_t(line) * count + i] = {owner == rank ? expert : NO_EXPERT,
                                                              pick.weight};
            }
        }
    }
}

__global__ void __launch_bounds__(WARPS *WARP) pack_lines(dispatch_args args, moe_pick *all_picks) {
    const moe_args &moe = args.moe;
    size_t token = warp_item();
    int lane = threadIdx.x % WARP;
    let_next_kernel_start();
    wait_for_prior_kernels();
    if (token >= moe.batch.token_count) {
        return;
    }
    bool live = !is_padding(moe.batch, token);
    const moe_pick *picks =
        all_picks + token * (moe.shape.experts_per_token + moe.shape.shared_experts);
    int place = take_place(args, picks, token, live);
    if (lane < args.split.ranks) {
        args.places[token * args.split.ranks + lane] = place;
    }
    write_picks(args, picks, token, live, place);

    int pieces = moe.hidden / PIECE_VALUES;
    auto *lines = reinterpret_cast<uint4 *>(args.lines.values);
    uint32_t receivers = __ballot_sync(ALL_LANES, place != NO_LINE);
    for (int first = 0; first < pieces; first += BATCH * WARP) {
        uint4 values[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            values[i] = lines[token * pieces + min(first + i * WARP + lane, pieces - 1)];
        }
        for (uint32_t left = receivers; left != 0; left &= left - 1) {
            uint4 *to = lines + size_t(__shfl_sync(ALL_LANES, place, __ffs(left) - 1)) * pieces;
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                if (first + i * WARP + lane < pieces) {
                    to[first + i * WARP + lane] = values[i];
                }
            }
        }
    }
}

// Appends the terms of the lanes that have one, in the order of lanes, and returns the new count.
DEVICE_INLINE int add_terms(term *terms, int count, term own) {
    uint32_t lanes = __ballot_sync(ALL_LANES, own.line != NO_LINE);
    if (own.line != NO_LINE) {
        terms[count + __popc(lanes & ((1U << threadIdx.x % WARP) - 1))] = own;
    }
    __syncwarp();
    return count + __popc(lanes);
}

// A warp calls store(piece, its eight sums) for each piece of the terms' weighted sum.
template <typename Store>
DEVICE_INLINE void sum_terms(const term *terms, int count, const bf16 *values, int hidden,
                             Store store) {
    int pieces = hidden / PIECE_VALUES;
    for (int first = threadIdx.x % WARP; first < pieces; first += BATCH * WARP) {
        float2 sums[BATCH][PIECE_VALUES / 2] = {};
#pragma unroll 2
        for (int t = 0; t < count; t++) {
            term each = terms[t];
            const uint4 *line =
                reinterpret_cast<const uint4 *>(values) + size_t(each.line) * pieces;
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                uint4 piece = __ldcs(line + min(first + i * WARP, pieces - 1));
                uint32_t pairs[] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
                for (int j = 0; j < PIECE_VALUES / 2; j++) {
                    float2 pair = unpack_bf16(pairs[j]);
                    sums[i][j].x += each.weight * pair.x;
                    sums[i][j].y += each.weight * pair.y;
                }
            }
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            if (first + i * WARP < pieces) {
                store(first + i * WARP, sums[i]);
            }
        }
    }
}

__global__ void __launch_bounds__(CLEAR_THREADS) clear_lists(int experts, moe_scratch scratch) {
    let_next_kernel_start();
    wait_for_prior_kernels();
    for (int expert = threadIdx.x; expert < experts; expert += CLEAR_THREADS) {
        scratch.counts[expert] = 0;
    }
    if (threadIdx.x == 0) {
        *scratch.progress = {};
    }
}

__global__ void __launch_bounds__(WARPS *WARP) sum_outputs(experts_args args, moe_scratch scratch) {
    extern __shared__ term all_terms[];
    int picks = PICKS_PER_LINE(args.shape);
    term *terms = all_terms + threadIdx.x / WARP * picks;
    size_t line = warp_item();
    let_next_kernel_start();
    wait_for_prior_kernels();
    if (line >= args.line_count) {
        return;
    }
    int count = 0;
    for (int first = 0; first < picks; first += WARP) {
        int i = first + threadIdx.x % WARP;
        moe_pick pick = i < picks ? scratch.picks[line * picks + i] : moe_pick{NO_EXPERT};
        int output =
            pick.expert == NO_EXPERT ? NO_LINE : scratch.first_lines[pick.expert] + pick.rank;
        count = add_terms(terms, count, {output, pick.weight});
    }
    if (count == 0) {
        return;
    }
    auto *to = reinterpret_cast<uint4 *>(args.lines.values + line * args.hidden);
    sum_terms(terms, count, scratch.outputs, args.hidden, [&](int piece, const float2 *sums) {
        to[piece] = {pack_bf16(sums[0].x, sums[0].y), pack_bf16(sums[1].x, sums[1].y),
                     pack_bf16(sums[2].x, sums[2].y), pack_bf16(sums[3].x, sums[3].y)};
    });
}

__global__ void __launch_bounds__(WARPS *WARP) combine_lines(dispatch_args args) {
    __shared__ term all_terms[WARPS][1 + WARP];
    const moe_args &moe = args.moe;
    term *terms = all_terms[threadIdx.x / WARP];
    size_t token = warp_item();
    int lane = threadIdx.x % WARP;
    let_next_kernel_start();
    wait_for_prior_kernels();
    if (token >= moe.batch.token_count || is_padding(moe.batch, token)) {
        return;
    }
    int place = lane < args.split.ranks ? args.places[token * args.split.ranks + lane] : NO_LINE;
    int count = add_terms(terms, 0, {place, 1.0F});
    bool shared = lane == 0 && moe.shape.shared_experts > 0;
    count = add_terms(terms, count, {shared ? int(token) : NO_LINE, 1.0F});
    auto *residual = reinterpret_cast<float4 *>(moe.residual + token * moe.hidden);
    sum_terms(terms, count, args.lines.values, moe.hidden, [&](int piece, const float2 *sums) {
        float4 halves[] = {residual[2 * piece], residual[2 * piece + 1]};
#pragma unroll
        for (int i = 0; i < 2; i++) {
            residual[2 * piece + i] = {halves[i].x + sums[2 * i].x, halves[i].y + sums[2 * i].y,
                                       halves[i].z + sums[2 * i + 1].x,
                                       halves[i].w + sums[2 * i + 1].y};
        }
    });
}

} // namespace

// At worst, every rank's tokens choose nothing but this rank's experts.
size_t cuda_experts_scratch_bytes(const struct op_limits *limits) {
    if (limits->expert_ranks <= 1) {
        return 0;
    }
    moe_shape held = limits->moe;
    held.experts = CEIL_DIV(held.experts, limits->expert_ranks);
    carver memory{nullptr};
    moe_carve_lists(memory, size_t(limits->tokens) * limits->expert_ranks, PICKS_PER_LINE(held),
                    limits->hidden, held);
    return memory.used;
}

void cuda_dispatch(struct queue *queue, const struct dispatch_args *args) {
    const moe_args &moe = args->moe;
    unsigned tokens = moe.batch.token_count;
    if (tokens == 0) {
        return;
    }
    moe_scratch scratch = moe_carve(queue, moe);
    scratch.normed = args->lines.values;
    moe_route(queue, moe, scratch);
    launch(queue, pack_lines, {CEIL_DIV(tokens, WARPS), WARPS * WARP}, *args, scratch.picks);
}

void cuda_experts(struct queue *queue, const struct experts_args *args) {
    unsigned lines = args->line_count;
    if (lines == 0) {
        return;
    }
    size_t picks = PICKS_PER_LINE(args->shape);
    carver memory{queue->scratch};
    moe_scratch scratch = moe_carve_lists(memory, lines, picks, args->hidden, args->shape);
    assert(memory.used <= queue->scratch_bytes);
    scratch.normed = args->lines.values;
    moe_args moe = {.batch = {.token_count = args->line_count},
                    .hidden = args->hidden,
                    .shape = args->shape,
                    .weights = args->weights,
                    .expert_tokens = args->expert_tokens};
    launch(queue, clear_lists, {1, CLEAR_THREADS}, moe.shape.experts + moe.shape.shared_experts,
           scratch);
    moe_list(queue, moe, args->lines.picks, scratch);
    moe_grouped(queue, moe, scratch);
    launch(queue, sum_outputs, {CEIL_DIV(lines, WARPS), WARPS * WARP, WARPS * picks * sizeof(term)},
           *args, scratch);
}

void cuda_combine(struct queue *queue, const struct dispatch_args *args) {
    unsigned tokens = args->moe.batch.token_count;
    if (tokens > 0) {
        launch(queue, combine_lines, {CEIL_DIV(tokens, WARPS), WARPS * WARP}, *args);
    }
}
