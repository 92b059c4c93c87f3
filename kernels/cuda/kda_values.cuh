// The value teams of KDA's prefill kernel. A warp takes the recurrence's outputs from a tile of the
// ring, norms and gates them, and leaves a later group's convolved values in their place.
#pragma once

#include "kernels/cuda/kda_team.cuh"

namespace kda {

static_assert(RING_GROUPS % BLOCK_TEAMS == 0, "a slot stays with one team");

// A relay is a named barrier for each team, from this one on.
constexpr int FILLING_RELAY = 1;
constexpr int DRAINING_RELAY = FILLING_RELAY + BLOCK_TEAMS;

struct value_block_memory {
    gate_operand gate_up;
    tile_inputs<VALUE, 1> inputs[BLOCK_WARPS];
    alignas(16) uint2 taps[DIM];
    alignas(16) float half_gains[DIM];

    DEVICE_INLINE void fetch_weights(const kda_args &args, int head) {
        gate_up.fetch(args, OUTPUT_GATE, head);
        const auto *conv = reinterpret_cast<const uint2 *>(args.weights.conv);
        unsigned channel = fetcher_index();
        if (channel < DIM) {
            taps[channel] = conv[part_column(args, VALUE, head) + channel];
            half_gains[channel] = 0.5F * load_bf16(args.weights.o_norm.gain + channel);
        }
        async_fence();
    }
};

// Pairs of bf16. A thread has tokens 2g and 2g + 1, and of every 32 channels the eight from 8t.
using token_pairs = uint32_t[2][DIM / 8];

struct value_team : team {
    value_block_memory &shared;
    tile_inputs<VALUE, 1> &inputs = shared.inputs[block_warp];

    DEVICE_INLINE void fetch(const group &group) const {
        if (group.exists()) {
            fetch_inputs(group, inputs);
        }
    }

    // Teams that fall into step all compute or all wait for memory at once. So they fill one at a
    // time, in the order of their groups, and likewise drain.
    DEVICE_INLINE void await_turn(int relay, bool first) const {
        if (!first) {
            named_sync(relay + number, 2 * WARPGROUP);
        }
    }

    DEVICE_INLINE void pass_turn(int relay) const {
        named_arrive(relay + (number + 1) % BLOCK_TEAMS, 2 * WARPGROUP);
    }

    // A lane convolves 4 channels.
    DEVICE_INLINE void store_values(const group &group, tile &out) {
        convolution taps(&shared.taps[4 * lane]);
        await_inputs(group, inputs);
        uint2 window[HISTORY + TILE];
#pragma unroll
        for (int i = 0; i < HISTORY + TILE; i++) {
            window[i] = inputs.parts[0].at(i, lane);
        }
#pragma unroll
        for (int reader = 0; reader < 4; reader++) {
            float v[4][4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                taps.apply(&window[2 * reader + i / 2 * 8 + i % 2], v[i]);
            }
#pragma unroll
            for (int c = 0; c < 4; c += 2) {
                out.values[value_index(reader, 2 * lane + c / 2)] = {
                    pack_bf16(v[0][c], v[1][c]), pack_bf16(v[0][c + 1], v[1][c + 1]),
                    pack_bf16(v[2][c], v[3][c]), pack_bf16(v[2][c + 1], v[3][c + 1])};
            }
        }
    }

    // The norm's gain times the sigmoid. The product gives half of each logit, as tanh wants it.
    DEVICE_INLINE void make_gates(const low_rank_lines &low_rank, float (&gates)[DIM / 2]) const {
        low_rank_tile operand;
        low_rank.reorder_and_halve(operand);
        shared.gate_up.start_expanding(operand, 0, gates);
        wgmma_wait<0>();
        pin_registers(gates);
#pragma unroll
        for (int i = 0; i < DIM / 2; i++) {
            float half_gain = shared.half_gains[8 * t + (i / 16 * 32 + i / 4 % 4 * 2 + i % 2)];
            gates[i] = fmaf(half_gain, fast_tanh(gates[i]), half_gain);
        }
        pin_registers(gates);
    }

    DEVICE_INLINE void load_outputs(const tile &in, token_pairs &outputs) const {
#pragma unroll
        for (int i = 0; i < DIM / 8; i += 2) {
            const uint2 *from = &in.outputs[2 * lane] + output_index(0, i / 4 * 16 + i % 4);
            uint4 piece = __ldcg(reinterpret_cast<const uint4 *>(from));
            outputs[0][i] = piece.x;
            outputs[1][i] = piece.y;
            outputs[0][i + 1] = piece.z;
            outputs[1][i + 1] = piece.w;
        }
    }

    // The queries lack their factor of DIM^(-1/2), which matters only beside epsilon. NaN if the
    // squares overflow, where a scale of 0 would hide that.
    DEVICE_INLINE float norm_scale(const uint32_t (&outputs)[DIM / 8]) const {
        float2 squares = {};
#pragma unroll
        for (uint32_t pair : outputs) {
            float2 out = unpack_bf16(pair);
            squares = {fmaf(out.x, out.x, squares.x), fmaf(out.y, out.y, squares.y)};
        }
        float mean = quad_sum(squares.x + squares.y) / DIM;
        return fmaf(0, mean, rsqrtf(mean + DIM * args.weights.o_norm.epsilon));
    }

    DEVICE_INLINE void finish(const group &group, const float (&gates)[DIM / 2],
                              token_pairs &outputs) const {
#pragma unroll
        for (int h = 0; h < 2; h++) {
            float scale = norm_scale(outputs[h]);
            int token = TILE * warp + 2 * g + h;
            uint32_t *pairs = outputs[h];
#pragma unroll
            for (int i = 0; i < DIM / 8; i++) {
                float2 out = unpack_bf16(pairs[i]);
                pairs[i] = pack_bf16(out.x * gates[4 * i + 2 * h] * scale,
                                     out.y * gates[4 * i + 2 * h + 1] * scale);
            }
            bf16 *line = head_out(args, group.first_token() + token, head);
#pragma unroll
            for (int i = 0; i < DIM / 8; i += 4) {
                if (token < group.tokens()) {
                    __stcs(reinterpret_cast<uint4 *>(line) + t + i,
                           {pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3]});
                }
            }
        }
    }
};

DEVICE_INLINE void run_value_teams(const kda_args &args, const CUtensorMap &projected, int head,
                                   ring ring, value_block_memory &shared) {
    value_team team = {{args, projected, head}, shared};
    team.open(team.inputs);
    group filling(args.batch);
    filling.advance(args.batch, team.number);
    if (team.number > 0) {
        shared.fetch_weights(args, head);
    }
    team.fetch(filling);
    __syncthreads();

    group draining = filling;
    for (int index = team.number; draining.exists(); index += BLOCK_TEAMS) {
        tile &place = ring.slot(index)[team.warp];
        bool drains = index >= RING_GROUPS;
        bool fills = filling.exists();
        token_pairs outputs = {};
        if (drains) {
            ring.await_consumed(draining.index);
            team.load_outputs(place, outputs);
        }
        if (fills) {
            team.await_turn(FILLING_RELAY, index == 0);
            team.store_values(filling, place);
            team.pass_turn(FILLING_RELAY);
            team.store_history(filling, VALUE);
            filling.advance(args.batch, BLOCK_TEAMS);
            team.fetch(filling);
        }
        low_rank_lines low_rank;
        team.load_low_rank(draining, OUTPUT_GATE, 2 * team.g, 2 * team.g + 1, low_rank);
        if (fills) {
            ring.report_filled(index);
        }
        float gates[DIM / 2];
        if (drains) {
            team.await_turn(DRAINING_RELAY, draining.index == 0);
            team.make_gates(low_rank, gates);
            team.finish(draining, gates, outputs);
            team.pass_turn(DRAINING_RELAY);
            draining.advance(args.batch, BLOCK_TEAMS);
        }
    }

    // With the last group consumed, no other block looks at the counters again.
    __syncthreads();
    if (threadIdx.x == 0) {
        *ring.counters = {};
    }
}

} // namespace kda
