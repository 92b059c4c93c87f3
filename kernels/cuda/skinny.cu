// Dense products of up to 8 tokens.
//
// Tiling: one block a multiprocessor, each with an equal run of weight rows, taken 8 at a time as
// the N side of mma. The tokens are the M side and stay in registers. The depth is cut into chunks
// of 256, of which a warp takes 32. The order within a dot product is free, so a lane takes 8
// adjacent values of both operands and nothing is shuffled.
//
// Memory: each thread streams its own weights through a private ring in shared memory. The ring
// fills before the grid dependency wait, so weights arrive while the previous kernel ends.
//
// Barriers: the ring needs none. One a tile joins the warps' sums, which are double-buffered.
// The norm's scale is applied to those sums, so no barrier stands between the input and the mma.
#include "kernels/cuda/skinny.cuh"

#include "kernels/cuda/ptx.cuh"

constexpr int THREADS = 256;
constexpr int WARPS = THREADS / WARP;
constexpr int TILE_ROWS = 8;
constexpr int LANE_DEPTH = 8;
constexpr int CHUNK_DEPTH = WARPS * 4 * LANE_DEPTH;
constexpr int RING_CHUNKS = 21;

struct skinny_shared {
    uint4 ring[RING_CHUNKS][THREADS];
    uint4 gain[SKINNY_DEPTH / LANE_DEPTH];
    float sums[2][WARPS][SKINNY_TOKENS * TILE_ROWS];
    float squares[WARPS][SKINNY_TOKENS];
};

struct weight_slice {
    const bf16 *data;
    int rows;
    int depth;
    int stride;
};

DEVICE_INLINE int lane_line() {
    return threadIdx.x % WARP / 4;
}

DEVICE_INLINE int lane_column(int chunk) {
    return chunk * CHUNK_DEPTH + (threadIdx.x / WARP * 4 + threadIdx.x % 4) * LANE_DEPTH;
}

// Feeds one thread its share of the block's rows, tile by tile and chunk by chunk.
template <int CHUNKS>
struct weight_stream {
    weight_slice weights;
    uint4 *ring;
    int first_row;
    int end_row;
    int next_row;
    int slot = 0;

    DEVICE_INLINE weight_stream(const weight_slice &slice, skinny_shared &shared) {
        weights = slice;
        ring = &shared.ring[0][threadIdx.x];
        first_row = int(int64_t(slice.rows) * blockIdx.x / gridDim.x);
        end_row = int(int64_t(slice.rows) * (blockIdx.x + 1) / gridDim.x);
        next_row = first_row + lane_line();
#pragma unroll
        for (int i = 0; i < RING_CHUNKS; i++) {
            request(i % CHUNKS);
        }
    }

    // Past the end of the rows or the depth, nothing is read and the slot is zeroed.
    DEVICE_INLINE void request(int chunk) {
        bool inside = next_row < end_row && lane_column(chunk) < weights.depth;
        size_t offset = inside ? size_t(next_row) * weights.stride + lane_column(chunk) : 0;
        asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;\n"
                     "cp.async.commit_group;" ::"r"(shared_address(ring + slot * THREADS)),
                     "l"(weights.data + offset), "r"(inside ? 16 : 0), "l"(EVICT_FIRST)
                     : "memory");
        slot = slot + 1 == RING_CHUNKS ? 0 : slot + 1;
        next_row += chunk + 1 == CHUNKS ? TILE_ROWS : 0;
    }

    DEVICE_INLINE uint4 oldest() const {
        asm volatile("cp.async.wait_group %0;" ::"n"(RING_CHUNKS - 1) : "memory");
        return ring[slot * THREADS];
    }
};

// Calls finish(token, row, sum) once for each of the block's results.
template <int CHUNKS, typename Finish>
DEVICE_INLINE void multiply(weight_stream<CHUNKS> &stream, const uint4 (&in)[CHUNKS],
                            int token_count, skinny_shared &shared, Finish finish) {
    int parity = 0;
    for (int tile_row = stream.first_row; tile_row < stream.end_row; tile_row += TILE_ROWS) {
        float even[4] = {};
        float odd[4] = {};
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
            uint4 weight = stream.oldest();
            mma(even, {in[chunk].x, 0, in[chunk].y, 0}, weight.x, weight.y);
            mma(odd, {in[chunk].z, 0, in[chunk].w, 0}, weight.z, weight.w);
            stream.request((chunk + RING_CHUNKS) % CHUNKS);
        }
        float2 *warp_sums = reinterpret_cast<float2 *>(shared.sums[parity][threadIdx.x / WARP]);
        warp_sums[threadIdx.x % WARP] = {even[0] + odd[0], even[1] + odd[1]};
        __syncthreads();
        int token = threadIdx.x / TILE_ROWS;
        int row = tile_row + threadIdx.x % TILE_ROWS;
        if (token < token_count && row < stream.end_row) {
            float sum = 0;
#pragma unroll
            for (int warp = 0; warp < WARPS; warp++) {
                sum += shared.sums[parity][warp][threadIdx.x];
            }
            finish(token, row, sum);
        }
        parity ^= 1;
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
}

DEVICE_INLINE uint32_t gained_pair(float low, float high, uint32_t gain, float &squares) {
    squares += low * low + high * high;
    return pack_bf16(low * unpack_bf16(gain).x, high * unpack_bf16(gain).y);
}

template <int CHUNKS>
static __global__ void __launch_bounds__(THREADS, 2) project_kernel(project_args args) {
    extern __shared__ uint4 memory[];
    skinny_shared &shared = *reinterpret_cast<skinny_shared *>(memory);
    let_next_kernel_start();
    for (int i = threadIdx.x; i < CHUNKS * CHUNK_DEPTH / LANE_DEPTH; i += THREADS) {
        const uint4 *gain = reinterpret_cast<const uint4 *>(args.norm.gain);
        shared.gain[i] = i * LANE_DEPTH < args.hidden ? gain[i] : uint4{};
    }
    weight_stream<CHUNKS> stream({args.weight, args.out_width, args.hidden, args.hidden}, shared);
    bool has_token = lane_line() < args.token_count;
    int line = has_token && args.lines != nullptr ? args.lines[lane_line()] : lane_line();
    __syncthreads();
    wait_for_prior_kernels();

    float4 raw[CHUNKS][2] = {};
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk++) {
        if (has_token && lane_column(chunk) < args.hidden) {
            const float *from = args.residual + size_t(line) * args.hidden + lane_column(chunk);
            raw[chunk][0] = __ldcg(reinterpret_cast<const float4 *>(from));
            raw[chunk][1] = __ldcg(reinterpret_cast<const float4 *>(from) + 1);
        }
    }
    uint4 in[CHUNKS];
    float squares = 0;
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk++) {
        uint4 gain = shared.gain[lane_column(chunk) / LANE_DEPTH];
        in[chunk].x = gained_pair(raw[chunk][0].x, raw[chunk][0].y, gain.x, squares);
        in[chunk].y = gained_pair(raw[chunk][0].z, raw[chunk][0].w, gain.y, squares);
        in[chunk].z = gained_pair(raw[chunk][1].x, raw[chunk][1].y, gain.z, squares);
        in[chunk].w = gained_pair(raw[chunk][1].z, raw[chunk][1].w, gain.w, squares);
    }
    squares += __shfl_xor_sync(ALL_LANES, squares, 1);
    squares += __shfl_xor_sync(ALL_LANES, squares, 2);
    if (threadIdx.x % 4 == 0) {
        shared.squares[threadIdx.x / WARP][lane_line()] = squares;
    }

    multiply(stream, in, args.token_count, shared, [&](int token, int row, float sum) {
        float total = 0;
#pragma unroll
        for (int warp = 0; warp < WARPS; warp++) {
            total += shared.squares[warp][token];
        }
        float value = sum * rsqrtf(total / float(args.hidden) + args.norm.epsilon);
        size_t index = size_t(token) * args.out_width + row;
        if (args.float_out) {
            static_cast<float *>(args.out)[index] = value;
        } else {
            static_cast<__nv_bfloat16 *>(args.out)[index] = __float2bfloat16(value);
        }
    });
}

// Takes `depth` columns from `first_column` on.
template <int CHUNKS>
static __global__ void __launch_bounds__(THREADS, 2)
    accumulate_kernel(accumulate_args args, int first_column, int depth) {
    extern __shared__ uint4 memory[];
    skinny_shared &shared = *reinterpret_cast<skinny_shared *>(memory);
    let_next_kernel_start();
    weight_stream<CHUNKS> stream({args.weight + first_column, args.hidden, depth, args.in_width},
                                 shared);
    wait_for_prior_kernels();

    const bf16 *line = args.in + size_t(lane_line()) * args.in_width + first_column;
    uint4 in[CHUNKS] = {};
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk++) {
        if (lane_line() < args.token_count && lane_column(chunk) < depth) {
            in[chunk] = __ldcg(reinterpret_cast<const uint4 *>(line + lane_column(chunk)));
        }
    }
    // Each element has one writer; the atomic only saves waiting for a load.
    multiply(stream, in, args.token_count, shared, [&](int token, int row, float sum) {
        atomicAdd(args.residual + size_t(token) * args.hidden + row, sum);
    });
}

// The published model's two depths; others run on the next size up.
constexpr int SHALLOW_CHUNKS = 2304 / CHUNK_DEPTH;
constexpr int DEEP_CHUNKS = SKINNY_DEPTH / CHUNK_DEPTH;

static launch_shape whole_chip(const struct queue *queue) {
    return {queue->sm_count, THREADS, sizeof(skinny_shared)};
}

void skinny_project(struct queue *queue, const project_args &args) {
    bool shallow = args.hidden <= SHALLOW_CHUNKS * CHUNK_DEPTH;
    launch(queue, shallow ? project_kernel<SHALLOW_CHUNKS> : project_kernel<DEEP_CHUNKS>,
           whole_chip(queue), args);
}

void skinny_accumulate(struct queue *queue, const accumulate_args &args) {
    for (int column = 0; column < args.in_width; column += SKINNY_DEPTH) {
        int depth = MIN(SKINNY_DEPTH, args.in_width - column);
        bool shallow = depth <= SHALLOW_CHUNKS * CHUNK_DEPTH;
        launch(queue, shallow ? accumulate_kernel<SHALLOW_CHUNKS> : accumulate_kernel<DEEP_CHUNKS>,
               whole_chip(queue), args, column, depth);
    }
}
