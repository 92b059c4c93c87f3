// The key teams of KDA's prefill kernel, which make every operand of the recurrence but the values.
#pragma once

#include "kernels/cuda/kda_solve.cuh"

namespace kda {

constexpr int KEY_BLOCKS = 2;
constexpr int KEY_TEAMS = KEY_BLOCKS * BLOCK_TEAMS;
// Teams start in turn, so that the first group is ready sooner and the rest follow at the
// recurrence's pace.
constexpr uint32_t STAGGER_CYCLES = 3000;

struct key_block_memory {
    key_weights weights;
    staged_tile staged[BLOCK_WARPS];
    solver_memory solvers[BLOCK_WARPS];
};

struct key_team : team {
    key_block_memory &shared;
    staged_tile &staged = shared.staged[block_warp];
    low_rank_lines low_rank;

    DEVICE_INLINE void fetch(const group &group) {
        if (group.exists()) {
            fetch_inputs(group, staged.inputs);
            load_low_rank(group, DECAY_GATE, g, g + 8, low_rank);
        } else {
            low_rank = {}; // Or the old ones would keep their registers.
        }
    }

    DEVICE_INLINE void fill(const group &group, scaled_softplus floors, const ring &ring) {
        tile &out = ring.slot(group.index)[warp];
        unsigned own = lane % TILE;
        lines betas(args, group, beta_column(args, head));
        bf16 beta_logit = __ldcg(betas.at(TILE * warp + own));
        await_inputs(group, staged.inputs);
        int tokens = group.tokens() - TILE * warp;
        low_rank_tile operand;
        low_rank.reorder_and_halve(operand);
        tile_products products =
            stager{shared.weights, floors, staged, ring, group.index, out, tokens, lane}.stage(
                operand);
        float beta = int(own) < tokens ? sigmoid(unpack_bf16(beta_logit).x) : 0;
        tile_solver{staged, shared.solvers[block_warp], out, lane}.solve(products, beta);
    }
};

// `block` counts the head's key blocks. Neighbouring groups go to different blocks, so that a short
// row still spreads over them.
DEVICE_INLINE void run_key_teams(const kda_args &args, const CUtensorMap &projected, int head,
                                 int block, ring ring, key_block_memory &shared) {
    key_team team = {{args, projected, head}, shared};
    team.open(team.staged.inputs);
    float log_rate = __ldg(&args.weights.a_log[head]);
    group next(args.batch);
    next.advance(args.batch, team.number * KEY_BLOCKS + block);
    if (team.number > 0) {
        shared.weights.fetch(args, head);
    }
    team.fetch(next);
    scaled_softplus floors = {expf(log_rate) / FLOOR_BITS};
    __syncthreads();
    // Unsigned, since a preempted block may go on under another multiprocessor's clock.
    for (uint32_t begun = clock();
         next.exists() && uint32_t(clock()) - begun < next.index * STAGGER_CYCLES;) {
        __nanosleep(100);
    }
    while (next.exists()) {
        group current = next;
        team.fill(current, floors, ring);
        next.advance(args.batch, KEY_TEAMS);
        ring.report_filled(current.index); // First, or it would wait for the fetch too.
        team.fetch(next);
#pragma unroll 1
        for (int part = QUERY; part <= KEY; part++) {
            team.store_history(current, part);
        }
    }
}

} // namespace kda
