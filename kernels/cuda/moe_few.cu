// The whole block for up to eight tokens in one kernel, which streams weights without a pause.
//
// Tiling. A task is a few whole rows of weights: of the router, of one expert's gate and up
// (interleaved), or of one expert's down. Tasks are dealt to the blocks in turn, and a block keeps
// the same rows of down for every expert, so it alone updates those columns of the residual. Eight
// warps split a task's depth; tokens are mma's M and rows its N.
//
// Memory. One warp plans the tasks and loads them into a ring of stages. The router and the shared
// experts come first, so they load before the prior kernel has ended.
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
constexpr int TILE_ROWS = 8;
constexpr int TASK_FEATURES = TILE_ROWS / 2;
constexpr int DOWN_TILES = 3;
constexpr int PIECE_BYTES = 64; // What four lanes read of a row at a time; also the rows' padding.
constexpr int MAX_STAGES = 8;
constexpr int RING_BYTES = 112 * 1024; // Of weights.
constexpr int MAX_SHARED_BYTES = 227 * 1024;
constexpr int MAX_REGISTERS = 80; // With one token, the block then takes half of them.
constexpr int MULTIPLIERS = 8;
constexpr int LOADER = MULTIPLIERS;
constexpr int FINISHER = LOADER + 1;
constexpr int FIRST_CHOOSER = FINISHER + 1;
constexpr int NORM_BARRIER = 1;
constexpr int CHOICE_BARRIER = 2;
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

enum task_kind : int32_t {
    TASK_ROUTER,
    TASK_GATE_UP,
    TASK_DOWN,
    TASK_NONE,
};

struct alignas(16) task {
    task_kind kind;
    int32_t rows;
    int32_t first;   // Expert, feature or column of the residual.
    uint32_t tokens; // A bit for each that takes part.
    int32_t slot;
    int32_t expert;
    enum part part;
    bool last; // Of this block's tasks in that part, or of these columns' experts.
};

struct few_args {
    moe_args moe;
    counters *counters;
    bf16 *activations; // [slot][MAX_TOKENS][width]
    int32_t router_rows;
    int32_t down_rows;
    // A stage is weights, then a line of activations for each token, then the partial sums.
    int32_t stages;
    int32_t lines_offset;
    int32_t sums_offset;
    int32_t stage_bytes;
    int32_t shares_offset; // After the stages: float [token][MAX_ROUTED].
    int32_t normed_offset;
};

struct alignas(128) shared_memory {
    task tasks[MAX_STAGES];
    float scales[MAX_STAGES][DOWN_TILES * TILE_ROWS];
    uint64_t filled[MAX_STAGES];
    uint64_t summed[MAX_STAGES];
    uint64_t drained[MAX_STAGES];
    uint32_t chosen[MAX_TOKENS][ENTRIES]; // A bit for each expert.
    int16_t experts[MAX_SLOTS];
    float squares[MULTIPLIERS];

    template <typename T = char>
    DEVICE_INLINE T *at(int offset) {
        return reinterpret_cast<T *>(reinterpret_cast<char *>(this + 1) + offset);
    }
};

__host__ __device__ constexpr int pitch(int row_bytes) {
    return row_bytes + PIECE_BYTES;
}

DEVICE_INLINE void count_poll(int &polls) {
    if (++polls == MAX_POLLS) {
        __trap();
    }
}

// The multipliers share out the tokens. Gains wait in the place of the result.
DEVICE_INLINE void normalize(const few_args &args, shared_memory &shared) {
    const moe_args &moe = args.moe;
    int warps = MULTIPLIERS >> (32 - __clz(moe.batch.token_count - 1));
    int threads = warps * WARP;
    int token = threadIdx.x / threads;
    int first = threadIdx.x % threads;
    int quads = token < moe.batch.token_count ? moe.hidden / 4 : 0;
    const auto *line = reinterpret_cast<const float4 *>(moe.residual + token * moe.hidden);
    auto *normed = shared.at<uint2>(args.normed_offset + token * pitch(moe.hidden * sizeof(bf16)));
#pragma unroll 3
    for (int i = first; i < quads; i += threads) {
        normed[i] = __ldg(reinterpret_cast<const uint2 *>(moe.weights.norm.gain) + i);
    }
    wait_for_prior_kernels();
    constexpr int BATCH = 6; // Loads in flight.
    float squares = 0;
    for (int start = first; start < quads; start += BATCH * threads) {
        float4 values[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            values[i] = start + i * threads < quads ? line[start + i * threads] : float4{};
        }
#pragma unroll
        for (float4 value : values) {
            squares += sum_of_squares(value);
        }
    }
    squares = warp_sum(squares);
    if (threadIdx.x % WARP == 0) {
        shared.squares[threadIdx.x / WARP] = squares;
    }
    named_sync(NORM_BARRIER, MULTIPLIERS * WARP);
    squares = 0;
#pragma unroll
    for (int i = 0; i < MULTIPLIERS; i++) {
        squares += i < warps ? shared.squares[token * warps + i] : 0;
    }
    float factor = rsqrtf(squares / moe.hidden + moe.weights.norm.epsilon);
#pragma unroll 3
    for (int i = first; i < quads; i += threads) {
        normed[i] = apply_norm(line[i], factor, normed[i]);
    }
    named_sync(NORM_BARRIER, MULTIPLIERS * WARP);
}

// mma sums over the depth in any order, so a lane takes neighbouring weights and their inputs.
template <typename Weight, int TILES>
DEVICE_INLINE void multiply_rows(const char *weights, int rows, const char *lines, int tokens,
                                 int depth, float2 *partial_sums) {
    constexpr int INPUTS = sizeof(bf16) / sizeof(Weight); // Loads of 16 bytes for one of weights.
    int lane = threadIdx.x % WARP;
    int warp = threadIdx.x / WARP;
    int index = lane / 4; // Of the lane's row in a tile, and of its token.
    int row_bytes = depth * sizeof(Weight);
    weights += index * pitch(row_bytes);
    lines += index * pitch(depth * sizeof(bf16));
    float sums[TILES][2][4] = {};
#pragma unroll 3
    for (int start = warp * PIECE_BYTES; start < row_bytes; start += MULTIPLIERS * PIECE_BYTES) {
        int offset = start + lane % 4 * 16;
        uint4 x[INPUTS];
#pragma unroll
        for (int i = 0; i < INPUTS; i++) {
            x[i] = index < tokens ? reinterpret_cast<const uint4 *>(lines + offset * INPUTS)[i]
                                  : uint4{};
        }
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            const char *from = weights + tile * TILE_ROWS * pitch(row_bytes) + offset;
            uint4 w =
                tile * TILE_ROWS + index < rows ? *reinterpret_cast<const uint4 *>(from) : uint4{};
#pragma unroll
            for (int i = 0; i < INPUTS; i++) {
                uint4 wide = w;
                if constexpr (sizeof(Weight) == 1) {
                    uint2 half = i == 0 ? uint2{w.x, w.y} : uint2{w.z, w.w};
                    wide = {widen_fp8<0>(half.x), widen_fp8<1>(half.x), widen_fp8<0>(half.y),
                            widen_fp8<1>(half.y)};
                }
                mma(sums[tile][0], {x[i].x, 0, x[i].y, 0}, wide.x, wide.y);
                mma(sums[tile][1], {x[i].z, 0, x[i].w, 0}, wide.z, wide.w);
            }
        }
    }
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
        if (index < tokens) {
            partial_sums[(tile * MULTIPLIERS + warp) * 4 * tokens + lane] = {
                sums[tile][0][0] + sums[tile][1][0], sums[tile][0][1] + sums[tile][1][1]};
        }
    }
}

template <typename Weight>
DEVICE_INLINE void multiply(const few_args &args, shared_memory &shared) {
    int tokens = args.moe.batch.token_count;
    const char *normed = shared.at(args.normed_offset);
    task_kind kind = TASK_ROUTER;
    for (ring_cursor at; kind != TASK_NONE; at.advance(args.stages)) {
        char *stage = shared.at(at.stage * args.stage_bytes);
        auto *sums = reinterpret_cast<float2 *>(stage + args.sums_offset);
        barrier_wait(shared_address(&shared.filled[at.stage]), at.parity);
        kind = shared.tasks[at.stage].kind;
        int rows = shared.tasks[at.stage].rows;
        if (kind == TASK_ROUTER) {
            multiply_rows<bf16, 1>(stage, rows, normed, tokens, args.moe.hidden, sums);
        } else if (kind == TASK_GATE_UP) {
            multiply_rows<Weight, 1>(stage, rows, normed, tokens, args.moe.hidden, sums);
        } else if (kind == TASK_DOWN) {
            multiply_rows<Weight, DOWN_TILES>(stage, rows, stage + args.lines_offset, tokens,
                                              args.moe.shape.width, sums);
        }
        barrier_arrive(shared_address(&shared.summed[at.stage]));
    }
}

// A lane of the finishing warp holds two neighbouring rows of each tile, for one token.
template <typename Weight>
DEVICE_INLINE void add_partial_sums(const few_args &args, shared_memory &shared, int stage,
                                    const task &task, float2 (&sums)[DOWN_TILES]) {
    int lane = threadIdx.x % WARP;
    int lanes = 4 * args.moe.batch.token_count;
    const auto *parts = shared.at<float2>(stage * args.stage_bytes + args.sums_offset) + lane;
#pragma unroll
    for (int tile = 0; tile < DOWN_TILES; tile++) {
        int row = tile * TILE_ROWS + lane % 4 * 2;
        sums[tile] = {};
        if (lane < lanes && row < task.rows) {
#pragma unroll
            for (int warp = 0; warp < MULTIPLIERS; warp++) {
                float2 part = parts[(tile * MULTIPLIERS + warp) * lanes];
                sums[tile] = {sums[tile].x + part.x, sums[tile].y + part.y};
            }
            if (sizeof(Weight) == 1 && task.kind != TASK_ROUTER) {
                sums[tile].x *= shared.scales[stage][row];
                sums[tile].y *= shared.scales[stage][row + 1];
            }
        }
    }
}

DEVICE_INLINE void publish_score(uint32_t *to, float logit) {
    *static_cast<volatile uint32_t *>(to) = __float_as_uint(sigmoid(logit)) | SCORE_FLAG;
}

DEVICE_INLINE void finish_down(const few_args &args, shared_memory &shared, const task &task,
                               const float2 (&sums)[DOWN_TILES], uint32_t live,
                               float2 (&totals)[DOWN_TILES]) {
    const moe_args &moe = args.moe;
    int token = threadIdx.x % WARP / 4;
    int row = threadIdx.x % 4 * 2;
    bool takes_part = (task.tokens >> token & 1) != 0;
    float weight = takes_part && task.expert < moe.shape.experts
                       ? shared.at<float>(args.shares_offset)[token * MAX_ROUTED + task.expert]
                       : 1;
    auto *residual =
        reinterpret_cast<float2 *>(moe.residual + token * moe.hidden + task.first + row);
#pragma unroll
    for (int tile = 0; tile < DOWN_TILES; tile++) {
        if ((live >> token & 1) == 0 || tile * TILE_ROWS + row >= task.rows) {
            continue;
        }
        if (task.slot == 0) {
            totals[tile] = residual[tile * TILE_ROWS / 2];
        }
        if (takes_part) {
            totals[tile].x += weight * sums[tile].x;
            totals[tile].y += weight * sums[tile].y;
        }
        if (task.last) {
            residual[tile * TILE_ROWS / 2] = totals[tile];
        }
    }
}

template <typename Weight>
DEVICE_INLINE void finish(const few_args &args, shared_memory &shared, uint32_t live) {
    int lane = threadIdx.x % WARP;
    int token = lane / 4;
    int row = lane % 4 * 2;
    float2 totals[DOWN_TILES] = {};
    int unreported = 0;
    wait_for_prior_kernels();
    for (ring_cursor at;; at.advance(args.stages)) {
        barrier_wait(shared_address(&shared.summed[at.stage]), at.parity);
        task task = shared.tasks[at.stage];
        if (task.kind == TASK_NONE) {
            return;
        }
        float2 sums[DOWN_TILES];
        add_partial_sums<Weight>(args, shared, at.stage, task, sums);
        barrier_arrive(shared_address(&shared.drained[at.stage]));
        bool takes_part = (task.tokens >> token & 1) != 0;
        if (task.kind == TASK_ROUTER) {
            uint32_t *scores = &args.counters->scores[token][task.first + row];
            if (takes_part && row < task.rows) {
                publish_score(scores, sums[0].x);
            }
            if (takes_part && row + 1 < task.rows) {
                publish_score(scores + 1, sums[0].y);
            }
        } else if (task.kind == TASK_GATE_UP) {
            if (takes_part) {
                int line = task.slot * MAX_TOKENS + token;
                args.activations[line * args.moe.shape.width + task.first + row / 2] =
                    bf16(pack_bf16(swiglu(sums[0].x, sums[0].y), 0));
            }
            unreported++;
            __syncwarp();
            if (task.last && lane == 0) {
                add_release(&args.counters->tasks_done[task.part], unreported);
            }
            unreported = task.last ? 0 : unreported;
        } else {
            finish_down(args, shared, task, sums, live, totals);
        }
    }
}

DEVICE_INLINE void choose(const few_args &args, shared_memory &shared, uint32_t live) {
    const moe_args &moe = args.moe;
    int lane = threadIdx.x % WARP;
    int token = threadIdx.x / WARP - FIRST_CHOOSER;
    int experts[ENTRIES];
    float biases[ENTRIES];
#pragma unroll
    for (int i = 0; i < ENTRIES; i++) {
        experts[i] = min(i * WARP + lane, moe.shape.experts - 1);
        biases[i] = moe.weights.router_bias[experts[i]];
    }
    wait_for_prior_kernels();
    uint32_t chosen = 0;
    float scores[ENTRIES] = {};
    if ((live >> token & 1) != 0) {
        const volatile uint32_t *published = args.counters->scores[token];
        uint32_t flags = 0;
        for (int polls = 0; !__all_sync(ALL_LANES, flags); count_poll(polls)) {
            flags = SCORE_FLAG;
#pragma unroll
            for (int i = 0; i < ENTRIES; i++) {
                uint32_t word = published[experts[i]];
                flags &= word;
                scores[i] = __uint_as_float(word & ~SCORE_FLAG);
            }
        }
        chosen = choose_experts(moe.shape, scores, biases);
    }
#pragma unroll
    for (int i = 0; i < ENTRIES; i++) {
        uint32_t lanes = __ballot_sync(ALL_LANES, chosen >> i & 1);
        if (lane == 0) {
            shared.chosen[token][i] = lanes;
        }
        shared.at<float>(args.shares_offset)[token * MAX_ROUTED + i * WARP + lane] = scores[i];
    }
    named_sync(CHOICE_BARRIER, (1 + moe.batch.token_count) * WARP);
    for (int i = 0; i < ENTRIES && blockIdx.x == 0 && moe.expert_tokens != nullptr; i++) {
        if ((chosen >> i & 1) != 0) {
            atomicAdd(&moe.expert_tokens[i * WARP + lane], 1);
        }
    }
}

template <typename Weight>
struct loader {
    const few_args &args;
    shared_memory &shared;
    const Weight *gate_up;
    const Weight *down;
    uint32_t live;
    int lane = threadIdx.x % WARP;
    ring_cursor at = {};
    int feature = blockIdx.x * TASK_FEATURES; // The next one, counted through all slots.
    uint32_t part_tasks = 0;                  // Of all blocks. A lane for each part.

    // Each lane brings one row of `matrix`, with its scale. Down also takes the activations.
    template <typename Element>
    DEVICE_INLINE void load(const task &task, const Element *matrix, const float *scales, int row,
                            int depth) {
        int row_bytes = depth * sizeof(Element);
        int line_bytes = task.kind == TASK_DOWN ? depth * sizeof(bf16) : 0;
        uint32_t stage = shared_address(shared.at(at.stage * args.stage_bytes));
        uint32_t filled = shared_address(&shared.filled[at.stage]);
        barrier_wait(shared_address(&shared.drained[at.stage]), at.parity ^ 1);
        if (sizeof(Element) == 1 && lane < task.rows) {
            asm volatile("cp.async.ca.shared.global [%0], [%1], 4;\n"
                         "cp.async.mbarrier.arrive.shared::cta.b64 [%2];" ::"r"(
                             shared_address(&shared.scales[at.stage][lane])),
                         "l"(scales + row), "r"(filled)
                         : "memory");
        }
        __syncwarp();
        if (lane == 0) {
            shared.tasks[at.stage] = task;
            barrier_arrive_expecting(filled,
                                     task.rows * row_bytes + __popc(task.tokens) * line_bytes);
        }
        __syncwarp();
        if (lane < task.rows) {
            bulk_load(stage + lane * pitch(row_bytes), matrix + size_t(row) * depth, row_bytes,
                      filled, EVICT_FIRST);
        }
        if (line_bytes > 0 && (task.tokens >> lane & 1) != 0) {
            bulk_load(stage + args.lines_offset + lane * pitch(line_bytes),
                      args.activations + (task.slot * MAX_TOKENS + lane) * depth, line_bytes,
                      filled);
        }
        at.advance(args.stages);
    }

    DEVICE_INLINE task task_for_slot(task_kind kind, int rows, int first, int slot) {
        const moe_shape &shape = args.moe.shape;
        if (slot < shape.shared_experts) {
            return {kind, rows, first, live, slot, shape.experts + slot};
        }
        int expert = shared.experts[slot];
        bool chose = lane < args.moe.batch.token_count &&
                     (shared.chosen[lane][expert / WARP] >> expert % WARP & 1) != 0;
        return {kind, rows, first, __ballot_sync(ALL_LANES, chose), slot, expert};
    }

    DEVICE_INLINE void load_router() {
        int experts = args.moe.shape.experts;
        int rows = args.router_rows;
        for (int first = blockIdx.x * rows; first < experts; first += gridDim.x * rows) {
            load({TASK_ROUTER, min(rows, experts - first), first, live}, args.moe.weights.router,
                 nullptr, first + lane, args.moe.hidden);
        }
    }

    // A part starts where the one before it ended.
    DEVICE_INLINE void load_gate_up(enum part part, int first_slot, int end_slot) {
        int width = args.moe.shape.width;
        int end = end_slot * width;
        part_tasks = lane == part ? (end_slot - first_slot) * width / TASK_FEATURES : part_tasks;
        for (; feature < end; feature += gridDim.x * TASK_FEATURES) {
            task task = task_for_slot(TASK_GATE_UP, TILE_ROWS, feature % width, feature / width);
            task.part = part;
            task.last = feature + gridDim.x * TASK_FEATURES >= end;
            int row = (2 * task.expert + lane % 2) * width + task.first + lane / 2;
            load(task, gate_up, args.moe.weights.gate_up_fp8.scales, row, args.moe.hidden);
        }
    }

    DEVICE_INLINE int list_experts() {
        int tokens = args.moe.batch.token_count;
        named_sync(CHOICE_BARRIER, (1 + tokens) * WARP);
        uint32_t any = 0;
        for (int token = 0; token < tokens; token++) {
            any |= shared.chosen[token][lane % ENTRIES];
        }
        int slots = args.moe.shape.shared_experts;
#pragma unroll
        for (int i = 0; i < ENTRIES; i++) {
            uint32_t lanes = __shfl_sync(ALL_LANES, any, i);
            if ((lanes >> lane & 1) != 0) {
                shared.experts[slots + __popc(lanes & ((1U << lane) - 1))] = i * WARP + lane;
            }
            slots += __popc(lanes);
        }
        __syncwarp();
        return slots;
    }

    DEVICE_INLINE void await_parts(enum part last) {
        int polls = 0;
        while (lane <= last && load_acquire(&args.counters->tasks_done[lane]) < part_tasks) {
            count_poll(polls);
        }
        __syncwarp();
        asm volatile("fence.proxy.async.global;" ::: "memory");
    }

    DEVICE_INLINE void load_down(int slots, int early_slots) {
        int hidden = args.moe.hidden;
        int rows = args.down_rows;
        for (int first = blockIdx.x * rows; first < hidden; first += gridDim.x * rows) {
            for (int slot = 0; slot < slots; slot++) {
                if (slot == early_slots) {
                    await_parts(PART_LATE);
                }
                task task = task_for_slot(TASK_DOWN, min(rows, hidden - first), first, slot);
                task.last = slot == slots - 1;
                load(task, down, args.moe.weights.down_fp8.scales,
                     task.expert * hidden + first + lane, args.moe.shape.width);
            }
        }
    }

    // While the scores go round, the memory has nothing else to do.
    DEVICE_INLINE void prefetch_shared_down() {
        const moe_shape &shape = args.moe.shape;
        int first = blockIdx.x * args.down_rows;
        if (lane < shape.shared_experts && first < args.moe.hidden) {
            size_t row = (shape.experts + lane) * args.moe.hidden + first;
            int rows = min(args.down_rows, args.moe.hidden - first);
            bulk_prefetch(down + row * shape.width, rows * shape.width * sizeof(Weight));
        }
    }

    // The last block to get here knows that no other will touch the counters again.
    DEVICE_INLINE void clear_counters() {
        counters &counters = *args.counters;
        bool last = lane == 0 && atomicAdd(&counters.blocks_done, 1) == gridDim.x - 1;
        if (!__any_sync(ALL_LANES, last)) {
            return;
        }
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

    DEVICE_INLINE void run() {
        int shared_experts = args.moe.shape.shared_experts;
        load_router();
        load_gate_up(PART_SHARED, 0, shared_experts);
        wait_for_prior_kernels();
        prefetch_shared_down();
        int slots = list_experts();
        int early_slots = max(shared_experts, slots * 2 / 3);
        load_gate_up(PART_EARLY, shared_experts, early_slots);
        load_gate_up(PART_LATE, early_slots, slots);
        await_parts(PART_EARLY);
        load_down(slots, early_slots);
        clear_counters();
        load<bf16>({TASK_NONE}, nullptr, nullptr, 0, 0);
    }
};

template <typename Weight>
__global__ void __maxnreg__(MAX_REGISTERS)
    moe_fused(const __grid_constant__ few_args args, const Weight *gate_up, const Weight *down) {
    extern __shared__ __align__(128) char memory[];
    auto &shared = *reinterpret_cast<shared_memory *>(memory);
    int lane = threadIdx.x % WARP;
    int warp = threadIdx.x / WARP;
    if (threadIdx.x < args.stages) {
        barrier_init(shared_address(&shared.filled[threadIdx.x]), 1);
        barrier_init(shared_address(&shared.summed[threadIdx.x]), MULTIPLIERS * WARP);
        barrier_init(shared_address(&shared.drained[threadIdx.x]), WARP);
        async_fence();
    }
    let_next_kernel_start();
    const batch &batch = args.moe.batch;
    uint32_t live = __ballot_sync(ALL_LANES, lane < batch.token_count && !is_padding(batch, lane));
    __syncthreads();
    if (live == 0) {
        wait_for_prior_kernels();
    } else if (warp < MULTIPLIERS) {
        normalize(args, shared);
        multiply<Weight>(args, shared);
    } else if (warp == LOADER) {
        loader<Weight>{args, shared, gate_up, down, live}.run();
    } else if (warp == FINISHER) {
        finish<Weight>(args, shared, live);
    } else {
        choose(args, shared, live);
    }
}

template <typename Weight>
bool launch_fused(struct queue *queue, const moe_args &moe, const Weight *gate_up,
                  const Weight *down) {
    int tokens = moe.batch.token_count;
    int width = moe.shape.width;
    few_args args = {moe, reinterpret_cast<counters *>(queue->counters),
                     reinterpret_cast<bf16 *>(queue->scratch)};
    int rounds = CEIL_DIV(moe.hidden, queue->sm_count * DOWN_TILES * TILE_ROWS);
    args.down_rows = ROUND_UP(CEIL_DIV(moe.hidden, queue->sm_count * rounds), 2);
    args.lines_offset = MAX(TILE_ROWS * pitch(moe.hidden * sizeof(Weight)),
                            args.down_rows * pitch(width * sizeof(Weight)));
    args.router_rows = MIN(CEIL_DIV(moe.shape.experts, queue->sm_count), TILE_ROWS / 2);
    args.sums_offset = args.lines_offset + tokens * pitch(width * sizeof(bf16));
    args.stage_bytes = args.sums_offset + DOWN_TILES * MULTIPLIERS * 4 * tokens * sizeof(float2);
    args.stage_bytes = ROUND_UP(args.stage_bytes, 128);
    args.stages = MIN(MAX(RING_BYTES / args.lines_offset, 2), MAX_STAGES);
    args.shares_offset = args.stages * args.stage_bytes;
    args.normed_offset = args.shares_offset + tokens * MAX_ROUTED * sizeof(float);
    size_t shared_bytes =
        sizeof(shared_memory) + args.normed_offset + tokens * pitch(moe.hidden * sizeof(bf16));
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
