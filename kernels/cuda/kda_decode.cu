// KDA's decode step, each batch in one kernel. kda_step.cuh has the arithmetic.
//
// A small batch is bound by latency. Four blocks share a head, and load the weights and the state
// while the projection before it still runs. Only the output's sum of squares crosses between them,
// as mail: a cluster would start later.
//
// A large batch is bound by memory. A block keeps one head's weights and takes it through many
// rows, while the copy engine brings the next rows' states into shared memory. Multiprocessors get
// unequal shares of the memory, so after its first three rows a block draws its head's tickets.
// A short stream of rows is fastest with two states on their way, and a long one with just one.
#include "kernels/cuda/kda_step.cuh"
#include "kernels/cuda/mail.cuh"

namespace kda {
namespace {

constexpr int SPREAD = 4; // Blocks to a head.
constexpr int SPREAD_BLOCKS_PER_SM = 2;
constexpr int STAGES = 2;
constexpr int LONG_STREAM_ROWS = 32; // For each block.

// A block's, with a line of the cache to itself.
struct alignas(128) inbox {
    uint32_t squares[SPREAD];
};

struct batch_memory {
    float states[STAGES][DIM * DIM];
    step_memory<1> step;
    uint64_t loaded[STAGES];
    int32_t later_token;
};

template <typename T>
DEVICE_INLINE T &block_memory() {
    extern __shared__ __align__(128) char memory[];
    return *reinterpret_cast<T *>(memory);
}

DEVICE_INLINE int source_slot(const row &row) {
    return row.count > 0 ? row.slot_in : NO_SLOT;
}

// For one warp. Returns the sum over the head's blocks, and leaves this one's inbox empty.
DEVICE_INLINE float collect_squares(inbox &own) {
    uint2 mail[SPREAD / 2];
    collect(reinterpret_cast<const uint2 *>(own.squares), sizeof(uint2), mail);
    if (threadIdx.x < SPREAD) {
        own.squares[threadIdx.x] = 0;
    }
    float2 low = as_floats(mail[0]);
    float2 high = as_floats(mail[1]);
    return (low.x + low.y) + (high.x + high.y);
}

__global__ void __launch_bounds__(STEP_THREADS, SPREAD_BLOCKS_PER_SM)
    kda_decode_spread(const __grid_constant__ kda_args args, inbox *inboxes) {
    let_next_kernel_start();
    auto &shared = block_memory<step_memory<SPREAD>>();
    row row = args.batch.rows[blockIdx.y];
    head_step<SPREAD>::fetch_weights(args, shared);
    head_step<SPREAD> step = {args, shared};
    inbox *own = &inboxes[blockIdx.y * gridDim.x + blockIdx.x];
    int slot = source_slot(row);
    step_inputs in;
    step.load_window(slot, in);
    const float4 *from = step.own_part(slot_matrix(args, slot, step.head));
#pragma unroll
    for (int i = 0; i < COUNT_OF(step.state); i++) {
        step.state[i] = slot == NO_SLOT ? float4{} : __ldcs(from + i * DIM / 4);
    }
    const bf16 *line = projected_line(args, blockIdx.y);
    float4 *to = step.own_part(slot_matrix(args, row.slot_out, step.head));
    bf16 *head_result = head_out(args, blockIdx.y, step.head);
    wait_for_copies();
    wait_for_prior_kernels();
    if (row.count == 0) {
        return;
    }

    step.load_line(line, in);
    step.prepare(in);
    __syncthreads();
    float overlap = step.read();
    __syncthreads();
    float4 change = step.change();
    float4 out = {};
    if (step.warp == 0) {
        float squares = step.make_output(change, overlap, out);
        if (step.lane < SPREAD) {
            post(&own[step.lane - step.rank].squares[step.rank], stamped(squares));
        }
    }
    step.write(change, to);
    if (step.warp == 0) {
        step.store_output(head_result, out, collect_squares(*own));
    }
    if (step.rank == 0) {
        __syncthreads(); // Once their mail has come, all blocks have read the old history.
        step.store_window(row.slot_out, in);
    }
}

// The rows that one block takes, in turns.
struct row_stream {
    const kda_args &args;
    batch_memory &shared;

    // Padding after the last.
    DEVICE_INLINE row at(int token) const {
        return token < args.batch.decode_rows ? args.batch.rows[token] : row{.first_token = token};
    }

    // The stage's barrier completes whether or not there is a state to load.
    DEVICE_INLINE void fetch_state(int turn, const row &row) const {
        uint32_t loaded = shared_address(&shared.loaded[turn % STAGES]);
        if (source_slot(row) == NO_SLOT) {
            barrier_arrive(loaded);
            return;
        }
        barrier_arrive_expecting(loaded, KDA_MATRIX_BYTES(1));
        // Kept in L2 until the new state replaces it, which is 6% faster.
        bulk_load(shared_address(shared.states[turn % STAGES]),
                  slot_matrix(args, row.slot_in, blockIdx.x), KDA_MATRIX_BYTES(1), loaded,
                  EVICT_LAST);
    }

    DEVICE_INLINE void take_state(int turn, const row &row, head_step<1> &step) const {
        barrier_wait(shared_address(&shared.loaded[turn % STAGES]), turn / STAGES % 2);
        const float4 *from = step.own_part(shared.states[turn % STAGES]);
#pragma unroll
        for (int i = 0; i < COUNT_OF(step.state); i++) {
            step.state[i] = source_slot(row) == NO_SLOT ? float4{} : from[i * DIM / 4];
        }
    }

    DEVICE_INLINE void load_inputs(const row &row, const head_step<1> &step,
                                   step_inputs &in) const {
        if (row.count > 0) {
            step.load_window(row.slot_in, in);
            step.load_line(projected_line(args, row.first_token), in);
        }
    }
};

__global__ void __launch_bounds__(STEP_THREADS, 1)
    kda_decode_batch(const __grid_constant__ kda_args args, uint32_t *tickets) {
    let_next_kernel_start();
    auto &shared = block_memory<batch_memory>();
    row_stream rows = {args, shared};
    row current = rows.at(blockIdx.y);
    row next = rows.at(blockIdx.y + gridDim.y);
    head_step<1>::fetch_weights(args, shared.step);
    if (threadIdx.x == 0) {
        for (uint64_t &loaded : shared.loaded) {
            barrier_init(shared_address(&loaded), 1);
        }
        async_fence();
        rows.fetch_state(0, current);
        rows.fetch_state(1, next);
    }
    head_step<1> step = {args, shared.step};
    wait_for_copies();
    wait_for_prior_kernels();
    step_inputs in = {};
    rows.load_inputs(current, step, in);
    bool long_stream = args.batch.decode_rows >= LONG_STREAM_ROWS * gridDim.y;
    int ticket = int(blockIdx.y) - int(gridDim.y); // As if drawn for the third row.
    for (int turn = 0; current.first_token < args.batch.decode_rows; turn++) {
        if (threadIdx.x == STEP_THREADS - 1) {
            shared.later_token = (STAGES + 1) * gridDim.y + ticket;
            // Each row draws one, so the last leaves the counter at zero.
            ticket = atomicInc(&tickets[blockIdx.x], args.batch.decode_rows - 1);
        }
        __syncthreads();
        row later = rows.at(shared.later_token);
        step.prepare(in);
        if (current.count > 0) {
            step.store_window(current.slot_out, in);
        }
        rows.load_inputs(next, step, in);
        rows.take_state(turn, current, step);
        __syncthreads();
        float overlap = step.read();
        __syncthreads();
        if (threadIdx.x == WARP && long_stream && turn > 0) {
            rows.fetch_state(turn + 1, next);
        }
        if (current.count > 0) {
            float4 change = step.change();
            step.write(change, step.own_part(slot_matrix(args, current.slot_out, step.head)));
            if (step.warp == 0) {
                float4 out;
                float squares = step.make_output(change, overlap, out);
                step.store_output(head_out(args, current.first_token, step.head), out, squares);
            }
        }
        // After the stores, which would otherwise wait behind it.
        if (threadIdx.x == WARP && !long_stream) {
            rows.fetch_state(turn + STAGES, later);
        }
        current = next;
        next = later;
    }
}

} // namespace

void decode(struct queue *queue, const kda_args &args) {
    unsigned heads = args.heads;
    unsigned rows = args.batch.decode_rows;
    unsigned sm_count = queue->sm_count;
    if (rows * heads * SPREAD <= sm_count) { // Only so many fit beside the projection.
        launch(queue, kda_decode_spread,
               {{heads * SPREAD, rows}, STEP_THREADS, sizeof(step_memory<SPREAD>)}, args,
               reinterpret_cast<inbox *>(queue->counters));
    } else {
        unsigned blocks_per_head = MIN(rows, MAX(sm_count / heads, 1));
        launch(queue, kda_decode_batch,
               {{heads, blocks_per_head}, STEP_THREADS, sizeof(batch_memory)}, args,
               queue->counters);
    }
}

} // namespace kda
