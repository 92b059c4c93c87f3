// Embedding and dense products. A few tokens go to the skinny kernels; more are normed or gated
// into scratch memory, a block a token, and multiplied by the slim or the broad product.
#include "kernels/cuda/broad.cuh"
#include "kernels/cuda/norm.cuh"
#include "kernels/cuda/ops.cuh"
#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/skinny.cuh"
#include "kernels/cuda/slim.cuh"

constexpr int THREADS = 192;

static __global__ void __launch_bounds__(THREADS) embed_kernel(embed_args args) {
    // The next kernel is not let in early: kernels after it read what earlier steps left.
    wait_for_prior_kernels();
    let_next_kernel_start();
    int token = args.tokens[blockIdx.x];
    if (token < 0) {
        token = args.lane_tokens[-1 - token];
    }
    auto from = reinterpret_cast<const uint2 *>(args.table + size_t(token) * args.hidden);
    auto to = reinterpret_cast<float4 *>(args.residual + size_t(blockIdx.x) * args.hidden);
#pragma unroll 3
    for (int i = threadIdx.x; i < args.hidden / 4; i += THREADS) {
        uint2 values = __ldg(from + i);
        float2 low = unpack_bf16(values.x);
        float2 high = unpack_bf16(values.y);
        to[i] = {low.x, low.y, high.x, high.y};
    }
}

void cuda_embed(struct queue *queue, const struct embed_args *args) {
    launch(queue, embed_kernel, {args->token_count, THREADS}, *args);
}

static __global__ void __launch_bounds__(LINE_THREADS)
    norm_kernel(project_args args, bf16 *normed) {
    let_next_kernel_start();
    wait_for_prior_kernels();
    size_t line = args.lines != nullptr ? args.lines[blockIdx.x] : blockIdx.x;
    norm_line(args.residual + line * args.hidden, args.hidden, args.norm,
              normed + size_t(blockIdx.x) * args.hidden);
}

void cuda_project(struct queue *queue, const struct project_args *args) {
    if (skinny_project(queue, *args)) {
        return;
    }
    bf16 *normed = args->normed;
    if (!hands_over(normed, args->token_count)) {
        normed = reinterpret_cast<bf16 *>(queue->scratch);
        launch(queue, norm_kernel, {args->token_count, LINE_THREADS}, *args, normed);
    }
    dense_product product = {.rows = args->token_count,
                             .columns = args->out_width,
                             .depth = args->hidden,
                             .in = normed,
                             .weight = args->weight,
                             .out = args->out,
                             .float_out = args->float_out};
    if (!slim_product(queue, product)) {
        broad_product(queue, product);
    }
}

DEVICE_INLINE uint32_t gate_pair(uint32_t gates, uint32_t values) {
    float2 gate = unpack_bf16(gates);
    float2 value = unpack_bf16(values);
    return pack_bf16(silu(gate.x) * value.x, silu(gate.y) * value.y);
}

static __global__ void __launch_bounds__(THREADS) gate_kernel(accumulate_args args, bf16 *gated) {
    let_next_kernel_start();
    wait_for_prior_kernels();
    int vectors = args.in_width / 8;
    int i = blockIdx.y * THREADS + threadIdx.x;
    if (i < vectors) {
        auto line = reinterpret_cast<const uint4 *>(args.in) + size_t(blockIdx.x) * 2 * vectors;
        uint4 gates = __ldcg(line + i);
        uint4 values = __ldcg(line + vectors + i);
        reinterpret_cast<uint4 *>(gated)[size_t(blockIdx.x) * vectors + i] = {
            gate_pair(gates.x, values.x), gate_pair(gates.y, values.y),
            gate_pair(gates.z, values.z), gate_pair(gates.w, values.w)};
    }
}

void cuda_accumulate(struct queue *queue, const struct accumulate_args *args) {
    accumulate_args plain = *args;
    if (args->gated) {
        bf16 *gated = reinterpret_cast<bf16 *>(queue->scratch);
        dim3 grid(args->token_count, CEIL_DIV(args->in_width / 8, THREADS));
        launch(queue, gate_kernel, {grid, THREADS}, *args, gated);
        plain.in = gated;
        plain.gated = false;
    }
    if (skinny_accumulate(queue, plain)) {
        return;
    }
    dense_product product = {.rows = plain.token_count,
                             .columns = plain.hidden,
                             .depth = plain.in_width,
                             .in = plain.in,
                             .weight = plain.weight,
                             .out = plain.residual,
                             .float_out = true,
                             .add = true};
    broad_product(queue, product);
}

size_t cuda_linear_scratch_bytes(const struct op_limits *limits) {
    return size_t(limits->tokens) * MAX(limits->hidden, limits->dense_width) * sizeof(bf16);
}
