// One token through one head of KDA, or through 1 / SPLIT of its value columns, by 8 warps.
//
// The state is in registers: a thread has 4 columns of a few keys. The gates' weights are in shared
// memory, in the order that each thread feeds them to mma. A barrier separates the three phases:
//
//   prepare  Warps 0 to 2 convolve q, k and v; warp 3 makes the output gate, 4 to 7 the decay.
//   read     All decay the state, and sum their keys' part of S'k and S'q.
//   write    All update the state. The output is S'q + (q.k) r, and so does not wait for that.
#pragma once

#include "kernels/cuda/kda.cuh"

namespace kda {

constexpr int WARPS = 8;
constexpr int STEP_THREADS = WARPS * WARP;
constexpr int GATE_WARP = PARTS;
constexpr int FIRST_DECAY_WARP = GATE_WARP + 1;
constexpr int PIECES = DIM / WARP; // A quad takes a line in four 16-byte pieces a lane.

// The weights of 32 of a gate's channels: [channel / 8][piece][lane].
using gate_block = uint4[4][PIECES][WARP];

template <int SPLIT>
struct step_memory {
    static constexpr int COLUMNS = DIM / SPLIT;
    static constexpr int ACROSS = COLUMNS / 4;               // Threads along a row of the state.
    static constexpr int KEYS = DIM * ACROSS / STEP_THREADS; // Rows that a thread has.
    static constexpr int GATE_BLOCKS = COLUMNS / WARP;

    gate_block decay_up[DIM / WARP];
    gate_block gate_up[GATE_BLOCKS];
    alignas(16) float parts[PARTS][DIM];
    alignas(16) float decay[DIM];
    alignas(16) float gate[COLUMNS];
    float4 recalled[WARPS][ACROSS];
    float4 read[WARPS][ACROSS];
    float beta;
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

// Near 1 the series rounds correctly and exp does not, and the error would add up over tokens.
DEVICE_INLINE float decay_factor(float log_decay) {
    constexpr float SERIES_LIMIT = -0.002F;
    float series = fmaf(log_decay, fmaf(0.5F, log_decay, 1), 1);
    return log_decay > SERIES_LIMIT ? series : fast_exp2(log_decay * LOG2_E);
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

// A thread's share of a token: what its warp's job in `prepare` needs.
struct step_inputs {
    uint2 window[KDA_CONV_TAPS];
    uint4 low_rank[PIECES];
    bf16 beta_logit;
};

template <int SPLIT>
struct head_step {
    using memory = step_memory<SPLIT>;

    const kda_args &args;
    memory &shared;
    int head = blockIdx.x / SPLIT;
    int rank = blockIdx.x % SPLIT;
    int warp = threadIdx.x / WARP;
    int lane = threadIdx.x % WARP;
    int first_key = threadIdx.x / memory::ACROSS * memory::KEYS;
    int own_column = threadIdx.x % memory::ACROSS * 4;
    int column = rank * memory::COLUMNS + own_column;
    int conv_column = part_column(args, min(warp, int(VALUE)), head) + 4 * lane;
    int decay_channel = warp % FIRST_DECAY_WARP * WARP + gate_channel();
    int input_column =
        warp < PARTS
            ? conv_column
            : gate_column(args, warp == GATE_WARP ? OUTPUT_GATE : DECAY_GATE) + 8 * (lane % 4);
    float bias = args.weights.dt_bias[head * DIM + decay_channel] * LOG2_E;
    scaled_softplus log_decay = {-expf(args.weights.a_log[head]) * LN_2};
    uint2 gains = load_as<uint2>(args.weights.o_norm.gain + column);
    convolution taps{reinterpret_cast<const uint2 *>(args.weights.conv) + conv_column};
    float4 state[memory::KEYS];

    // Each thread fetches what it alone will read, so wait_for_copies() needs no barrier.
    static DEVICE_INLINE void fetch_weights(const kda_args &args, memory &shared) {
        int head = blockIdx.x / SPLIT;
        int warp = threadIdx.x / WARP;
        if (warp >= FIRST_DECAY_WARP) {
            int block = warp - FIRST_DECAY_WARP;
            fetch_gate_block(shared.decay_up[block],
                             gate_weights(args, DECAY_GATE, head) + block * WARP * DIM);
        } else if (warp == GATE_WARP) {
            const bf16 *weights =
                gate_weights(args, OUTPUT_GATE, head) + blockIdx.x % SPLIT * memory::COLUMNS * DIM;
            for (int block = 0; block < memory::GATE_BLOCKS; block++) {
                fetch_gate_block(shared.gate_up[block], weights + block * WARP * DIM);
            }
        }
    }

    // This thread's part of a head's matrix. Its next key is DIM / 4 further on.
    DEVICE_INLINE float4 *own_part(float *matrix) const {
        return reinterpret_cast<float4 *>(matrix + first_key * DIM + column);
    }

    DEVICE_INLINE void load_window(int slot, step_inputs &in) const {
        if (warp < PARTS) {
#pragma unroll
            for (int age = 0; age < HISTORY; age++) {
                in.window[age] = load_history(args, slot, age, conv_column);
            }
        }
    }

    DEVICE_INLINE void store_window(int slot, const step_inputs &in) const {
        if (warp < PARTS) {
#pragma unroll
            for (int age = 0; age < HISTORY; age++) {
                *slot_history(args, slot, age, conv_column) = in.window[age + 1];
            }
        }
    }

    DEVICE_INLINE void load_line(const bf16 *line, step_inputs &in) const {
        if (warp < PARTS) {
            in.window[HISTORY] = load_as<uint2>(line + input_column);
            in.beta_logit = line[beta_column(args, head)];
        } else {
#pragma unroll
            for (int piece = 0; piece < PIECES; piece++) {
                in.low_rank[piece] = load_as<uint4>(line + input_column + 32 * piece);
            }
        }
    }

    DEVICE_INLINE void prepare(const step_inputs &in) const {
        if (warp < PARTS) {
            float y[4];
            taps.apply(in.window, y);
            float4 part = {y[0], y[1], y[2], y[3]};
            if (warp != VALUE) {
                float length = warp == QUERY ? QUERY_SCALE : 1;
                part = scaled(length * rsqrtf(warp_sum(dot(part, part)) + L2_EPSILON), part);
            } else if (lane == 0) {
                shared.beta = sigmoid(unpack_bf16(in.beta_logit).x);
            }
            reinterpret_cast<float4 *>(shared.parts[warp])[lane] = part;
        } else if (warp == GATE_WARP) {
#pragma unroll
            for (int block = 0; block < memory::GATE_BLOCKS; block++) {
                shared.gate[block * WARP + gate_channel()] =
                    sigmoid(expand_gate(shared.gate_up[block], in.low_rank));
            }
        } else {
            float logit = expand_gate(shared.decay_up[warp - FIRST_DECAY_WARP], in.low_rank);
            shared.decay[decay_channel] = decay_factor(log_decay(fmaf(logit, LOG2_E, bias)));
        }
    }

    // Returns q.k.
    DEVICE_INLINE float read() {
        float overlap = warp_sum(dot(load_as<float4>(&shared.parts[QUERY][4 * lane]),
                                     load_as<float4>(&shared.parts[KEY][4 * lane])));
        float4 recalled = {};
        float4 read = {};
#pragma unroll
        for (int i = 0; i < memory::KEYS; i++) {
            state[i] = scaled(shared.decay[first_key + i], state[i]);
            add_scaled(recalled, shared.parts[KEY][first_key + i], state[i]);
            add_scaled(read, shared.parts[QUERY][first_key + i], state[i]);
        }
        recalled = sum_down<memory::ACROSS>(recalled);
        read = sum_down<memory::ACROSS>(read);
        if (lane < memory::ACROSS) {
            shared.recalled[warp][lane] = recalled;
            shared.read[warp][lane] = read;
        }
        return overlap;
    }

    // r, for this thread's columns.
    DEVICE_INLINE float4 change() const {
        float4 error = load_as<float4>(&shared.parts[VALUE][column]);
        add_scaled(error, -1, sum_warps(shared.recalled));
        return scaled(shared.beta, error);
    }

    DEVICE_INLINE void write(float4 change, float4 *to) {
#pragma unroll
        for (int i = 0; i < memory::KEYS; i++) {
            add_scaled(state[i], shared.parts[KEY][first_key + i], change);
            // Evicting first helps a few rows, and slows a long stream of them.
            if (SPLIT > 1) {
                __stcs(to + i * DIM / 4, state[i]);
            } else {
                __stcg(to + i * DIM / 4, state[i]);
            }
        }
    }

    // For one warp. Returns the sum of squares over this block's columns.
    DEVICE_INLINE float make_output(float4 change, float overlap, float4 &out) const {
        out = sum_warps(shared.read);
        add_scaled(out, overlap, change);
        float squares = dot(out, out);
#pragma unroll
        for (int distance = 1; distance < memory::ACROSS; distance *= 2) {
            squares += __shfl_xor_sync(ALL_LANES, squares, distance);
        }
        return squares;
    }

    DEVICE_INLINE void store_output(bf16 *head_out, float4 out, float squares) const {
        out = scaled(rsqrtf(squares / DIM + args.weights.o_norm.epsilon), out);
        float4 gate = load_as<float4>(&shared.gate[own_column]);
        float gain[4];
        unpack_four(gains, gain);
        if (lane < memory::ACROSS) {
            *reinterpret_cast<uint2 *>(head_out + column) =
                pack_four({gain[0] * gate.x * out.x, gain[1] * gate.y * out.y,
                           gain[2] * gate.z * out.z, gain[3] * gate.w * out.w});
        }
    }
};

} // namespace kda
