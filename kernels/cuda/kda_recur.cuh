// The sequential part of KDA's prefill: one block carries one head's state through the tiles.
//
// Two warpgroups each hold 64 value columns of the state, transposed, as a wgmma accumulator, so
// that it can be the next product's register operand. A thread has two neighbouring columns.
// Four more warps load tiles, report loaded and finished groups, and move states. A stage of shared
// memory goes round three barriers: loaded, used, free. It holds two tiles, since those warps get
// few turns to issue. So a row may end with an empty tile, which leaves the state as it is.
#pragma once

#include "kernels/cuda/kda_ring.cuh"

namespace kda {

constexpr int STAGES = 3;
constexpr int STAGE_TILES = 2;
static_assert(GROUP_TILES % STAGE_TILES == 0);
constexpr int STATE_THREADS = 2 * WARPGROUP;

enum helper_thread {
    TILE_LOADER = STATE_THREADS,
    GROUP_REPORTER = TILE_LOADER + WARP,
    LOAD_REPORTER = GROUP_REPORTER + WARP,
    STATE_MOVER = LOAD_REPORTER + WARP,
};

struct alignas(sizeof(panel_lines)) aligned_tile : tile {};

struct stage {
    aligned_tile tiles[STAGE_TILES];
    uint64_t loaded;
    uint64_t used;
    uint64_t free;
};

// Eight keys of a state, padded against bank conflicts.
struct state_band {
    float2 pairs[8][DIM / 2];
    float2 padding[4];
};

struct recurrence_memory {
    stage stages[STAGES];
    state_band bands[DIM / 8];
    uint64_t state_loaded;
    uint64_t state_swapped;
};

// Goes round the stages. It holds an address and not an index, so that the compiler has nothing
// to recompute on the recurrence's critical path.
struct stage_cursor {
    uint32_t address;
    uint32_t remaining = STAGES;
    uint32_t parity = 0;

    DEVICE_INLINE explicit stage_cursor(recurrence_memory &shared)
        : address(shared_address(shared.stages)) {
    }

    DEVICE_INLINE uint32_t tile_address(int i) const {
        return address + i * sizeof(aligned_tile);
    }

    DEVICE_INLINE const tile &operands(int i) const {
        return *static_cast<const tile *>(__cvta_shared_to_generic(tile_address(i)));
    }

    DEVICE_INLINE uint32_t loaded() const {
        return address + offsetof(stage, loaded);
    }

    DEVICE_INLINE uint32_t used() const {
        return address + offsetof(stage, used);
    }

    DEVICE_INLINE uint32_t free() const {
        return address + offsetof(stage, free);
    }

    DEVICE_INLINE void advance() {
        address += sizeof(stage);
        if (--remaining == 0) {
            address -= STAGES * sizeof(stage);
            remaining = STAGES;
            parity ^= 1;
        }
    }
};

// For a whole warp.
DEVICE_INLINE void load_tiles(const kda_args &args, int head, ring ring, stage_cursor at) {
    for (group group(args.batch); group.exists(); group.advance(args.batch)) {
        if (group.offset == 0 && group.slot_in != NO_SLOT && elected()) {
            bulk_prefetch(slot_matrix(args, group.slot_in, head), KDA_MATRIX_BYTES(1));
        }
        ring.await_filled(group.index);
        asm volatile("fence.proxy.async.global;" ::: "memory");
#pragma unroll 1
        for (int i = 0; i < group.tiles(); i += STAGE_TILES, at.advance()) {
            barrier_wait(at.free(), at.parity ^ 1);
            if (elected()) {
                barrier_arrive_expecting(at.loaded(), STAGE_TILES * sizeof(tile));
#pragma unroll
                for (int j = 0; j < STAGE_TILES; j++) {
                    bulk_load(at.tile_address(j), ring.slot(group.index) + i + j, sizeof(tile),
                              at.loaded());
                }
            }
        }
    }
    // The recurrence looks one tile ahead, even at the end.
    barrier_wait(at.free(), at.parity ^ 1);
    if (elected()) {
        barrier_arrive(at.loaded());
    }
}

// The key teams may refill a slot as soon as it has been copied.
DEVICE_INLINE void report_loads(const kda_args &args, ring ring, stage_cursor at) {
    for (group group(args.batch); group.exists(); group.advance(args.batch)) {
#pragma unroll 1
        for (int left = group.tiles(); left > 0; left -= STAGE_TILES, at.advance()) {
            barrier_wait(at.loaded(), at.parity);
            if (left <= STAGE_TILES) {
                atomicAdd(&ring.counters->loaded, 1);
            }
            barrier_arrive(at.used());
        }
    }
}

// A thread of its own, because counting up waits for the outputs to reach L2.
DEVICE_INLINE void report_groups(const kda_args &args, ring ring, stage_cursor at) {
    for (group group(args.batch); group.exists(); group.advance(args.batch)) {
#pragma unroll 1
        for (int i = 0; i < group.tiles(); i += STAGE_TILES, at.advance()) {
            barrier_wait(at.used(), at.parity);
            barrier_arrive(at.free());
        }
        add_release(&ring.counters->consumed, 1);
    }
}

// While a row runs, the bands give up the state of the row before and take that of the next.
DEVICE_INLINE void move_states(const kda_args &args, int head, recurrence_memory &shared) {
    constexpr uint32_t BAND_BYTES = sizeof(state_band::pairs);
    const batch &batch = args.batch;
    uint32_t loaded = shared_address(&shared.state_loaded);
    for (int index = batch.decode_rows; index <= batch.row_count; index++) {
        int slot_in = index < batch.row_count ? batch.rows[index].slot_in : NO_SLOT;
        barrier_arrive_expecting(loaded, slot_in == NO_SLOT ? 0 : KDA_MATRIX_BYTES(1));
#pragma unroll 1
        for (int key = 0; key < DIM && slot_in != NO_SLOT; key += 8) {
            bulk_load(shared_address(&shared.bands[key / 8]),
                      slot_matrix(args, slot_in, head) + key * DIM, BAND_BYTES, loaded,
                      EVICT_FIRST);
        }
        barrier_wait(shared_address(&shared.state_swapped), (index - batch.decode_rows) % 2);
        if (index > batch.decode_rows) {
            float *matrix = slot_matrix(args, batch.rows[index - 1].slot_out, head);
#pragma unroll 1
            for (int key = 0; key < DIM; key += 8) {
                bulk_store(matrix + key * DIM, shared_address(&shared.bands[key / 8]), BAND_BYTES);
            }
            wait_for_bulk_stores();
        }
    }
}

// d += a . b, like wgmma<1>() but in fp16.
DEVICE_INLINE void wgmma_fp16(float (&d)[DIM / 2], const uint32_t (&a)[4], uint64_t b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" WGMMA_NAMES_128
                 "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
                 : WGMMA_SUMS_128
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

DEVICE_INLINE void wgmma_fp16(float (&d)[TILE / 2], const uint32_t (&a)[4], uint64_t b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16 {" WGMMA_NAMES_16
                 "}, {%8, %9, %10, %11}, %12, 1, 1, 1, 1;"
                 : WGMMA_SUMS_16
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

struct head_state {
    float sums[DIM / 2]; // [key / 2][column][key % 2], for 8 neighbouring keys of each panel.
    uint4 values;
    float4 key_scale;
    float4 query_scale;
    unsigned thread = held(threadIdx.x);
    int pair = thread / 4;
    int t = thread % 4;

    DEVICE_INLINE void swap(recurrence_memory &shared, uint32_t parity, bool starts_at_zero) {
        barrier_wait(shared_address(&shared.state_loaded), parity);
#pragma unroll
        for (int i = 0; i < DIM / 4; i++) {
            float2 &place = shared.bands[i / 8 * 4 + t].pairs[i % 8][pair];
            float2 next = starts_at_zero ? float2{} : place;
            float *own = &sums[i / 2 * 4 + i % 2];
            place = {own[0], own[2]};
            own[0] = next.x;
            own[2] = next.y;
        }
        async_fence();
        barrier_arrive(shared_address(&shared.state_swapped));
    }

    DEVICE_INLINE void fetch_decays(const tile &in, float4 (&decays)[STEPS]) const {
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            decays[step] = in.decay[step / 2 * PANEL / 4 + 2 * t + step % 2];
        }
    }

    // A tile ahead, while the tensor cores work, so that no load stalls the products.
    DEVICE_INLINE void fetch_values(const tile &in) {
        values = in.values[value_index(t, pair)];
        key_scale = in.key_scale[t];
        query_scale = in.query_scale[t];
    }

    DEVICE_INLINE void start_reading(uint32_t in, float (&products)[TILE]) const {
        uint32_t rounded[STEPS][4];
        constexpr uint32_t PANEL_BYTES = sizeof(tile::read[0]);
#pragma unroll
        for (int i = 0; i < DIM / 4; i++) {
            rounded[i / 4][i % 4] = pack_bf16(sums[2 * i], sums[2 * i + 1]);
            asm volatile("" : "+r"(rounded[i / 4][i % 4]));
        }
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            uint32_t offset = step / 2 * PANEL_BYTES + step % 2 * 16 * sizeof(bf16);
            wgmma(products, rounded[step],
                  panel_operand(in, offsetof(tile, read) + offset, PANEL_BYTES), step > 0);
        }
        wgmma_commit();
    }

    DEVICE_INLINE void decay(const float4 (&decays)[STEPS]) {
        pin_registers(sums);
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

    // Through one of a stage's tiles. `next` is the stage after it.
    DEVICE_INLINE void advance(const stage_cursor &at, int place, const stage_cursor &next,
                               uint2 *out) {
        uint32_t in = at.tile_address(place);
        float4 decays[STEPS];
        fetch_decays(at.operands(place), decays);
        float products[TILE];
        start_reading(in, products);
        decay(decays);
        uint32_t errors[] = {values.x, values.y, values.z, values.w};
        wgmma_wait<0>();
        pin_registers(products);

        float4 scale = key_scale;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float2 value = unpack_bf16(errors[i]);
            float low = fmaf(i < 2 ? -scale.x : -scale.z, products[2 * i], value.x);
            float high = fmaf(i < 2 ? -scale.y : -scale.w, products[2 * i + 1], value.y);
            errors[i] = pack_fp16(low, high);
            asm volatile("" : "+r"(errors[i]));
        }
        float outputs[TILE / 2];
#pragma unroll
        for (int i = 0; i < TILE / 2; i++) {
            float scales[] = {query_scale.x, query_scale.y, query_scale.z, query_scale.w};
            outputs[i] = products[TILE / 2 + i] * scales[i / 4 * 2 + i % 2];
        }
        pin_registers(outputs);
        wgmma_fence();
        wgmma_fp16(outputs, errors,
                   plain_operand(in, offsetof(tile, mix), CORE_BYTES, 2 * CORE_BYTES));
        wgmma_commit();
        wgmma_fp16(sums, errors, panel_operand(in, offsetof(tile, write), sizeof(tile::write[0])));
        wgmma_commit();
        if (place + 1 < STAGE_TILES) {
            fetch_values(at.operands(place + 1));
        } else {
            barrier_wait(next.loaded(), next.parity);
            fetch_values(next.operands(0));
        }

        wgmma_wait<1>();
        pin_registers(outputs);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const float *o = &outputs[4 * half];
            out[output_index(4 * half, 0)] = pack_four({o[0], o[2], o[1], o[3]});
        }
        wgmma_wait<0>();
        pin_registers(sums);
    }
};

DEVICE_INLINE void carry_state(const kda_args &args, int head, ring ring,
                               recurrence_memory &shared) {
    constexpr uint32_t TILE_STRIDE = sizeof(tile) / sizeof(uint2);
    const batch &batch = args.batch;
    stage_cursor at(shared);
    head_state state = {};
    uint2 *outputs = &ring.tiles->outputs[output_index(state.t, state.pair)];
    asm volatile("" : "+l"(outputs));
    __builtin_assume(__isGlobal(outputs));
    uint32_t place = 0;

    for (int index = batch.decode_rows; index < batch.row_count; index++) {
        row row = batch.rows[index];
        state.swap(shared, (index - batch.decode_rows) % 2, row.slot_in == NO_SLOT);
        barrier_wait(at.loaded(), at.parity);
        state.fetch_values(at.operands(0));
#pragma unroll 1
        for (int left = row.count; left > 0; left -= STAGE_TILES * TILE) {
            place = place == RING_TILES ? 0 : place;
            stage_cursor current = at;
            at.advance();
            uint2 *out = outputs + place * TILE_STRIDE;
            place += STAGE_TILES;
#pragma unroll
            for (int i = 0; i < STAGE_TILES; i++) {
                state.advance(current, i, at, out + i * TILE_STRIDE);
            }
            barrier_arrive_after_loads(current.used());
        }
        place = ROUND_UP(place, GROUP_TILES);
    }
    state.swap(shared, (batch.row_count - batch.decode_rows) % 2, true);
}

DEVICE_INLINE void run_recurrence(const kda_args &args, int head, ring ring,
                                  recurrence_memory &shared) {
    if (threadIdx.x == 0) {
        barrier_init(shared_address(&shared.state_loaded), 1);
        barrier_init(shared_address(&shared.state_swapped), STATE_THREADS);
    }
    if (threadIdx.x < STAGES) {
        stage &own = shared.stages[threadIdx.x];
        barrier_init(shared_address(&own.loaded), 1);
        barrier_init(shared_address(&own.used), STATE_THREADS + 1); // And report_loads().
        barrier_init(shared_address(&own.free), 1);
        async_fence();
    }
    __syncthreads();
    stage_cursor first(shared);
    if (__shfl_sync(ALL_LANES, threadIdx.x, 0) < STATE_THREADS) {
        registers_raise<216>();
        carry_state(args, head, ring, shared);
        return;
    }
    registers_lower<72>();
    if (warp_index() == TILE_LOADER / WARP) {
        load_tiles(args, head, ring, first);
    } else if (threadIdx.x == LOAD_REPORTER) {
        report_loads(args, ring, first);
    } else if (threadIdx.x == STATE_MOVER) {
        move_states(args, head, shared);
    } else if (threadIdx.x == GROUP_REPORTER) {
        report_groups(args, ring, first);
    }
}

} // namespace kda
