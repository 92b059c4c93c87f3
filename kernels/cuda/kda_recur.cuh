// The sequential part of KDA's prefill: one block carries one head's state through the tiles.
//
// Two warpgroups each hold 64 value columns of the state, transposed, as a wgmma accumulator, so
// that it can be the next product's register operand. A thread has two neighbouring columns.
// One more thread loads tiles and another reports finished groups. A stage of shared memory goes
// round three barriers: loaded, used, free.
#pragma once

#include "kernels/cuda/kda_ring.cuh"

namespace kda {

constexpr int STAGES = 8;
constexpr int STATE_THREADS = 2 * WARPGROUP;
constexpr int LOADER_THREAD = STATE_THREADS;
constexpr int REPORTER_THREAD = STATE_THREADS + WARP;

struct recurrence_memory {
    tile stages[STAGES];
    uint64_t loaded[STAGES];
    uint64_t used[STAGES];
    uint64_t free[STAGES];
};

struct stage_cursor {
    uint32_t count = 0;

    DEVICE_INLINE uint32_t stage() const {
        return count % STAGES;
    }

    DEVICE_INLINE uint32_t parity() const {
        return count / STAGES % 2;
    }
};

DEVICE_INLINE void load_tiles(const kda_args &args, int head, ring ring,
                              recurrence_memory &shared) {
    stage_cursor at;
    for (group group(args.batch); group.exists(); group.advance(args.batch)) {
        int slot_in = args.batch.rows[group.row_index].slot_in;
        if (group.offset == 0 && slot_in != NO_SLOT) {
            bulk_prefetch(slot_matrix(args, slot_in, head), KDA_MATRIX_BYTES(1));
        }
        int team = group.index % TEAMS;
        flag_wait(&ring.flags[team], filled_mark(group.index));
        asm volatile("fence.proxy.async.global;" ::: "memory");
        for (int i = 0; i < group.tiles(); i++, at.count++) {
            uint32_t loaded = shared_address(&shared.loaded[at.stage()]);
            barrier_wait(shared_address(&shared.free[at.stage()]), at.parity() ^ 1);
            barrier_arrive_expecting(loaded, sizeof(tile));
            bulk_load(shared_address(&shared.stages[at.stage()]), &ring.slots[team][i],
                      sizeof(tile), loaded);
        }
    }
}

// A thread of its own, because setting a flag waits for the outputs to reach L2.
DEVICE_INLINE void report_groups(const kda_args &args, ring ring, recurrence_memory &shared) {
    stage_cursor at;
    for (group group(args.batch); group.exists(); group.advance(args.batch)) {
        for (int i = 0; i < group.tiles(); i++, at.count++) {
            barrier_wait(shared_address(&shared.used[at.stage()]), at.parity());
            barrier_arrive(shared_address(&shared.free[at.stage()]));
        }
        flag_set(&ring.flags[group.index % TEAMS], consumed_mark(group.index));
    }
}

struct head_state {
    float sums[DIM / 2]; // [key / 8][column][key % 2]
    int pair = threadIdx.x / 4;
    int t = threadIdx.x % 4;

    DEVICE_INLINE float2 *element(float *matrix, int i) const {
        float *first = matrix + 2 * t * DIM + 2 * pair;
        return reinterpret_cast<float2 *>(first + (i / 2 * 8 + i % 2) * DIM);
    }

    DEVICE_INLINE void load(const kda_args &args, int slot, int head) {
        float *matrix = slot_matrix(args, slot, head);
#pragma unroll
        for (int i = 0; i < DIM / 4; i++) {
            float2 value = slot == NO_SLOT ? float2{} : __ldcs(element(matrix, i));
            sums[i / 2 * 4 + i % 2] = value.x;
            sums[i / 2 * 4 + i % 2 + 2] = value.y;
        }
    }

    DEVICE_INLINE void store(const kda_args &args, int slot, int head) const {
        float *matrix = slot_matrix(args, slot, head);
#pragma unroll
        for (int i = 0; i < DIM / 4; i++) {
            __stcs(element(matrix, i), {sums[i / 2 * 4 + i % 2], sums[i / 2 * 4 + i % 2 + 2]});
        }
    }

    DEVICE_INLINE void start_reading(const tile &in, float (&products)[TILE]) const {
        uint32_t rounded[STEPS][4];
#pragma unroll
        for (int i = 0; i < DIM / 4; i++) {
            rounded[i / 4][i % 4] = pack_bf16(sums[2 * i], sums[2 * i + 1]);
            asm volatile("" : "+r"(rounded[i / 4][i % 4]));
        }
        uint64_t read = plain_operand(in.read, sizeof in.read[0], sizeof(core_matrix));
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            wgmma(products, rounded[step], operand_after(read, step * 2 * sizeof in.read[0]),
                  step > 0);
        }
        wgmma_commit();
    }

    DEVICE_INLINE void decay(const float4 (&decays)[STEPS]) {
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            float4 four = decays[step];
            float factors[] = {four.x, four.y, four.z, four.w};
#pragma unroll
            for (int i = 0; i < 8; i++) {
                sums[8 * step + i] *= factors[i / 4 * 2 + i % 2];
            }
        }
        pin_registers(sums);
    }

    DEVICE_INLINE void advance(const tile &in, tile &out) {
        // Loaded first, or each load would stall the products that the compiler puts after it.
        float4 decays[STEPS];
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            decays[step] = in.decay[4 * step + t];
        }
        float products[TILE];
        start_reading(in, products);
        uint4 packed = in.values[value_index(t, pair)];
        float4 scale = in.key_scale[t];
        decay(decays);
        uint32_t errors[] = {packed.x, packed.y, packed.z, packed.w};
        wgmma_wait<0>();
        pin_registers(products);

#pragma unroll
        for (int i = 0; i < 4; i++) {
            float2 value = unpack_bf16(errors[i]);
            errors[i] = pack_bf16(fmaf(i < 2 ? -scale.x : -scale.z, products[2 * i], value.x),
                                  fmaf(i < 2 ? -scale.y : -scale.w, products[2 * i + 1], value.y));
            asm volatile("" : "+r"(errors[i]));
        }
        float outputs[TILE / 2];
#pragma unroll
        for (int i = 0; i < TILE / 2; i++) {
            outputs[i] = products[TILE / 2 + i] * UNLIFT;
        }
        pin_registers(outputs);
        wgmma_fence();
        wgmma(outputs, errors, plain_operand(in.mix, sizeof(core_matrix), sizeof in.mix[0]), true);
        wgmma_commit();
        wgmma(sums, errors, plain_operand(in.write, sizeof(core_matrix), sizeof in.write[0]), true);
        wgmma_commit();

        wgmma_wait<1>();
        pin_registers(outputs);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const float *o = &outputs[4 * half];
            out.outputs[4 * half + t][pair] = pack_four({o[0], o[2], o[1], o[3]});
        }
        wgmma_wait<0>();
        pin_registers(sums);
    }
};

DEVICE_INLINE void carry_state(const kda_args &args, int head, ring ring,
                               recurrence_memory &shared) {
    stage_cursor at;
    int team = 0;
    for (int index = args.batch.decode_rows; index < args.batch.row_count; index++) {
        row row = args.batch.rows[index];
        head_state state;
        state.load(args, row.slot_in, head);
        int tiles = CEIL_DIV(row.count, TILE);
#pragma unroll 1
        for (int i = 0; i < tiles; i++, at.count++) {
            barrier_wait(shared_address(&shared.loaded[at.stage()]), at.parity());
            state.advance(shared.stages[at.stage()], ring.slots[team][i % GROUP_TILES]);
            __syncwarp();
            if (threadIdx.x % WARP == 0) {
                barrier_arrive(shared_address(&shared.used[at.stage()]));
            }
            if (i % GROUP_TILES == GROUP_TILES - 1 || i == tiles - 1) {
                team = team == TEAMS - 1 ? 0 : team + 1;
            }
        }
        state.store(args, row.slot_out, head);
    }
}

DEVICE_INLINE void run_recurrence(const kda_args &args, int head, ring ring,
                                  recurrence_memory &shared) {
    if (threadIdx.x < STAGES) {
        barrier_init(shared_address(&shared.loaded[threadIdx.x]), 1);
        barrier_init(shared_address(&shared.used[threadIdx.x]), STATE_THREADS / WARP);
        barrier_init(shared_address(&shared.free[threadIdx.x]), 1);
        async_fence();
    }
    __syncthreads();
    if (__shfl_sync(ALL_LANES, threadIdx.x, 0) < STATE_THREADS) {
        carry_state(args, head, ring, shared);
    } else if (threadIdx.x == LOADER_THREAD) {
        load_tiles(args, head, ring, shared);
    } else if (threadIdx.x == REPORTER_THREAD) {
        report_groups(args, ring, shared);
    }
}

} // namespace kda
