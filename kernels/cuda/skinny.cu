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

constexpr int MAX_TOKENS = 8;
constexpr int HIDDEN = 2304;
constexpr int THREADS = 256;
constexpr int WARPS = THREADS / WARP;
constexpr int TILE_ROWS = 8;
constexpr int LANE_DEPTH = 8;
constexpr int CHUNK_DEPTH = WARPS * 4 * LANE_DEPTH;
constexpr int RING_CHUNKS = 21;
constexpr int PREFETCHED_BYTES = 80 << 10; // Into L2, beyond what the ring holds.

struct skinny_shared {
    uint4 ring[RING_CHUNKS][THREADS];
    uint4 gain[HIDDEN / LANE_DEPTH];
    float sums[2][WARPS][MAX_TOKENS * TILE_ROWS];
    float squares[WARPS][MAX_TOKENS];
};

struct weight_slice {
    const bf16 *data;
    int rows;
    int stride;
};

DEVICE_INLINE int lane_line() {
    return threadIdx.x % WARP / 4;
}

DEVICE_INLINE int lane_column(int chunk) {
    return chunk * CHUNK_DEPTH + (threadIdx.x / WARP * 4 + threadIdx.x % 4) * LANE_DEPTH;
}

// Feeds one thread its share of the block's rows, tile by tile, a group of chunks at a time.
template <int CHUNKS>
struct weight_stream {
    static constexpr int ROW_BYTES = CHUNKS * CHUNK_DEPTH * sizeof(bf16);
    static constexpr int GROUP_CHUNKS = CHUNKS % 4 == 0 ? 4 : 3;
    static constexpr int TILE_GROUPS = CHUNKS / GROUP_CHUNKS;
    static constexpr int RING_GROUPS = RING_CHUNKS / GROUP_CHUNKS;

    const bf16 *next;
    int stride;
    uint4 *ring;
    int first_row;
    int end_row;
    int next_row;
    int slot = 0;

    DEVICE_INLINE weight_stream(const weight_slice &slice, skinny_shared &shared) {
        stride = slice.stride;
        ring = &shared.ring[0][threadIdx.x];
        first_row = int(slice.rows * blockIdx.x / gridDim.x);
        end_row = int(slice.rows * (blockIdx.x + 1) / gridDim.x);
        next_row = first_row + lane_line();
        next = slice.data + size_t(next_row) * stride + lane_column(0);
#pragma unroll
        for (int i = 0; i < RING_GROUPS; i++) {
            request(i % TILE_GROUPS);
        }
        int row = first_row + RING_GROUPS / TILE_GROUPS * TILE_ROWS + int(threadIdx.x);
        if (threadIdx.x < PREFETCHED_BYTES / ROW_BYTES && row < end_row) {
            bulk_prefetch(slice.data + size_t(row) * slice.stride, ROW_BYTES);
        }
    }

    // Nothing is read for rows past the end, whose sums are dropped.
    DEVICE_INLINE void request(int group) {
        uint32_t to = shared_address(ring + slot * GROUP_CHUNKS * THREADS);
        if (next_row < end_row) {
#pragma unroll
            for (int i = 0; i < GROUP_CHUNKS; i++) {
                const bf16 *from = next + (group * GROUP_CHUNKS + i) * CHUNK_DEPTH;
                asm volatile(
                    "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2;" ::"r"(
                        to + i * THREADS * 16),
                    "l"(from), "l"(EVICT_FIRST)
                    : "memory");
            }
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
        slot = slot + 1 == RING_GROUPS ? 0 : slot + 1;
        if (group + 1 == TILE_GROUPS) {
            next_row += TILE_ROWS;
            next += TILE_ROWS * stride;
        }
    }

    // Takes the oldest group, which is `group` of its tile, and reuses its place.
    DEVICE_INLINE void take(int group, uint4 (&taken)[GROUP_CHUNKS]) {
        asm volatile("cp.async.wait_group %0;" ::"n"(RING_GROUPS - 1) : "memory");
#pragma unroll
        for (int i = 0; i < GROUP_CHUNKS; i++) {
            taken[i] = ring[(slot * GROUP_CHUNKS + i) * THREADS];
        }
        request((group + RING_GROUPS) % TILE_GROUPS);
    }
};

// Calls finish(token, row, sum) once for each of the block's results.
template <int CHUNKS, typename Finish>
DEVICE_INLINE void multiply(weight_stream<CHUNKS> &stream, const uint4 (&in)[CHUNKS],
                            int token_count, skinny_shared &shared, Finish finish) {
    constexpr int GROUP_CHUNKS = weight_stream<CHUNKS>::GROUP_CHUNKS;
    int parity = 0;
    for (int tile_row = stream.first_row; tile_row < stream.end_row; tile_row += TILE_ROWS) {
        // Rows 0 to 7 of M hold the front half of a lane's values, and rows 8 to 15 the back half.
        float front[4] = {};
        float back[4] = {};
#pragma unroll
        for (int group = 0; group < CHUNKS / GROUP_CHUNKS; group++) {
            uint4 weights[GROUP_CHUNKS];
            stream.take(group, weights);
#pragma unroll
            for (int i = 0; i < GROUP_CHUNKS; i++) {
                int chunk = group * GROUP_CHUNKS + i;
                const uint32_t x[4] = {in[chunk].x, in[chunk].z, in[chunk].y, in[chunk].w};
                mma(front, x, weights[i].x, weights[i].y);
                mma(back, x, weights[i].z, weights[i].w);
            }
        }
        float2 *warp_sums = reinterpret_cast<float2 *>(shared.sums[parity][threadIdx.x / WARP]);
        warp_sums[threadIdx.x % WARP] = {front[0] + back[2], front[1] + back[3]};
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
}

DEVICE_INLINE uint32_t gained_pair(float low, float high, uint32_t gain, float &squares) {
    squares += low * low + high * high;
    return pack_bf16(low * unpack_bf16(gain).x, high * unpack_bf16(gain).y);
}

static __global__ void __launch_bounds__(THREADS, 2) project_kernel(project_args args) {
    constexpr int CHUNKS = HIDDEN / CHUNK_DEPTH;
    extern __shared__ uint4 memory[];
    skinny_shared &shared = *reinterpret_cast<skinny_shared *>(memory);
    let_next_kernel_start();
    for (int i = threadIdx.x; i < CHUNKS * CHUNK_DEPTH / LANE_DEPTH; i += THREADS) {
        const uint4 *gain = reinterpret_cast<const uint4 *>(args.norm.gain);
        shared.gain[i] = gain[i];
    }
    weight_stream<CHUNKS> stream({args.weight, args.out_width, HIDDEN}, shared);
    bool has_token = lane_line() < args.token_count;
    int line = has_token && args.lines != nullptr ? args.lines[lane_line()] : lane_line();
    __syncthreads();
    wait_for_prior_kernels();

    float4 raw[CHUNKS][2] = {};
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk++) {
        if (has_token) {
            const float *from = args.residual + size_t(line) * HIDDEN + lane_column(chunk);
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
        float value = sum * rsqrtf(total / HIDDEN + args.norm.epsilon);
        size_t index = size_t(token) * args.out_width + row;
        if (args.float_out) {
            static_cast<float *>(args.out)[index] = value;
        } else {
            static_cast<__nv_bfloat16 *>(args.out)[index] = __float2bfloat16(value);
        }
    });
}

// Takes CHUNKS chunks from `first_column` on.
template <int CHUNKS>
static __global__ void __launch_bounds__(THREADS, 2)
    accumulate_kernel(accumulate_args args, int first_column) {
    extern __shared__ uint4 memory[];
    skinny_shared &shared = *reinterpret_cast<skinny_shared *>(memory);
    let_next_kernel_start();
    weight_stream<CHUNKS> stream({args.weight + first_column, args.hidden, args.in_width}, shared);
    wait_for_prior_kernels();

    const bf16 *line = args.in + size_t(lane_line()) * args.in_width + first_column;
    uint4 in[CHUNKS] = {};
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk++) {
        if (lane_line() < args.token_count) {
            in[chunk] = __ldcg(reinterpret_cast<const uint4 *>(line + lane_column(chunk)));
        }
    }
    // Each element has one writer; the atomic only saves waiting for a load.
    multiply(stream, in, args.token_count, shared, [&](int token, int row, float sum) {
        atomicAdd(args.residual + size_t(token) * args.hidden + row, sum);
    });
}

static launch_shape whole_chip(const struct queue *queue) {
    return {queue->sm_count, THREADS, sizeof(skinny_shared)};
}

bool skinny_project(struct queue *queue, const project_args &args) {
    if (args.token_count > MAX_TOKENS || args.hidden != HIDDEN) {
        return false;
    }
    launch(queue, project_kernel, whole_chip(queue), args);
    return true;
}

bool skinny_accumulate(struct queue *queue, const accumulate_args &args) {
    constexpr int WIDE = 16; // As many chunks of input as fit in registers.
    constexpr int NARROW = 4;
    if (args.token_count > MAX_TOKENS || args.in_width % (NARROW * CHUNK_DEPTH) != 0) {
        return false;
    }
    int column = 0;
    for (; column + WIDE * CHUNK_DEPTH <= args.in_width; column += WIDE * CHUNK_DEPTH) {
        launch(queue, accumulate_kernel<WIDE>, whole_chip(queue), args, column);
    }
    for (; column < args.in_width; column += NARROW * CHUNK_DEPTH) {
        launch(queue, accumulate_kernel<NARROW>, whole_chip(queue), args, column);
    }
    return true;
}
