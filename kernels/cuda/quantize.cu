// Makes FP8 weights. A warp takes a row, and reads it twice: for its scale, and for its values.
#include "kernels/cuda/fp8.cuh"
#include "kernels/cuda/ops.cuh"

namespace {

constexpr int BLOCK_ROWS = 8;

DEVICE_INLINE uint32_t narrow_pair(uint32_t pair, float scale) {
    float2 values = unpack_bf16(pair);
    float low = values.x / scale;
    float high = values.y / scale;
    return narrow_fp8(isnan(low) ? 0 : low, isnan(high) ? 0 : high);
}

__global__ void __launch_bounds__(BLOCK_ROWS *WARP) quantize(quantize_args args) {
    size_t row = size_t(blockIdx.x) * BLOCK_ROWS + threadIdx.x / WARP;
    int lane = threadIdx.x % WARP;
    wait_for_prior_kernels();
    if (row >= args.rows) {
        return;
    }
    const auto *in = reinterpret_cast<const uint2 *>(args.in + row * args.columns);
    uint32_t largest = 0; // Of two halves. Compared as bits, NaN is the largest of all.
    for (int i = lane; i < args.columns / 4; i += WARP) {
        largest = __vmaxu2(largest, __vmaxu2(in[i].x & 0x7fff7fff, in[i].y & 0x7fff7fff));
    }
    largest = __reduce_max_sync(ALL_LANES, max(largest << 16, largest & 0xffff0000));
    float scale = largest == 0 ? 1 : __uint_as_float(largest) / FP8_MAX;
    if (lane == 0) {
        args.scales[row] = scale;
    }
    auto *out = reinterpret_cast<uint32_t *>(args.values + row * args.columns);
    for (int i = lane; i < args.columns / 4; i += WARP) {
        out[i] = narrow_pair(in[i].x, scale) | narrow_pair(in[i].y, scale) << 16;
    }
}

} // namespace

void cuda_quantize(struct queue *queue, const struct quantize_args *args) {
    launch(queue, quantize, {unsigned(CEIL_DIV(args->rows, BLOCK_ROWS)), BLOCK_ROWS * WARP}, *args);
}
