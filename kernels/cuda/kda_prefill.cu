// KDA's chunked prefill in one kernel, from the projections to the gated, normed heads.
//
// Only three small products for each 16-token tile depend on the state. So a head gets four
// blocks, a multiprocessor each. One runs nothing but those products, for every prefill row in
// turn (kda_recur.cuh). Two prepare their operands from q, k and the decay (kda_keys.cuh). One
// convolves v, and norms and gates the outputs (kda_values.cuh). Work passes between them in groups
// of 64 tokens, through a ring that is small enough to stay in L2 (kda_ring.cuh).
//
// The gate is unbounded, and e^-G overflows after one token. With each token's decay floored at
// 2^-13, far below bf16's rounding, a constant factor centres a tile's e^G and e^-G in float's
// range, and the whole tile goes through the tensor cores.
//
// The state stays in float throughout. What is written to it needs more than bf16 as well: when a
// key repeats, its writes nearly cancel, but their rounding errors point elsewhere and add up. So
// `write` is computed from pairs of bf16 and applied in fp16. Values must therefore stay below
// 65,504; past that the result is NaN.
//
// Blocks wait for each other, so they take their parts in the order that they really start:
// whatever else is running, all but the last started head have their four blocks and can finish.
#include "kernels/cuda/kda_keys.cuh"
#include "kernels/cuda/kda_recur.cuh"
#include "kernels/cuda/kda_values.cuh"
#include "kernels/cuda/ops.cuh"

namespace kda {
namespace {

constexpr int VALUE_BLOCK = KEY_BLOCKS;
constexpr int RECURRENCE_BLOCK = VALUE_BLOCK + 1;
constexpr int HEAD_BLOCKS = RECURRENCE_BLOCK + 1;
constexpr int HEAD_COUNTERS = 16; // The ticket has the first of these, then each head has one.
static_assert(sizeof(ring_counters) <= HEAD_COUNTERS * sizeof(uint32_t));

using ring_slots = tile[RING_TILES];

union block_memory {
    recurrence_memory recurrence;
    key_block_memory keys;
    value_block_memory values;
};

__global__ void __launch_bounds__(THREADS, 1)
    kda_prefill(const __grid_constant__ kda_args args, ring_slots *rings, uint32_t *counters,
                const __grid_constant__ CUtensorMap projected) {
    extern __shared__ block_memory shared[];
    __shared__ uint32_t ticket;
    if (threadIdx.x == WARP) {
        prefetch_map(projected);
    }
    wait_for_prior_kernels();
    let_next_kernel_start();
    if (threadIdx.x == 0) {
        ticket = atomicInc(counters, gridDim.x - 1);
    }
    __syncthreads();
    int own = __shfl_sync(ALL_LANES, ticket, 0);
    int head = own / HEAD_BLOCKS;
    int block = own % HEAD_BLOCKS;
    ring ring = {rings[head],
                 reinterpret_cast<ring_counters *>(counters + (1 + head) * HEAD_COUNTERS)};
    if (block == RECURRENCE_BLOCK) {
        run_recurrence(args, head, ring, shared->recurrence);
    } else if (block == VALUE_BLOCK) {
        run_value_teams(args, projected, head, ring, shared->values);
    } else {
        run_key_teams(args, projected, head, block, ring, shared->keys);
    }
}

void prefill(struct queue *queue, const kda_args &args) {
    assert((1 + args.heads) * HEAD_COUNTERS <= QUEUE_COUNTERS);
    assert(args.heads * sizeof(ring_slots) <= queue->scratch_bytes);
    uint64_t width = KDA_PROJECTED_WIDTH(args.heads);
    CUtensorMap projected =
        tensor_map(queue, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, args.projected,
                   {{width, 0, INPUT_WIDTH},
                    {uint64_t(args.batch.token_count), width * sizeof(bf16), INPUT_LINES}},
                   CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_L2_PROMOTION_NONE);
    launch(queue, kda_prefill, {unsigned(args.heads) * HEAD_BLOCKS, THREADS, sizeof(block_memory)},
           args, reinterpret_cast<ring_slots *>(queue->scratch), queue->counters, projected);
}

} // namespace
} // namespace kda

size_t cuda_kda_scratch_bytes(const struct op_limits *limits) {
    return limits->kda_heads * sizeof(kda::ring_slots);
}

void cuda_kda(struct queue *queue, const struct kda_args *args) {
    if (args->batch.decode_rows > 0) {
        kda::decode(queue, *args);
    }
    if (args->batch.row_count > args->batch.decode_rows) {
        kda::prefill(queue, *args);
    }
}
