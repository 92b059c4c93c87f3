// The parallel part of KDA's prefill. A team, one warpgroup, takes a group of 64 tokens from the
// projections to the recurrence's operands, and later from the recurrence's outputs to the result.
//
// The convolution and the cumulative decay run along tokens, so a thread has all 16 tokens of one
// tile for 4 channels. The decay gate's wgmma gives that layout when its operands' rows are
// permuted. Solving and finishing go by warps, a tile to each.
#pragma once

#include "kernels/cuda/kda_solve.cuh"

namespace kda {

// A wgmma operand of depth DIM, unswizzled.
template <int ROWS>
struct deep_operand {
    uint4 pieces[ROWS / 8][DIM / 8][8];

    DEVICE_INLINE uint64_t describe(int first_row, int step) const {
        constexpr uint32_t CORE = sizeof(core_matrix);
        return operand_after(plain_operand(pieces, CORE, sizeof pieces[0]),
                             first_row / 8 * sizeof pieces[0] + step * 2 * CORE);
    }
};

struct alignas(128) team_memory {
    staged_tile keys[GROUP_TILES];
    staged_tile sources[GROUP_TILES];
    union {
        deep_operand<GROUP> low_rank;
        staged_tile queries[GROUP_TILES];
    };
    alignas(16) float decay_bits[GROUP_TILES][DIM];
    float2 query_squares[WARPGROUP / WARP][GROUP / 2];
};

struct team_block_memory {
    deep_operand<DIM> decay_up;
    deep_operand<DIM> gate_up;
    team_memory teams[BLOCK_TEAMS];
};

// The decay's weights are the M operand: row g + 8h of warp w's share of product b is channel
// 32w + 4g + 2b + h. The output gate's are the N operand, with pairs transposed 4 x 4 within each
// 32 rows and each 32 of depth, so that a thread's 8 neighbouring channels make up its fragments.
DEVICE_INLINE void fetch_gate_weights(const kda_args &args, int head, team_block_memory &shared) {
    const bf16 *decay_up = gate_weights(args, DECAY_GATE, head);
    const bf16 *gate_up = gate_weights(args, OUTPUT_GATE, head);
    for (int i = threadIdx.x; i < DIM * DIM / 8; i += BLOCK_TEAMS * WARPGROUP) {
        int g = i % 8;
        int eighth = i / 8 % (DIM / 8);
        int block = i / DIM;
        int channel = block / 2 % 4 * 32 + 4 * g + block / 8 * 2 + block % 2;
        copy_16_async(&shared.decay_up.pieces[block][eighth][g],
                      decay_up + channel * DIM + 8 * eighth);

        channel = block / 4 * 32 + g / 2 * 8 + block % 4 * 2 + g % 2;
#pragma unroll
        for (int pair = 0; pair < 4; pair++) {
            uint32_t to = shared_address(&shared.gate_up.pieces[block][eighth / 4 * 4 + pair][g]);
            asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to + eighth % 4 * 4),
                         "l"(gate_up + channel * DIM + 8 * eighth + 2 * pair)
                         : "memory");
        }
    }
    wait_for_copies();
    async_fence();
    __syncthreads();
}

// One column of a row's lines. Tokens past the end repeat the last; no decay and a beta of 0 make
// them harmless.
struct lines {
    const char *first;
    uint32_t stride_bytes;
    uint32_t last;

    DEVICE_INLINE lines(const kda_args &args, const row &row, int column)
        : first(reinterpret_cast<const char *>(projected_line(args, row.first_token) + column)),
          stride_bytes(KDA_PROJECTED_WIDTH(args.heads) * sizeof(bf16)), last(row.count - 1) {
    }

    // Spelled out, since the compiler makes four instructions of it.
    template <typename T = bf16>
    DEVICE_INLINE const T *at(uint32_t offset) const {
        const T *address;
        asm("mad.wide.u32 %0, %1, %2, %3;"
            : "=l"(address)
            : "r"(min(offset, last)), "r"(stride_bytes), "l"(first));
        __builtin_assume(__isGlobal(address));
        return address;
    }
};

// A thread's inputs to the convolution: the history, then its tile.
using tile_inputs = uint2[HISTORY + TILE];
// LIFT e^G, or on the way to it, as two accumulators: [channel / 2][token / 2][channel][token].
struct tile_decays {
    float sums[2][2 * TILE];

    DEVICE_INLINE float &at(int token, int c) {
        return sums[c / 2][token / 2 * 4 + c % 2 * 2 + token % 2];
    }
};

// What a team must remember of a group until the recurrence is through with it.
struct pending_group {
    int index;
    int first_token;
    int tokens;
    float query_scales[2]; // Of this thread's two tokens.
};

struct team {
    const kda_args &args;
    int head;
    team_block_memory &block;
    int number; // In its block.
    tile *slot;
    uint32_t *flag;
    team_memory &shared = block.teams[number];
    int thread = threadIdx.x % WARPGROUP;
    int warp = thread / WARP;
    int g = thread % WARP / 4;
    int t = thread % 4;
    int channel = thread / 4 * 4;

    DEVICE_INLINE void sync() const {
        named_sync(1 + number, WARPGROUP);
    }

    DEVICE_INLINE void load_inputs(const row &row, int offset, int part,
                                   tile_inputs &inputs) const {
        int column = part_column(args, part, head) + channel;
        int first = offset + TILE * t;
        lines from(args, row, column);
#pragma unroll
        for (int i = 0; i < HISTORY + TILE; i++) {
            if (i < HISTORY && first == 0) {
                inputs[i] = load_history(args, row.slot_in, i, column);
            } else {
                inputs[i] = __ldcs(from.at<uint2>(first + i - HISTORY));
            }
        }
    }

    // Column 8j + 2t + e of the product is token 2j + e of tile t.
    DEVICE_INLINE void fetch_low_rank(const row &row, int offset) const {
        int column = thread % 8;
        lines from(args, row, gate_column(args, DECAY_GATE) + thread / 8 * 8);
#pragma unroll
        for (int j = 0; j < GROUP / 8; j++) {

            copy_16_async(&shared.low_rank.pieces[j][thread / 8][column],
                          from.at(offset + column / 2 * TILE + 2 * j + column % 2));
        }
    }

    DEVICE_INLINE void make_decays(int tokens, tile_decays &decays) const {
        float4 bias = load_as<float4>(args.weights.dt_bias + head * DIM + channel);
        float rate = expf(args.weights.a_log[head]) / FLOOR_BITS;
        wait_for_copies();
        async_fence();
        sync();
        wgmma_fence();
#pragma unroll
        for (int half = 0; half < 2; half++) {
#pragma unroll
            for (int step = 0; step < STEPS; step++) {
                wgmma(decays.sums[half], block.decay_up.describe(half * DIM / 2, step),
                      shared.low_rank.describe(0, step), step > 0);
            }
        }
        wgmma_commit();
        wgmma_wait<0>();
        pin_registers(decays.sums[0]);
        pin_registers(decays.sums[1]);

        float biases[] = {bias.x * LOG2_E, bias.y * LOG2_E, bias.z * LOG2_E, bias.w * LOG2_E};
        float bits[4] = {};
#pragma unroll
        for (int i = 0; i < TILE; i++) {
            float floor = TILE * t + i < tokens ? -FLOOR_BITS : 0;
#pragma unroll
            for (int c = 0; c < 4; c++) {
                float softplus = softplus_base2(fmaf(decays.at(i, c), LOG2_E, biases[c]));
                bits[c] = fmaf(__saturatef(softplus * rate), floor, bits[c]);
                decays.at(i, c) = bits[c] + LIFT_BITS;
            }
        }
        *reinterpret_cast<float4 *>(&shared.decay_bits[t][channel]) = {bits[0], bits[1], bits[2],
                                                                       bits[3]};
    }

    // Turns the exponents in `decays` into factors as it goes.
    DEVICE_INLINE void stage_keys(const tile_inputs &inputs, tile_decays &decays) const {
        convolution taps(args, part_column(args, KEY, head) + channel);
#pragma unroll
        for (int i = 0; i < TILE; i++) {
            float key[4];
            float source[4];
            taps.apply(&inputs[i], key);
#pragma unroll
            for (int c = 0; c < 4; c++) {
                source[c] = key[c] * fast_exp2(-decays.at(i, c));
                decays.at(i, c) = fast_exp2(decays.at(i, c));
                key[c] *= decays.at(i, c);
            }
            shared.keys[t].store(i, channel, key);
            shared.sources[t].store(i, channel, source);
        }
    }

    // Halves the values that a lane has, summing each with the lane `distance` away.
    template <int COUNT>
    DEVICE_INLINE void fold(float (&values)[TILE], int distance) const {
        bool upper = thread & distance;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            float sent = upper ? values[i] : values[i + COUNT];
            float kept = upper ? values[i + COUNT] : values[i];
            values[i] = kept + __shfl_xor_sync(ALL_LANES, sent, distance);
        }
    }

    DEVICE_INLINE void stage_queries(const tile_inputs &inputs, tile_decays &decays) const {
        convolution taps(args, part_column(args, QUERY, head) + channel);
        float squares[TILE] = {};
#pragma unroll
        for (int i = 0; i < TILE; i++) {
            float query[4];
            taps.apply(&inputs[i], query);
#pragma unroll
            for (int c = 0; c < 4; c++) {
                squares[i] = fmaf(query[c], query[c], squares[i]);
                query[c] *= decays.at(i, c);
            }
            shared.queries[t].store(i, channel, query);
        }
        fold<8>(squares, 16);
        fold<4>(squares, 8);
        fold<2>(squares, 4);
        shared.query_squares[warp][t * TILE / 2 + g] = {squares[0], squares[1]};
    }

    DEVICE_INLINE void stage(const row &row, const group &group) const {
        tile_inputs inputs;
        tile_decays decays;
        fetch_low_rank(row, group.offset);
        load_inputs(row, group.offset, KEY, inputs);
        const bf16 *half_line =
            lines(args, row, thread % 2 * DIM / 2).at(group.offset + thread / 2);
        prefetch_line(half_line + part_column(args, QUERY, head));
        prefetch_line(half_line + part_column(args, VALUE, head));
        make_decays(group.tokens(), decays);
        stage_keys(inputs, decays);
        load_inputs(row, group.offset, QUERY, inputs);
        sync(); // The queries overwrite what every warp's wgmma read.
        stage_queries(inputs, decays);
    }

    DEVICE_INLINE void store_values(const tile_inputs &inputs) const {
        convolution taps(args, part_column(args, VALUE, head) + channel);
#pragma unroll
        for (int reader = 0; reader < 4; reader++) {
            float v[4][4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                taps.apply(&inputs[2 * reader + i / 2 * 8 + i % 2], v[i]);
            }
#pragma unroll
            for (int c = 0; c < 4; c += 2) {
                slot[t].values[value_index(reader, (channel + c) / 2)] = {
                    pack_bf16(v[0][c], v[1][c]), pack_bf16(v[0][c + 1], v[1][c + 1]),
                    pack_bf16(v[2][c], v[3][c]), pack_bf16(v[2][c + 1], v[3][c + 1])};
            }
        }
    }

    // Falls to the team with the row's first group, which alone reads the old history.
    DEVICE_INLINE void store_history(const row &row) const {
        int column = part_column(args, warp, head) + thread % WARP * 4;
        uint2 history[HISTORY];
#pragma unroll
        for (int age = 0; age < HISTORY; age++) {
            int offset = row.count - HISTORY + age;
            history[age] = offset < 0 ? load_history(args, row.slot_in, offset + HISTORY, column)
                                      : *lines(args, row, column).at<uint2>(offset);
        }
#pragma unroll
        for (int age = 0; age < HISTORY; age++) {
            *slot_history(args, row.slot_out, age, column) = history[age];
        }
    }

    DEVICE_INLINE pending_group publish(const row &row, const group &group) const {
        int token = TILE * warp + thread % TILE;
        float logit = load_bf16(lines(args, row, beta_column(args, head)).at(group.offset + token));
        tile_inputs inputs;
        load_inputs(row, group.offset, VALUE, inputs);
        tile_solver solver = {shared.keys[warp], shared.queries[warp], shared.sources[warp],
                              shared.decay_bits[warp], slot[warp]};
        solver.run(token < group.tokens() ? sigmoid(logit) : 0);

        float2 squares = {L2_EPSILON, L2_EPSILON};
#pragma unroll
        for (const auto &partial : shared.query_squares) {
            squares.x += partial[thread / 4].x;
            squares.y += partial[thread / 4].y;
        }
        sync(); // The values overwrite the outputs that other warps finished from.
        store_values(inputs);
        sync();
        if (thread == 0) {
            flag_set(flag, filled_mark(group.index));
        }
        if (group.offset == 0 && warp < PARTS) {
            store_history(row);
        }
        return {group.index,
                row.first_token + group.offset,
                group.tokens(),
                {QUERY_SCALE * rsqrtf(squares.x), QUERY_SCALE * rsqrtf(squares.y)}};
    }

    // From here on a thread has tokens 2g and 2g + 1 of its warp's tile, and of every 32 channels
    // the eight from 8t.
    DEVICE_INLINE void expand_output_gate(const pending_group &done,
                                          float (&logits)[DIM / 2]) const {
        uint32_t low_rank[STEPS][4];
#pragma unroll
        for (int h = 0; h < 2; h++) {
            int token = done.first_token + min(thread / 4 * 2 + h, done.tokens - 1);
            const bf16 *from = projected_line(args, token) + gate_column(args, OUTPUT_GATE) + 8 * t;
#pragma unroll
            for (int step = 0; step < STEPS; step += 2) {
                uint4 piece = load_as<uint4>(from + 16 * step);
                low_rank[step][h] = piece.x;
                low_rank[step][h + 2] = piece.y;
                low_rank[step + 1][h] = piece.z;
                low_rank[step + 1][h + 2] = piece.w;
            }
        }
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            wgmma(logits, low_rank[step], block.gate_up.describe(0, step), step > 0);
        }
        wgmma_commit();
        wgmma_wait<0>();
        pin_registers(logits);
    }

    DEVICE_INLINE void finish(const pending_group &done) const {
        float logits[DIM / 2];
        expand_output_gate(done, logits);
        if (thread == 0) {
            flag_wait(flag, consumed_mark(done.index));
        }
        sync();
        uint32_t outputs[2][DIM / 8];
#pragma unroll
        for (int i = 0; i < DIM / 8; i += 2) {
            const uint2 *from = &slot[warp].outputs[g][i / 4 * 16 + 4 * t + i % 4];
            uint4 piece = __ldcg(reinterpret_cast<const uint4 *>(from));
            outputs[0][i] = piece.x;
            outputs[1][i] = piece.y;
            outputs[0][i + 1] = piece.z;
            outputs[1][i + 1] = piece.w;
        }
#pragma unroll
        for (int h = 0; h < 2; h++) {
            float half_scale = 0.5F * norm_scale(outputs[h], done.query_scales[h]);
            int token = thread / 4 * 2 + h;
            bf16 *to = head_out(args, done.first_token + token, head) + 8 * t;
#pragma unroll
            for (int piece = 0; piece < DIM / 32; piece++) {
                uint4 gains = load_as<uint4>(args.weights.o_norm.gain + 32 * piece + 8 * t);
                uint32_t pairs[] = {gains.x, gains.y, gains.z, gains.w};
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    float2 gain = unpack_bf16(pairs[i]);
                    float2 out = unpack_bf16(outputs[h][4 * piece + i]);
                    const float *logit = &logits[16 * piece + 4 * i + 2 * h];
                    out = {out.x * half_scale * gain.x, out.y * half_scale * gain.y};
                    pairs[i] = pack_bf16(fmaf(out.x, fast_tanh(0.5F * logit[0]), out.x),
                                         fmaf(out.y, fast_tanh(0.5F * logit[1]), out.y));
                }
                if (token < done.tokens) {
                    __stcs(reinterpret_cast<uint4 *>(to + 32 * piece),
                           {pairs[0], pairs[1], pairs[2], pairs[3]});
                }
            }
        }
    }

    // The output is linear in its query, so the query's own scale can wait until here.
    DEVICE_INLINE float norm_scale(const uint32_t (&outputs)[DIM / 8], float query_scale) const {
        float squares = 0;
#pragma unroll
        for (uint32_t pair : outputs) {
            float2 out = unpack_bf16(pair);
            squares = fmaf(out.x, out.x, fmaf(out.y, out.y, squares));
        }
        squares += __shfl_xor_sync(ALL_LANES, squares, 1);
        squares += __shfl_xor_sync(ALL_LANES, squares, 2);
        float mean = squares * query_scale * query_scale / DIM;
        return query_scale * rsqrtf(mean + args.weights.o_norm.epsilon);
    }

    // Staging needs no slot, so it goes ahead while the recurrence still has the last group.
    DEVICE_INLINE void run(group group) const {
        pending_group pending = {};
        for (;; group.advance(args.batch, TEAMS)) {
            row row = {};
            if (group.exists()) {
                row = args.batch.rows[group.row_index];
                stage(row, group);
            }
            if (pending.tokens > 0) {
                finish(pending);
            } else {
                sync();
            }
            if (!group.exists()) {
                break;
            }
            pending = publish(row, group);
        }
        if (thread == 0) {
            *flag = 0;
        }
    }
};

// `block` counts the head's blocks of teams. Neighbouring groups go to different blocks, so that
// a short row still spreads over all of them.
DEVICE_INLINE void run_teams(const kda_args &args, int head, int block, ring ring,
                             team_block_memory &shared) {
    group first(args.batch);
    first.advance(args.batch, block);
    if (!first.exists()) {
        return;
    }
    fetch_gate_weights(args, head, shared);
    int number = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);
    first.advance(args.batch, number * TEAM_BLOCKS);
    int index = number * TEAM_BLOCKS + block;
    team{args, head, shared, number, ring.slots[index], &ring.flags[index]}.run(first);
}

} // namespace kda
