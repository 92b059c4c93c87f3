// KDA's decode step in one kernel: convolution, both gates, delta rule, output norm.
//
// A block of 8 warps has one head, or for small batches 1 / SPLIT of its value columns, in a
// cluster with the rest. Its share of the state is in registers: a thread has 4 columns of a few
// keys. The gates' weights are in shared memory, in the order that each thread feeds them to mma.
//
//   1. Warps 0 to 2 convolve q, k and v; warp 3 makes the output gate and 4 to 7 the decay.
//   2. After a barrier, all decay the state and sum their keys' part of S'k and S'q.
//   3. After another, all update and store the state. Warp 0 writes the output, which is
//      S'q + (q.k) r and so does not wait for the update.
//
// A cluster shares only the output's sum of squares, sent straight to each block's transaction
// barrier. Its arrival also shows that every block has read the history, which may then change.
#include "kernels/cuda/kda.cuh"

namespace kda {
namespace {

constexpr int WARPS = 8;
constexpr int THREADS = WARPS * WARP;
constexpr int BLOCKS_PER_SM = 2;
constexpr int CLUSTER = 4;
constexpr int GATE_WARP = PARTS;
constexpr int FIRST_DECAY_WARP = GATE_WARP + 1;
constexpr int PIECES = DIM / WARP; // A warp takes a line in four 16-byte pieces a lane.

// The weights of 32 of a gate's channels: [channel / 8][piece][lane].
using gate_block = uint4[4][PIECES][WARP];

template <int SPLIT>
struct workspace {
    static constexpr int COLUMNS = DIM / SPLIT;
    static constexpr int ACROSS = COLUMNS / 4;          // Threads along a row of the state.
    static constexpr int KEYS = DIM * ACROSS / THREADS; // Rows of the state that a thread has.
    static constexpr int GATE_BLOCKS = COLUMNS / WARP;

    gate_block decay_up[DIM / WARP];
    gate_block gate_up[GATE_BLOCKS];
    alignas(16) float parts[PARTS][DIM];
    alignas(16) float decay[DIM];
    alignas(16) float gate[COLUMNS];
    float4 recalled[WARPS][ACROSS];
    float4 read[WARPS][ACROSS];
    alignas(16) float squares[CLUSTER];
    uint64_t squares_arrived;
};

DEVICE_INLINE void fetch_gate_block(gate_block &block, const bf16 *weights) {
    int lane = threadIdx.x % WARP;
#pragma unroll
    for (int eighth = 0; eighth < 4; eighth++) {
#pragma unroll
        for (int piece = 0; piece < PIECES; piece++) {
            copy_16_async(&block[eighth][piece][lane],
                          weights + (8 * eighth + lane / 4) * DIM + 32 * piece + 8 * (lane % 4));
        }
    }
}

// The channel of a block whose logit expand_gate gives this lane.
DEVICE_INLINE int gate_channel() {
    return 8 * (threadIdx.x % 4) + threadIdx.x % WARP / 4;
}

// Every column of the product is the same, so each lane of a quad keeps another row.
DEVICE_INLINE float expand_gate(const gate_block &block, const uint4 (&low_rank)[PIECES]) {
    int lane = threadIdx.x % WARP;
    float sums[2][2][4] = {};
#pragma unroll
    for (int piece = 0; piece < PIECES; piece++) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            uint4 top = block[2 * half][piece][lane];
            uint4 bottom = block[2 * half + 1][piece][lane];
            uint4 in = low_rank[piece];
            mma(sums[half][0], {top.x, bottom.x, top.y, bottom.y}, in.x, in.y);
            mma(sums[half][1], {top.z, bottom.z, top.w, bottom.w}, in.z, in.w);
        }
    }
    float logit = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        float sum = sums[i / 2][0][i % 2 * 2] + sums[i / 2][1][i % 2 * 2];
        logit = lane % 4 == i ? sum : logit;
    }
    return logit;
}

DEVICE_INLINE void add_scaled(float4 &sum, float scale, float4 value) {
    sum.x = fmaf(scale, value.x, sum.x);
    sum.y = fmaf(scale, value.y, sum.y);
    sum.z = fmaf(scale, value.z, sum.z);
    sum.w = fmaf(scale, value.w, sum.w);
}

DEVICE_INLINE float4 scaled(float scale, float4 value) {
    return {scale * value.x, scale * value.y, scale * value.z, scale * value.w};
}

DEVICE_INLINE float dot(float4 a, float4 b) {
    return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}

// Sums over the lanes that have the same columns.
template <int ACROSS>
DEVICE_INLINE float4 sum_down(float4 value) {
#pragma unroll
    for (int distance = ACROSS; distance < WARP; distance *= 2) {
        value.x += __shfl_xor_sync(ALL_LANES, value.x, distance);
        value.y += __shfl_xor_sync(ALL_LANES, value.y, distance);
        value.z += __shfl_xor_sync(ALL_LANES, value.z, distance);
        value.w += __shfl_xor_sync(ALL_LANES, value.w, distance);
    }
    return value;
}

template <int ACROSS>
DEVICE_INLINE float4 sum_warps(const float4 (&partial)[WARPS][ACROSS]) {
    float4 sum = partial[0][threadIdx.x % ACROSS];
#pragma unroll
    for (int warp = 1; warp < WARPS; warp++) {
        add_scaled(sum, 1, partial[warp][threadIdx.x % ACROSS]);
    }
    return sum;
}

DEVICE_INLINE void send_to_block(int rank, float *to, float value, uint64_t *barrier) {
    asm volatile("{\n.reg .b32 to, barrier;\n"
                 "mapa.shared::cluster.u32 to, %0, %3;\n"
                 "mapa.shared::cluster.u32 barrier, %2, %3;\n"
                 "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], %1, [barrier];\n"
                 "}" ::"r"(shared_address(to)),
                 "r"(__float_as_uint(value)), "r"(shared_address(barrier)), "r"(rank)
                 : "memory");
}

template <int SPLIT>
struct head_step {
    using space = workspace<SPLIT>;

    const kda_args &args;
    space &shared;
    int head = blockIdx.x / SPLIT;
    int rank = blockIdx.x % SPLIT;
    int warp = threadIdx.x / WARP;
    int lane = threadIdx.x % WARP;
    int first_key = threadIdx.x / space::ACROSS * space::KEYS;
    int own_column = threadIdx.x % space::ACROSS * 4;
    int column = rank * space::COLUMNS + own_column;
    int conv_column = part_column(args, min(warp, int(VALUE)), head) + 4 * lane;
    int decay_channel = warp % FIRST_DECAY_WARP * WARP + gate_channel();
    float bias = args.weights.dt_bias[head * DIM + decay_channel];
    float a_log = args.weights.a_log[head];
    uint2 gains = load_as<uint2>(args.weights.o_norm.gain + column);
    float4 state[space::KEYS];
    uint2 window[KDA_CONV_TAPS];
    float beta_logit;

    // Each thread fetches what it alone will read, so no barrier follows.
    DEVICE_INLINE void fetch_weights() const {
        if (warp >= FIRST_DECAY_WARP) {
            int block = warp - FIRST_DECAY_WARP;
            fetch_gate_block(shared.decay_up[block],
                             gate_weights(args, DECAY_GATE, head) + block * WARP * DIM);
        } else if (warp == GATE_WARP) {
            const bf16 *weights =
                gate_weights(args, OUTPUT_GATE, head) + rank * space::COLUMNS * DIM;
            for (int block = 0; block < space::GATE_BLOCKS; block++) {
                fetch_gate_block(shared.gate_up[block], weights + block * WARP * DIM);
            }
        }
    }

    DEVICE_INLINE float4 *state_row(int slot, int i) const {
        float *first = slot_matrix(args, slot, head) + first_key * DIM + column;
        return reinterpret_cast<float4 *>(first + i * DIM);
    }

    // L1 is too small to keep enough loads from memory in flight, so a row goes to L2 beforehand.
    DEVICE_INLINE void prefetch(int token, const row &row) const {
        if (row.count == 0 || row.slot_in == NO_SLOT) {
            return;
        }
        if (threadIdx.x == THREADS - 1) {
            bulk_prefetch(slot_matrix(args, row.slot_in, head), KDA_MATRIX_BYTES(1));
        }
        if (warp < PARTS) {
            prefetch_line(projected_line(args, token) + conv_column);
            for (int age = 0; age < HISTORY; age++) {
                prefetch_line(slot_history(args, row.slot_in, age, conv_column));
            }
        }
    }

    DEVICE_INLINE void load_window(int slot) {
        if (warp < PARTS) {
#pragma unroll
            for (int age = 0; age < HISTORY; age++) {
                window[age] = load_history(args, slot, age, conv_column);
            }
        }
    }

    DEVICE_INLINE void load_state(int slot) {
#pragma unroll
        for (int i = 0; i < space::KEYS; i++) {
            state[i] = slot == NO_SLOT ? float4{} : __ldcs(state_row(slot, i));
        }
    }

    DEVICE_INLINE void convolve(const convolution &taps) const {
        float y[4];
        taps.apply(window, y);
        float4 part = {y[0], y[1], y[2], y[3]};
        if (warp != VALUE) {
            float length = warp == QUERY ? QUERY_SCALE : 1;
            part = scaled(length * rsqrtf(warp_sum(dot(part, part)) + L2_EPSILON), part);
        }
        reinterpret_cast<float4 *>(shared.parts[warp])[lane] = part;
    }

    DEVICE_INLINE void store_history(int slot) const {
#pragma unroll
        for (int age = 0; age < HISTORY; age++) {
            *slot_history(args, slot, age, conv_column) = window[age + 1];
        }
    }

    DEVICE_INLINE void make_gates(const bf16 *line) const {
        line += gate_column(args, warp == GATE_WARP ? OUTPUT_GATE : DECAY_GATE) + 8 * (lane % 4);
        uint4 low_rank[PIECES];
#pragma unroll
        for (int piece = 0; piece < PIECES; piece++) {
            low_rank[piece] = load_as<uint4>(line + 32 * piece);
        }
        if (warp == GATE_WARP) {
#pragma unroll 1
            for (int block = 0; block < space::GATE_BLOCKS; block++) {
                shared.gate[block * WARP + gate_channel()] =
                    sigmoid(expand_gate(shared.gate_up[block], low_rank));
            }
        } else {
            float logit = expand_gate(shared.decay_up[warp - FIRST_DECAY_WARP], low_rank);
            // Near 1 this is rounded correctly and exp is not; the error would add up over tokens.
            shared.decay[decay_channel] =
                1 + expm1f(-expf(a_log) * LN_2 * softplus_base2((logit + bias) * LOG2_E));
        }
    }

    DEVICE_INLINE void decay_and_read() {
        float4 recalled = {};
        float4 read = {};
#pragma unroll
        for (int i = 0; i < space::KEYS; i++) {
            state[i] = scaled(shared.decay[first_key + i], state[i]);
            add_scaled(recalled, shared.parts[KEY][first_key + i], state[i]);
            add_scaled(read, shared.parts[QUERY][first_key + i], state[i]);
        }
        recalled = sum_down<space::ACROSS>(recalled);
        read = sum_down<space::ACROSS>(read);
        if (lane < space::ACROSS) {
            shared.recalled[warp][lane] = recalled;
            shared.read[warp][lane] = read;
        }
    }

    // Starts the exchange in a cluster, and returns this block's sum of squares.
    DEVICE_INLINE float make_output(float4 change, float overlap, float4 &out) const {
        out = sum_warps(shared.read);
        add_scaled(out, overlap, change);
        float squares = dot(out, out);
#pragma unroll
        for (int distance = 1; distance < space::ACROSS; distance *= 2) {
            squares += __shfl_xor_sync(ALL_LANES, squares, distance);
        }
        if (SPLIT > 1 && lane < SPLIT) {
            send_to_block(lane, &shared.squares[rank], squares, &shared.squares_arrived);
        }
        return squares;
    }

    DEVICE_INLINE void store_output(int token, float4 out, float squares) const {
        out = scaled(rsqrtf(squares / DIM + args.weights.o_norm.epsilon), out);
        float4 gate = load_as<float4>(&shared.gate[own_column]);
        float gain[4];
        unpack_four(gains, gain);
        *reinterpret_cast<uint2 *>(head_out(args, token, head) + column) =
            pack_four({gain[0] * gate.x * out.x, gain[1] * gate.y * out.y, gain[2] * gate.z * out.z,
                       gain[3] * gate.w * out.w});
    }

    DEVICE_INLINE void prepare(int token, const row &row, const convolution &taps) {
        const bf16 *line = projected_line(args, token);
        beta_logit = load_bf16(line + beta_column(args, head));
        if (warp < PARTS) {
            window[HISTORY] = load_as<uint2>(line + conv_column);
            convolve(taps);
            if (SPLIT == 1) {
                store_history(row.slot_out);
            }
        } else {
            make_gates(line);
        }
    }

    DEVICE_INLINE void update(int token, const row &row) {
        __syncthreads();

        float overlap = warp_sum(dot(load_as<float4>(&shared.parts[QUERY][4 * lane]),
                                     load_as<float4>(&shared.parts[KEY][4 * lane])));
        decay_and_read();
        __syncthreads();

        float4 change = load_as<float4>(&shared.parts[VALUE][column]);
        add_scaled(change, -1, sum_warps(shared.recalled));
        change = scaled(sigmoid(beta_logit), change);
        float4 out = {};
        float squares = warp == 0 ? make_output(change, overlap, out) : 0;
#pragma unroll
        for (int i = 0; i < space::KEYS; i++) {
            add_scaled(state[i], shared.parts[KEY][first_key + i], change);
            __stcs(state_row(row.slot_out, i), state[i]);
        }
        if (SPLIT > 1 && warp < PARTS) {
            barrier_wait(shared_address(&shared.squares_arrived), 0);
            squares = dot(load_as<float4>(shared.squares), {1, 1, 1, 1});
            if (rank == CLUSTER - 1) {
                store_history(row.slot_out);
            }
        }
        if (threadIdx.x < space::ACROSS) {
            store_output(token, out, squares);
        }
    }
};

template <int SPLIT>
DEVICE_INLINE workspace<SPLIT> &block_workspace() {
    extern __shared__ uint4 memory[];
    return *reinterpret_cast<workspace<SPLIT> *>(memory);
}

// A cluster for each head of each row, for the shortest time from input to output.
__global__
__launch_bounds__(THREADS,
                  BLOCKS_PER_SM) void kda_decode_spread(const __grid_constant__ kda_args args) {
    let_next_kernel_start();
    head_step<CLUSTER> step = {args, block_workspace<CLUSTER>()};
    if (threadIdx.x == 0) {
        uint32_t arrived = shared_address(&step.shared.squares_arrived);
        barrier_init(arrived, 1);
        barrier_arrive_expecting(arrived, sizeof step.shared.squares);
    }
    row row = args.batch.rows[blockIdx.y];
    step.fetch_weights();
    convolution taps(args, step.conv_column);
    int slot = row.count > 0 ? row.slot_in : NO_SLOT;
    step.load_window(slot);
    step.load_state(slot);
    wait_for_copies();
    asm volatile("barrier.cluster.arrive;" ::: "memory");
    asm volatile("barrier.cluster.wait;" ::: "memory");
    wait_for_prior_kernels();
    if (row.count > 0) {
        step.prepare(blockIdx.y, row, taps);
        step.update(blockIdx.y, row);
    }
}

// A block keeps one head's weights and takes it through many rows.
__global__
__launch_bounds__(THREADS,
                  BLOCKS_PER_SM) void kda_decode_batch(const __grid_constant__ kda_args args) {
    let_next_kernel_start();
    head_step<1> step = {args, block_workspace<1>()};
    row next = args.batch.rows[blockIdx.y];
    step.fetch_weights();
    step.prefetch(blockIdx.y, next);
    wait_for_copies();
    wait_for_prior_kernels();
    for (int token = blockIdx.y; token < args.batch.decode_rows; token += gridDim.y) {
        row row = next;
        int later = token + gridDim.y;
        next = later < args.batch.decode_rows ? args.batch.rows[later] : (struct row){};
        if (row.count > 0) {
            step.load_window(row.slot_in);
            step.prepare(token, row, convolution(args, step.conv_column));
            step.load_state(row.slot_in);
            step.prefetch(later, next);
            step.update(token, row);
            __syncthreads();
        }
    }
}

} // namespace

void decode(struct queue *queue, const kda_args &args) {
    unsigned heads = args.heads;
    unsigned rows = args.batch.decode_rows;
    unsigned resident = queue->sm_count * BLOCKS_PER_SM;
    if (rows * heads * CLUSTER <= resident) {
        launch(queue, kda_decode_spread,
               {{heads * CLUSTER, rows}, THREADS, sizeof(workspace<CLUSTER>), CLUSTER}, args);
    } else {
        unsigned blocks_per_head = MIN(rows, MAX(resident / heads, 1));
        launch(queue, kda_decode_batch, {{heads, blocks_per_head}, THREADS, sizeof(workspace<1>)},
               args);
    }
}

} // namespace kda
