// The digest and seeded weights: plain streaming kernels, 16 bytes a thread at a time.
#include "kernels/cuda/ops.cuh"
#include "kernels/cuda/ptx.cuh"
#include "kernels/seeded.h"

constexpr int THREADS = 256;
constexpr int BLOCKS_PER_SM = 4;
constexpr int LOADS_PER_THREAD = 8;
constexpr uint64_t TILE_WORDS = THREADS * LOADS_PER_THREAD;

// The pieces' tiles are dealt round the blocks, so pieces of any sizes balance.
static __global__ void __launch_bounds__(THREADS) digest_kernel(digest_args args) {
    wait_for_prior_kernels();
    unsigned long long sum = 0;
    uint64_t tile = blockIdx.x;
    for (int index = 0; index < args.piece_count; index++) {
        digest_piece piece = args.pieces[index];
        const ulonglong2 *words = static_cast<const ulonglong2 *>(piece.data);
        uint64_t word_count = piece.bytes / sizeof *words;
        uint64_t tile_count = CEIL_DIV(word_count, TILE_WORDS);
        for (; tile < tile_count; tile += gridDim.x) {
            uint64_t first = tile * TILE_WORDS + threadIdx.x;
            ulonglong2 loaded[LOADS_PER_THREAD];
#pragma unroll
            for (int i = 0; i < LOADS_PER_THREAD; i++) {
                loaded[i] = __ldcg(words + MIN(first + i * THREADS, word_count - 1));
            }
#pragma unroll
            for (int i = 0; i < LOADS_PER_THREAD; i++) {
                uint64_t word = first + i * THREADS;
                uint64_t offset = piece.offset + word * sizeof *words;
                sum += word < word_count ? digest_block(loaded[i].x, loaded[i].y, offset) : 0;
            }
        }
        tile -= tile_count;
    }
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
        sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    }
    if (threadIdx.x % WARP == 0) {
        atomicAdd(reinterpret_cast<unsigned long long *>(args.digest), sum);
    }
}

void cuda_digest(struct queue *queue, const struct digest_args *args) {
    launch(queue, digest_kernel, {queue->sm_count * BLOCKS_PER_SM, THREADS}, *args);
}

static __global__ void __launch_bounds__(THREADS) randomize_kernel(randomize_args args) {
    wait_for_prior_kernels();
    size_t stride = size_t(gridDim.x) * THREADS;
    for (size_t word = blockIdx.x * THREADS + threadIdx.x; 4 * word < args.count; word += stride) {
        uint64_t bits = seeded_bits(args.seed, word);
        float values[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            values[i] = seeded_weight(bits, i, args.mean, args.spread);
        }
        if (4 * word + 4 <= args.count) {
            reinterpret_cast<uint2 *>(args.out)[word] = {pack_bf16(values[0], values[1]),
                                                         pack_bf16(values[2], values[3])};
            continue;
        }
#pragma unroll
        for (int i = 0; i < 3; i++) {
            if (4 * word + i < args.count) {
                args.out[4 * word + i] = bf16(pack_bf16(values[i], 0));
            }
        }
    }
}

void cuda_randomize(struct queue *queue, const struct randomize_args *args) {
    launch(queue, randomize_kernel, {queue->sm_count * 2 * BLOCKS_PER_SM, THREADS}, *args);
}
