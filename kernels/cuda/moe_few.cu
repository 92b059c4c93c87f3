// The whole block for up to eight tokens in one kernel, which streams weights without a pause.
//
// Tiling. A task is two runs of whole rows: one row each of the router, four each of an expert's
// gate and up, or up to twelve each of its down. A block keeps the same rows for every expert, so
// it alone updates its columns of the residual. Eight warps split a task's depth; tokens are mma's
// M, and its N takes rows from the two runs in turn.
//
// Memory. One warp plans the tasks and loads them into a ring of stages. The router and the shared
// experts come first, so they load before the prior kernel has ended. A warp alone runs about 350
// instructions a microsecond, and that, not bandwidth, is what the code of each role is sparing of.
//
// Barriers. A stage goes from the loader (`filled`) through the multipliers (`summed`) to a
// finishing warp (`drained`). Blocks meet twice, through the queue's counters. Scores are their own
// flags, and a warp for each token polls them. Activations are counted in parts, so that down
// starts on the early experts while gate and up still run on the late ones. All blocks must be
// resident together, so there are no more of them than multiprocessors.
#include "kernels/cuda/moe.cuh"

namespace {

constexpr int MAX_TOKENS = 8;
constexpr int MAX_ROUTED = 256;
constexpr int MAX_SLOTS = 160; // Distinct experts, the shared ones first.
constexpr int ENTRIES = MAX_ROUTED / WARP;
constexpr int RUNS = 2;
constexpr int TILE_ROWS = 4; // Of each run.
constexpr int DOWN_TILES = 3;
constexpr int PIECE_BYTES = 64; // What four lanes read at a time. Runs and lines are offset by it.
constexpr int MAX_STAGES = 8;
constexpr int RING_BYTES = 112 * 1024; // Of weights.
constexpr int MAX_SHARED_BYTES = 227 * 1024;
constexpr int MAX_REGISTERS = 80; // With one token, the block then takes half of them.
constexpr int MULTIPLIERS = 8;
constexpr int LOADER = MULTIPLIERS;
constexpr int FINISHER = LOADER + 1;
constexpr int FIRST_CHOOSER = FINISHER + 1;
constexpr int NORM_BARRIER = 1;
constexpr uint32_t SCORE_FLAG = 0x80000000; // No score is negative.
constexpr int MAX_POLLS = 1 << 26;          // About half a minute, then a failure and not a hang.

// Of the slots.
enum part : int32_t {
    PART_SHARED,
    PART_EARLY,
    PART_LATE,
    PARTS,
};

struct counters {
    uint32_t scores[MAX_TOKENS][MAX_ROUTED];
    uint32_t tasks_done[PARTS];
    uint32_t blocks_done;
};
static_assert(sizeof(counters) <= QUEUE_COUNTERS * sizeof(uint32_t));

enum task_kind : int16_t {
    TASK_ROUTER,
    TASK_GATE_UP,
    TASK_DOWN,
    TASK_NONE,
};

struct alignas(16) task {
    task_kind kind;
    int16_t rows;  // Of each run.
    int32_t first; // Expert, feature or column of the residual.
    int32_t slot;
    int32_t ends; // A part of gate and up, or 0 for these columns' last expert; otherwise -1.
};

// For one lane of the finisher: a row of each run, from each multiplier.
struct alignas(16) partial_sums {
    float2 tiles[DOWN_TILES][MULTIPLIERS];
    float4 bank_padding;
};

struct few_args {
    moe_args moe;
    counters *counters;
    bf16 *activations; // [slot][MAX_TOKENS][width]
    float inverse_hidden;
    int32_t down_rows; // Of each run.
    // A stage is the two runs, a line of activations for each token, and the partial sums.
    int32_t stages;
    int32_t run_bytes;
    int32_t sums_offset;
    int32_t stage_bytes;
    int32_t shares_offset; // After the stages: the experts' weights, float [token][MAX_ROUTED].
    int32_t normed_offset;
};

struct alignas(128) shared_memory {
    task tasks[MAX_STAGES];
    float2 scales[MAX_STAGES][DOWN_TILES * TILE_ROWS];
    uint64_t filled[MAX_STAGES];
    uint64_t summed[MAX_STAGES];
    uint64_t drained[MAX_STAGES];
    uint64_t chosen_ready;
    uint64_t shares_ready;
    uint8_t chosen[MAX_TOKENS][WARP]; // As choose_experts() returns it.
    int16_t experts[MAX_SLOTS];
    float squares[MULTIPLIERS];

    template <typename T = char>
    DEVICE_INLINE T *at(int offset) {
        return reinterpret_cast<T *>(reinterpret_cast<char *>(this + 1) + offset);
    }

    DEVICE_INLINE bool chose(int token, unsigned expert) const {
        return (chosen[token][expert % WARP] >> expert / WARP & 1) != 0;
    }
};

__host__ __device__ constexpr int line_pitch(int length) {
    return length * int(sizeof(bf16)) + PIECE_BYTES;
}

DEVICE_INLINE void count_poll(int &polls) {
    if (++polls == MAX_POLLS) {
        __trap();
    }
}

DEVICE_INLINE bool is_live(const batch &batch, int token) {
    return token < batch.token_count && !is_padding(batch, token);
}

// The multipliers share out the tokens. Gains wait in the place of the result.
DEVICE_INLINE void normalize(const few_args &args, shared_memory &shared, int warp) {
    constexpr int BATCH = 3; // Loads in flight.
    const moe_args &moe = args.moe;
    int warps = MULTIPLIERS >> (32 - __clz(moe.batch.token_count - 1));
    int threads = warps * WARP;
    int token = warp / warps;
    int first = threadIdx.x & (threads - 1);
    int quads = token < moe.batch.token_count ? moe.hidden / 4 : 0;
    const auto *line = reinterpret_cast<const float4 *>(moe.residual + token * moe.hidden);
    auto *normed = shared.at<uint2>(args.normed_offset + token * line_pitch(moe.hidden));
#pragma unroll 3
    for (int i = first; i < quads; i += threads) {
        normed[i] = __ldg(reinterpret_cast<const uint2 *>(moe.weights.norm.gain) + i);
    }
    wait_for_prior_kernels();
    float squares = 0;
    float4 values[BATCH];
    auto load_batch = [&](int start) {
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            values[i] = start + i * threads < quads ? line[start + i * threads] : float4{};
        }
    };
    int start = first;
#pragma unroll 1
    for (; start < quads; start += BATCH * threads) {
        load_batch(start);
#pragma unroll
        for (float4 value : values) {
            squares += sum_of_squares(value);
        }
    }
    squares = warp_sum(squares);
    if (threadIdx.x % WARP == 0) {
        shared.squares[warp] = squares;
    }
    named_sync(NORM_BARRIER, MULTIPLIERS * WARP);
    squares = 0;
#pragma unroll
    for (int i = 0; i < MULTIPLIERS; i++) {
        squares += (i ^ warp) < warps ? shared.squares[i] : 0;
    }
    float factor = rsqrtf(squares * args.inverse_hidden + moe.weights.norm.epsilon);
    // Backwards, since the last batch is still in registers.
#pragma unroll 1
    for (start -= BATCH * threads; start >= 0; start -= BATCH * threads) {
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            int quad = start + i * threads;
            if (quad < quads) {
                normed[quad] = apply_norm(values[i], factor, normed[quad]);
            }
        }
        if (start > first) {
            load_batch(start - BATCH * threads);
        }
    }
    named_sync(NORM_BARRIER, MULTIPLIERS * WARP);
}

// mma sums over the depth in any order, so a lane takes neighbouring weights and their inputs.
template <typename Weight, int TILES>
DEVICE_INLINE void multiply_rows(const few_args &args, char *stage, int rows, const char *lines,
                                 int depth, int warp) {
    constexpr int INPUTS = sizeof(Weight) == 1 ? 2 : 1; // Loads of 16 bytes for one of weights.
    int lane = threadIdx.x % WARP;
    int token = lane / 4;
    bool has_token = token < args.moe.batch.token_count;
    int row_bytes = depth * sizeof(Weight);
    const char *weights[TILES];
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
        int row = min(tile * TILE_ROWS + token / RUNS, rows - 1);
        weights[tile] = stage + token % RUNS * args.run_bytes + row * row_bytes;
    }
    lines += token * line_pitch(depth);
    float sums[TILES][2][4] = {};
    uint4 x[INPUTS] = {};
#pragma unroll 1
    for (int start = warp * PIECE_BYTES; start < row_bytes; start += MULTIPLIERS * PIECE_BYTES) {
        int offset = start + lane % 4 * 16;
#pragma unroll
        for (int i = 0; i < INPUTS && has_token; i++) {
            x[i] = reinterpret_cast<const uint4 *>(lines + offset * INPUTS)[i];
        }
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            uint4 w = *reinterpret_cast<const uint4 *>(weights[tile] + offset);
#pragma unroll
            for (int i = 0; i < INPUTS; i++) {
                uint4 wide = w;
                if constexpr (sizeof(Weight) == 1) {
                    uint2 half = i == 0 ? uint2{w.x, w.y} : uint2{w.z, w.w};
                    wide = {widen_fp8<0>(half.x), widen_fp8<1>(half.x), widen_fp8<0>(half.y),
                            widen_fp8<1>(half.y)};
                }
                // As loaded, x puts words 0 and 2 in the lower half of M, and 1 and 3 in the upper.
                mma(sums[tile][0], {x[i].x, x[i].y, x[i].z, x[i].w}, wide.x, wide.z);
                mma(sums[tile][1], {x[i].x, x[i].y, x[i].z, x[i].w}, wide.y, wide.w);
            }
        }
    }
    auto &partial = reinterpret_cast<partial_sums *>(stage + args.sums_offset)[lane];
#pragma unroll
    for (int tile = 0; tile < TILES && has_token; tile++) {
        partial.tiles[tile][warp] = {sums[tile][0][0] + sums[tile][1][2],
                                     sums[tile][0][1] + sums[tile][1][3]};
    }
}

template <typename Weight>
DEVICE_INLINE void multiply(const few_args &args, shared_memory &shared, int warp) {
    const char *normed = shared.at(args.normed_offset);
    task_kind kind = TASK_ROUTER;
    for (ring_cursor at; kind != TASK_NONE; at.advance(args.stages)) {
        char *stage = shared.at(at.stage * args.stage_bytes);
        barrier_wait(shared_address(&shared.filled[at.stage]), at.parity);
        kind = shared.tasks[at.stage].kind;
        int rows = shared.tasks[at.stage].rows;
        if (kind == TASK_DOWN) {
            multiply_rows<Weight, DOWN_TILES>(args, stage, rows, stage + RUNS * args.run_bytes,
                                              args.moe.shape.width, warp);
        } else if (sizeof(Weight) == 1 && kind == TASK_GATE_UP) {
            multiply_rows<Weight, 1>(args, stage, rows, normed, args.moe.hidden, warp);
        } else if (kind != TASK_NONE) {
            multiply_rows<bf16, 1>(args, stage, rows, normed, args.moe.hidden, warp);
        }
        barrier_arrive(shared_address(&shared.summed[at.stage]));
    }
}

// A lane holds, for one token, the same row of both runs in each tile.
template <typename Weight>
struct finisher {
    const few_args &args;
    shared_memory &shared;
    int token = threadIdx.x % WARP / 4;
    int row = threadIdx.x % 4;
    bool live = is_live(args.moe.batch, token);
    ring_cursor at = {};
    int unreported = 0;
    float2 residual[DOWN_TILES] = {};
    float2 totals[DOWN_TILES] = {};

    template <int TILES>
    DEVICE_INLINE void drain(float2 (&sums)[TILES], bool scaled) {
        const auto &partial = shared.at<partial_sums>(
            at.stage * args.stage_bytes + args.sums_offset)[live ? threadIdx.x % WARP : 0];
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            float2 scales = scaled ? shared.scales[at.stage][tile * TILE_ROWS + row] : float2{1, 1};
            float2 sum = partial.tiles[tile][0];
#pragma unroll
            for (int warp = 1; warp < MULTIPLIERS; warp++) {
                sum = {sum.x + partial.tiles[tile][warp].x, sum.y + partial.tiles[tile][warp].y};
            }
            sums[tile] = {sum.x * scales.x, sum.y * scales.y};
        }
        barrier_arrive(shared_address(&shared.drained[at.stage]));
    }

    DEVICE_INLINE void finish_gate_up_or_router(const task &task) {
        float2 sums[1];
        drain(sums, sizeof(Weight) == 1 && task.kind == TASK_GATE_UP);
        if (task.kind == TASK_ROUTER) {
            volatile uint32_t *scores = &args.counters->scores[token][task.first];
            if (live && row < RUNS) {
                scores[row] =
                    __float_as_uint(sigmoid(row == 0 ? sums[0].x : sums[0].y)) | SCORE_FLAG;
            }
            return;
        }
        if (live) {
            args.activations[(task.slot * MAX_TOKENS + token) * args.moe.shape.width + task.first +
                             row] = bf16(pack_bf16(swiglu(sums[0].x, sums[0].y), 0));
        }
        unreported++;
        if (task.ends >= 0) {
            __syncwarp();
            if (threadIdx.x % WARP == 0) {
                add_release(&args.counters->tasks_done[task.ends], unreported);
            }
            unreported = 0;
        }
    }

    DEVICE_INLINE void finish_down(const task &task) {
        const moe_args &moe = args.moe;
        float2 sums[DOWN_TILES];
        drain(sums, sizeof(Weight) == 1);
        float *columns = moe.residual + token * moe.hidden + task.first + row;
        if (task.slot == 0) {
            barrier_wait(shared_address(&shared.shares_ready), 0);
#pragma unroll
            for (int tile = 0; tile < DOWN_TILES; tile++) {
                totals[tile] = {};
                if (live && tile * TILE_ROWS + row < task.rows) {
                    residual[tile] = {columns[tile * TILE_ROWS],
                                      columns[tile * TILE_ROWS + task.rows]};
                }
            }
        }
        int expert = shared.experts[task.slot];
        bool routed = expert < moe.shape.experts;
        if (live && (!routed || shared.chose(token, expert))) {
            float weight =
                routed ? shared.at<float>(args.shares_offset)[token * MAX_ROUTED + expert] : 1;
#pragma unroll
            for (int tile = 0; tile < DOWN_TILES; tile++) {
                totals[tile].x += weight * sums[tile].x;
                totals[tile].y += weight * sums[tile].y;
            }
        }
#pragma unroll
        for (int tile = 0; tile < DOWN_TILES && task.ends >= 0; tile++) {
            if (live && tile * TILE_ROWS + row < task.rows) {
                columns[tile * TILE_ROWS] = residual[tile].x + totals[tile].x;
                columns[tile * TILE_ROWS + task.rows] = residual[tile].y + totals[tile].y;
            }
        }
    }

    DEVICE_INLINE void run() {
        wait_for_prior_kernels();
        for (;; at.advance(args.stages)) {
            barrier_wait(shared_address(&shared.summed[at.stage]), at.parity);
            task task = shared.tasks[at.stage];
            if (task.kind == TASK_NONE) {
                return;
            }
            if (task.kind == TASK_DOWN) {
                finish_down(task);
            } else {
                finish_gate_up_or_router(task);
            }
        }
    }
};

DEVICE_INLINE void choose(const few_args &args, shared_memory &shared, int token) {
    const moe_args &moe = args.moe;
    int lane = threadIdx.x % WARP;
    bool live = !is_padding(moe.batch, token);
    float biases[ENTRIES];
    const volatile uint32_t *published[ENTRIES];
#pragma unroll
    for (int i = 0; i < ENTRIES; i++) {
        int expert = min(i * WARP + lane, moe.shape.experts - 1);
        biases[i] = moe.weights.router_bias[expert];
        // The last task's second score too, even if it is no expert's: it must land before the end.
        published[i] =
            &args.counters->scores[token][min(i * WARP + lane, (moe.shape.experts - 1) | 1)];
    }
    wait_for_prior_kernels();
    uint32_t chosen = 0;
    float scores[ENTRIES] = {};
    if (live) {
        uint32_t flags = 0;
        for (int polls = 0; !__all_sync(ALL_LANES, flags); count_poll(polls)) {
            flags = SCORE_FLAG;
#pragma unroll
            for (int i = 0; i < ENTRIES; i++) {
                uint32_t word = *published[i];
                flags &= word;
                scores[i] = fabsf(__uint_as_float(word));
            }
        }
        chosen = choose_experts(moe.shape, scores, biases);
    }
    shared.chosen[token][lane] = chosen;
    barrier_arrive(shared_address(&shared.chosen_ready));

    float factor = weight_factor(moe.shape, scores, chosen);
#pragma unroll
    for (int i = 0; i < ENTRIES; i++) {
        shared.at<float>(args.shares_offset)[token * MAX_ROUTED + i * WARP + lane] =
            scores[i] * factor;
    }
    barrier_arrive(shared_address(&shared.shares_ready));
    for (; chosen != 0 && blockIdx.x == 0 && moe.expert_tokens != nullptr; chosen &= chosen - 1) {
        atomicAdd(&moe.expert_tokens[(__ffs(chosen) - 1) * WARP + lane], 1);
    }
}

// Lanes 0 and 1 each copy a run, and the next ones a token's activations. With FP8, the lanes also
// fetch a scale each, from the two runs in turn.
template <typename Weight>
struct loader {
    const few_args &args;
    shared_memory &shared;
    const Weight *gate_up;
    const Weight *down;
    int lane = threadIdx.x % WARP;
    int run = lane % RUNS;
    ring_cursor at = {};
    int slots = MAX_SLOTS; // Both are known once the experts are chosen.
    int early_slots = MAX_SLOTS;

    DEVICE_INLINE void load(const task &task, const void *from, int bytes, const float *scales) {
        int offset = min(lane, RUNS) * args.run_bytes +
                     max(lane - RUNS, 0) * line_pitch(args.moe.shape.width);
        uint32_t to = shared_address(shared.at(at.stage * args.stage_bytes + offset));
        uint32_t filled = shared_address(&shared.filled[at.stage]);
        int total_bytes = __reduce_add_sync(ALL_LANES, bytes);
        barrier_wait(shared_address(&shared.drained[at.stage]), at.parity ^ 1);
        if (bytes > 0) {
            bulk_load(to, from, bytes, filled, EVICT_FIRST);
        }
        if (sizeof(Weight) == 1) {
            if (scales != nullptr && lane / RUNS < task.rows) {
                asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(
                                 shared_address(shared.scales[at.stage]) + 4 * lane),
                             "l"(scales + lane / RUNS)
                             : "memory");
            }
            arrive_after_copies(filled);
        }
        __syncwarp();
        if (lane == 0) {
            shared.tasks[at.stage] = task;
            barrier_arrive_expecting(filled, total_bytes);
        }
        at.advance(args.stages);
    }

    DEVICE_INLINE void load_router() {
        const moe_args &moe = args.moe;
#pragma unroll 1
        for (int first = blockIdx.x * RUNS; first < moe.shape.experts; first += gridDim.x * RUNS) {
            int expert = min(first + run, moe.shape.experts - 1);
            load({TASK_ROUTER, 1, first}, moe.weights.router + expert * moe.hidden,
                 lane < RUNS ? moe.hidden * sizeof(bf16) : 0, nullptr);
        }
    }

    // While the scores go round, the memory has nothing else to do.
    DEVICE_INLINE void prefetch_shared_down() {
        const moe_shape &shape = args.moe.shape;
        int first = blockIdx.x * RUNS * args.down_rows;
        if (lane < shape.shared_experts && first < args.moe.hidden) {
            size_t row = (shape.experts + lane) * args.moe.hidden + first;
            int rows = min(RUNS * args.down_rows, args.moe.hidden - first);
            bulk_prefetch(down + row * shape.width, rows * shape.width * sizeof(Weight));
        }
    }

    // Returns the experts that any token chose.
    DEVICE_INLINE uint32_t await_choice() {
        int shared_experts = args.moe.shape.shared_experts;
        wait_for_prior_kernels();
        prefetch_shared_down();
        barrier_wait(shared_address(&shared.chosen_ready), 0);
        uint32_t chosen = 0;
#pragma unroll
        for (int token = 0; token < MAX_TOKENS; token++) {
            chosen |= token < args.moe.batch.token_count ? shared.chosen[token][lane] : 0;
        }
        slots = shared_experts + __reduce_add_sync(ALL_LANES, __popc(chosen));
        early_slots = max(shared_experts, slots * 2 / 3);
        return chosen;
    }

    DEVICE_INLINE void load_gate_up() {
        const moe_args &moe = args.moe;
        int width = moe.shape.width;
        int bytes = lane < RUNS ? TILE_ROWS * moe.hidden * sizeof(Weight) : 0;
        int step = gridDim.x * TILE_ROWS;
        uint32_t left = 0;
#pragma unroll 1
        for (int slot = 0;; slot++) {
            if (slot == moe.shape.shared_experts) {
                left = await_choice();
            }
            if (slot == slots) {
                return;
            }
            int expert = moe.shape.experts + slot;
            if (slot >= moe.shape.shared_experts) {
                expert = __reduce_min_sync(ALL_LANES, unsigned(__ffs(left) - 1) * WARP + lane);
                left &= expert % WARP == lane ? left - 1 : left;
            }
            if (lane == 0) {
                shared.experts[slot] = expert;
            }
            int ends = slot + 1 == slots ? PART_LATE : -1;
            ends = slot + 1 == early_slots ? PART_EARLY : ends;
            ends = slot + 1 == moe.shape.shared_experts ? PART_SHARED : ends;
#pragma unroll 1
            for (int first = blockIdx.x * TILE_ROWS; first < width; first += step) {
                uint32_t row = (2 * expert + run) * width + first;
                load({TASK_GATE_UP, TILE_ROWS, first, slot, first + step < width ? -1 : ends},
                     gate_up + size_t(row) * moe.hidden, bytes,
                     moe.weights.gate_up_fp8.scales + row);
            }
        }
    }

    // Waits for the parts up to `last`, with a lane for each.
    DEVICE_INLINE void await_parts(enum part last) {
        int shared_experts = args.moe.shape.shared_experts;
        int part_slots = lane == PART_EARLY ? early_slots - shared_experts : slots - early_slots;
        part_slots = lane == PART_SHARED ? shared_experts : part_slots;
        uint32_t tasks = part_slots * (args.moe.shape.width / TILE_ROWS);
        int polls = 0;
        while (lane <= last && load_acquire(&args.counters->tasks_done[lane]) < tasks) {
            count_poll(polls);
        }
        __syncwarp();
        asm volatile("fence.proxy.async.global;" ::: "memory");
    }

    DEVICE_INLINE void load_down(int first, int rows, bool live) {
        const moe_args &moe = args.moe;
        int width = moe.shape.width;
        int token = lane - RUNS;
#pragma unroll 1
        for (int slot = 0; slot < slots; slot++) {
            if (slot == 0 || slot == early_slots) {
                await_parts(slot == early_slots ? PART_LATE : PART_EARLY);
            }
            int expert = shared.experts[slot];
            uint32_t row = expert * moe.hidden + first + run * rows;
            const void *from = down + size_t(row) * width;
            int bytes = rows * width * sizeof(Weight);
            if (token >= 0) {
                bool takes_part =
                    live && (expert >= moe.shape.experts || shared.chose(token, expert));
                from = args.activations + (slot * MAX_TOKENS + token) * width;
                bytes = takes_part ? width * sizeof(bf16) : 0;
            }
            load({TASK_DOWN, int16_t(rows), first, slot, slot + 1 == slots ? 0 : -1}, from, bytes,
                 moe.weights.down_fp8.scales + row);
        }
    }

    // The last block to get here knows that no other will touch the counters again.
    DEVICE_INLINE void clear_counters() {
        counters &counters = *args.counters;
        bool last = lane == 0 && atomicAdd(&counters.blocks_done, 1) == gridDim.x - 1;
        if (!__any_sync(ALL_LANES, last)) {
            return;
        }
#pragma unroll 1
        for (int i = lane; i < args.moe.batch.token_count * MAX_ROUTED / 4; i += WARP) {
            reinterpret_cast<uint4 *>(counters.scores)[i] = {};
        }
        if (lane < PARTS) {
            counters.tasks_done[lane] = 0;
        }
        if (last) {
            counters.blocks_done = 0;
        }
    }

    DEVICE_INLINE void load_all() {
        int hidden = args.moe.hidden;
        int columns = RUNS * args.down_rows;
        load_router();
        bool live = lane >= RUNS && is_live(args.moe.batch, lane - RUNS);
        load_gate_up();
#pragma unroll 1
        for (int first = blockIdx.x * columns; first < hidden; first += gridDim.x * columns) {
            load_down(first, min(columns, hidden - first) / RUNS, live);
        }
        load({TASK_NONE}, nullptr, 0, nullptr);
        clear_counters();
    }
};

template <typename Weight>
__global__ void __maxnreg__(MAX_REGISTERS)
    moe_fused(const __grid_constant__ few_args args, const Weight *gate_up, const Weight *down) {
    extern __shared__ __align__(128) char memory[];
    auto &shared = *reinterpret_cast<shared_memory *>(memory);
    int warp = warp_index();
    if (threadIdx.x < args.stages) {
        barrier_init(shared_address(&shared.filled[threadIdx.x]),
                     sizeof(Weight) == 1 ? 1 + WARP : 1);
        barrier_init(shared_address(&shared.summed[threadIdx.x]), MULTIPLIERS * WARP);
        barrier_init(shared_address(&shared.drained[threadIdx.x]), WARP);
    }
    if (threadIdx.x == 0) {
        barrier_init(shared_address(&shared.chosen_ready), args.moe.batch.token_count * WARP);
        barrier_init(shared_address(&shared.shares_ready), args.moe.batch.token_count * WARP);
    }
    async_fence();
    let_next_kernel_start();
    __syncthreads();
    if (warp < MULTIPLIERS) {
        normalize(args, shared, warp);
        multiply<Weight>(args, shared, warp);
    } else if (warp == LOADER) {
        loader<Weight>{args, shared, gate_up, down}.load_all();
    } else if (warp == FINISHER) {
        finisher<Weight>{args, shared}.run();
    } else {
        choose(args, shared, warp - FIRST_CHOOSER);
    }
}

template <typename Weight>
bool launch_fused(struct queue *queue, const moe_args &moe, const Weight *gate_up,
                  const Weight *down) {
    int tokens = moe.batch.token_count;
    int width = moe.shape.width;
    few_args args = {moe, reinterpret_cast<counters *>(queue->counters),
                     reinterpret_cast<bf16 *>(queue->scratch), 1.0F / float(moe.hidden)};
    int runs = queue->sm_count * RUNS;
    int rounds = CEIL_DIV(moe.hidden, runs * DOWN_TILES * TILE_ROWS);
    args.down_rows = CEIL_DIV(moe.hidden, runs * rounds);
    args.run_bytes =
        MAX(TILE_ROWS * moe.hidden, args.down_rows * width) * sizeof(Weight) + PIECE_BYTES;
    args.sums_offset = RUNS * args.run_bytes + tokens * line_pitch(width);
    args.stage_bytes = ROUND_UP(args.sums_offset + 4 * tokens * sizeof(partial_sums), 128);
    args.stages = MIN(MAX(RING_BYTES / (RUNS * args.run_bytes), 2), MAX_STAGES);
    args.shares_offset = args.stages * args.stage_bytes;
    args.normed_offset = args.shares_offset + tokens * MAX_ROUTED * sizeof(float);
    size_t shared_bytes =
        sizeof(shared_memory) + args.normed_offset + tokens * line_pitch(moe.hidden);
    if (shared_bytes > MAX_SHARED_BYTES) {
        return false;
    }
    launch(queue, moe_fused<Weight>,
           {queue->sm_count, (FIRST_CHOOSER + tokens) * WARP, shared_bytes}, args, gate_up, down);
    return true;
}

} // namespace

size_t moe_few_scratch_bytes(const moe_shape &shape) {
    return size_t(MAX_SLOTS) * MAX_TOKENS * shape.width * sizeof(bf16);
}

bool moe_few(struct queue *queue, const moe_args &args) {
    const moe_shape &shape = args.shape;
    const moe_weights &weights = args.weights;
    int tokens = args.batch.token_count;
    if (tokens > MAX_TOKENS || shape.experts > MAX_ROUTED ||
        shape.shared_experts + tokens * shape.experts_per_token > MAX_SLOTS) {
        return false;
    }
    return weights.gate_up != nullptr
               ? launch_fused(queue, args, weights.gate_up, weights.down)
               : launch_fused(queue, args, weights.gate_up_fp8.values, weights.down_fp8.values);
}
