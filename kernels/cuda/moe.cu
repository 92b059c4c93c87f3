// The mixture of experts: the choice of path, the scratch memory, and the last step of the grouped
// path, in which a block adds one token's weighted expert outputs to the residual in a fixed order.
#include "kernels/cuda/moe.cuh"
#include "kernels/cuda/ops.cuh"

namespace {

constexpr int COMBINE_THREADS = 96;
constexpr int COMBINE_COLUMNS = 8; // Of a thread.

struct weighted_line {
    int32_t line;
    float weight;
};

DEVICE_INLINE void add_weighted(float4 &sums, float weight, uint32_t first, uint32_t second) {
    float2 low = unpack_bf16(first);
    float2 high = unpack_bf16(second);
    sums.x += weight * low.x;
    sums.y += weight * low.y;
    sums.z += weight * high.x;
    sums.w += weight * high.y;
}

__global__ void __launch_bounds__(COMBINE_THREADS) moe_combine(moe_args args, moe_scratch scratch) {
    extern __shared__ weighted_line lines[];
    size_t token = blockIdx.x;
    int picks = args.shape.experts_per_token + args.shape.shared_experts;
    bool padding = is_padding(args.batch, token);
    let_next_kernel_start();
    // The routing is complete: moe_products lets this kernel start only after its own wait.
    for (int i = threadIdx.x; i < picks && !padding; i += COMBINE_THREADS) {
        const moe_pick &pick = scratch.picks[token * picks + i];
        int first_line = __ldcg(&scratch.first_lines[__ldcg(&pick.expert)]);
        lines[i] = {first_line + __ldcg(&pick.rank), __ldcg(&pick.weight)};
    }
    __syncthreads();
    int column = (blockIdx.y * COMBINE_THREADS + threadIdx.x) * COMBINE_COLUMNS;
    wait_for_prior_kernels();
    if (padding || column >= args.hidden) {
        return;
    }
    auto *residual = reinterpret_cast<float4 *>(args.residual + token * args.hidden + column);
    float4 low = residual[0];
    float4 high = residual[1];
#pragma unroll 9
    for (int i = 0; i < picks; i++) {
        const bf16 *output = scratch.outputs + size_t(lines[i].line) * args.hidden + column;
        uint4 values = __ldcs(reinterpret_cast<const uint4 *>(output));
        add_weighted(low, lines[i].weight, values.x, values.y);
        add_weighted(high, lines[i].weight, values.z, values.w);
    }
    residual[0] = low;
    residual[1] = high;
}

moe_scratch carve(carver &memory, size_t tokens, size_t hidden, const moe_shape &shape) {
    moe_scratch scratch = moe_carve_lists(
        memory, tokens, shape.experts_per_token + shape.shared_experts, hidden, shape);
    scratch.normed = memory.take<bf16>(tokens * hidden);
    scratch.logits = memory.take<float>(tokens * shape.experts);
    return scratch;
}

} // namespace

moe_scratch moe_carve_lists(carver &memory, size_t tokens, size_t picks, size_t hidden,
                            const moe_shape &shape) {
    size_t experts = shape.experts + shape.shared_experts;
    size_t lines = tokens * picks;
    size_t chunks = experts + lines / CHUNK_TOKENS;
    moe_scratch scratch = {};
    scratch.picks = memory.take<moe_pick>(lines);
    scratch.counts = memory.take<int32_t>(experts);
    scratch.first_lines = memory.take<int32_t>(experts);
    scratch.tokens = memory.take<int32_t>(experts * tokens);
    scratch.chunks = memory.take<moe_chunk>(chunks);
    scratch.tiles_done = memory.take<uint32_t>(chunks);
    scratch.progress = memory.take<moe_progress>(1);
    scratch.activations = memory.take<bf16>(lines * shape.width);
    scratch.outputs = memory.take<bf16>(lines * hidden);
    return scratch;
}

moe_scratch moe_carve(struct queue *queue, const moe_args &args) {
    carver memory{queue->scratch};
    moe_scratch scratch = carve(memory, args.batch.token_count, args.hidden, args.shape);
    assert(memory.used <= queue->scratch_bytes);
    return scratch;
}

size_t cuda_moe_scratch_bytes(const struct op_limits *limits) {
    carver memory{nullptr};
    carve(memory, limits->tokens, limits->hidden, limits->moe);
    return MAX(memory.used, moe_few_scratch_bytes());
}

void cuda_moe(struct queue *queue, const struct moe_args *args) {
    int tokens = args->batch.token_count;
    if (tokens == 0 || moe_few(queue, *args)) {
        return;
    }
    moe_scratch scratch = moe_carve(queue, *args);
    moe_route(queue, *args, scratch);
    moe_grouped(queue, *args, scratch);

    dim3 grid(tokens, CEIL_DIV(args->hidden, COMBINE_THREADS * COMBINE_COLUMNS));
    size_t picks = args->shape.experts_per_token + args->shape.shared_experts;
    launch(queue, moe_combine, {grid, COMBINE_THREADS, picks * sizeof(weighted_line)}, *args,
           scratch);
}
