// Merges each row's partial results and expands the averaged latent into a head's values.
//
// A cluster of four blocks serves one head, eight rows at a time. Each block merges a quarter of
// the latent columns, with eight teams of 16 threads that share out the rows or, when there are
// fewer, a row's partials. It sends its quarter to all four, so that no block reads more than a
// quarter of the partials. Each then makes a quarter of the values, a warp eight of them, from
// weights that it holds in registers.
//
// Barriers. The quarters arrive on `latents_ready`. The cluster's barrier says that every block is
// ready to receive.
#include "kernels/cuda/mla_absorbed.cuh"

namespace {

constexpr int CLUSTER = 4;
constexpr int QUARTER = MLA_LATENT_DIM / CLUSTER;
constexpr int TEAM = QUARTER / PIECE;
constexpr int TEAMS = WARPGROUP / TEAM;
constexpr int LOADS = 9; // In flight for each thread: a single 4K row takes one round.
constexpr int SPANS = MLA_LATENT_DIM / 32; // Four lanes' pieces: two products deep.
constexpr int MAX_ROW_BLOCKS = 3;          // More would not be resident together.
constexpr int BANK_PADDING = 32;

struct shared_memory {
    alignas(16) bf16 latents[TEAMS][MLA_LATENT_DIM + BANK_PADDING];
    alignas(16) float sums[TEAMS][QUARTER];
    float2 softmax[TEAMS];
    uint64_t latents_ready;
    struct split split;
};

struct merged {
    float sums[PIECE] = {};
    float maximum = -FLT_MAX;
    float total = 0;

    DEVICE_INLINE void raise_to(float score) {
        score = fmaxf(score, maximum);
        float shrink = exp2_fast(maximum - score);
        maximum = score;
        total *= shrink;
#pragma unroll
        for (float &sum : sums) {
            sum *= shrink;
        }
    }

    DEVICE_INLINE void add(const float (&values)[PIECE], float2 softmax) {
        float weight = exp2_fast(softmax.x - maximum);
        total += weight * softmax.y;
#pragma unroll
        for (int i = 0; i < PIECE; i++) {
            sums[i] += weight * values[i];
        }
    }
};

// The slots from `first` up to `end`, `stride` apart.
struct slots {
    int first;
    int end;
    int stride;
};

DEVICE_INLINE slots team_slots(const split &split, int share, int first_row, int rows) {
    int row_teams = TEAMS >> (32 - __clz(rows - 1));
    int team = threadIdx.x / TEAM;
    int row = first_row + team / row_teams;
    if (row >= first_row + rows || split.start[row] == split.start[row + 1]) {
        return {0, 0, row_teams};
    }
    return {row + (split.start[row] + 1) / share + team % row_teams,
            row + (split.start[row + 1] - 1) / share + 1, row_teams};
}

DEVICE_INLINE void merge_partials(shared_memory &shared, const absorbed_work &work, slots slots) {
    int head = blockIdx.x / CLUSTER;
    int member = threadIdx.x % TEAM;
    const bf16 *partials = work.partials + blockIdx.x % CLUSTER * QUARTER + member * PIECE;
    merged own;
    for (int first = slots.first; first < slots.end; first += LOADS * slots.stride) {
        uint4 pieces[LOADS];
        float2 softmax[LOADS];
        float maximum = -FLT_MAX;
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            int slot = first + i * slots.stride;
            int result = slot * work.padded_heads + head;
            bool present = slot < slots.end;
            softmax[i] = present ? __ldcg(work.softmax + result) : float2{-FLT_MAX, 0};
            pieces[i] = present ? load_piece(partials + size_t(result) * MLA_LATENT_DIM) : uint4{};
            maximum = fmaxf(maximum, softmax[i].x);
        }
        own.raise_to(maximum);
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            float values[PIECE];
            unpack_piece(values, pieces[i]);
            own.add(values, softmax[i]);
        }
    }
    // This undoes the order of mla_decode.cu: sums[16m + i] is latent column 64m + 16 rank + i.
#pragma unroll
    for (int i = 0; i < PIECE; i++) {
        shared.sums[threadIdx.x / TEAM][(member / 8 * PIECE + i) * 8 + member % 8] = own.sums[i];
    }
    if (member == 0) {
        shared.softmax[threadIdx.x / TEAM] = {own.maximum, own.total};
    }
}

// Team i finishes row i.
DEVICE_INLINE void send_quarter(shared_memory &shared, int rows, int row_teams) {
    int row = threadIdx.x / TEAM;
    int member = threadIdx.x % TEAM;
    if (row >= rows) {
        return;
    }
    merged whole;
#pragma unroll
    for (int i = 0; i < TEAMS; i++) {
        whole.maximum = fmaxf(whole.maximum, shared.softmax[row * row_teams + i % row_teams].x);
    }
#pragma unroll
    for (int i = 0; i < TEAMS; i++) {
        if (i < row_teams) {
            int team = row * row_teams + i;
            const float4 *from = reinterpret_cast<float4 *>(shared.sums[team] + member * PIECE);
            whole.add({from[0].x, from[0].y, from[0].z, from[0].w, from[1].x, from[1].y, from[1].z,
                       from[1].w},
                      shared.softmax[team]);
        }
    }
    float inverse = whole.total == 0 ? 0 : __fdividef(1, whole.total); // Padding has no weight.
#pragma unroll
    for (float &sum : whole.sums) {
        sum *= inverse;
    }
    uint4 piece = pack_piece(whole.sums);
    int column = member / 2 * PANEL + blockIdx.x % CLUSTER * 16 + member % 2 * PIECE;
#pragma unroll
    for (int rank = 0; rank < CLUSTER; rank++) {
        asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
                     " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
                         peer_address(shared_address(&shared.latents[row][column]), rank)),
                     "r"(piece.x), "r"(piece.y), "r"(piece.z), "r"(piece.w),
                     "r"(peer_address(shared_address(&shared.latents_ready), rank))
                     : "memory");
    }
}

// Lane 4g + t returns values 2t and 2t + 1 of row g.
DEVICE_INLINE uint32_t expand_values(const shared_memory &shared, const uint4 (&weights)[SPANS]) {
    constexpr int CHAINS = 4;
    int lane = threadIdx.x % WARP;
    const uint4 *latent = reinterpret_cast<const uint4 *>(shared.latents[lane / 4]) + lane % 4;
    float sums[CHAINS][4] = {};
#pragma unroll
    for (int span = 0; span < SPANS; span++) {
        uint4 piece = latent[span * 4];
        mma(sums[span * 2 % CHAINS], {piece.x, 0, piece.y, 0}, weights[span].x, weights[span].y);
        mma(sums[span * 2 % CHAINS + 1], {piece.z, 0, piece.w, 0}, weights[span].z,
            weights[span].w);
    }
    return pack_bf16(sums[0][0] + sums[1][0] + sums[2][0] + sums[3][0],
                     sums[0][1] + sums[1][1] + sums[2][1] + sums[3][1]);
}

__global__ __launch_bounds__(WARPGROUP,
                             MAX_ROW_BLOCKS) void mla_combine_kernel(mla_args args,
                                                                     absorbed_work work) {
    __shared__ shared_memory shared;
    let_next_kernel_start();
    uint32_t latents_ready = shared_address(&shared.latents_ready);
    if (threadIdx.x == 0) {
        barrier_init(latents_ready, 1);
    }
    cluster_arrive();

    int lane = threadIdx.x % WARP;
    int head = blockIdx.x / CLUSTER;
    int first_value = blockIdx.x % CLUSTER * (MLA_VALUE_DIM / CLUSTER) + threadIdx.x / WARP * 8;
    size_t line = head * MLA_EXPANDED_DIM + MLA_HEAD_KEY_DIM + first_value + lane / 4;
    uint4 weights[SPANS];
#pragma unroll
    for (int span = 0; span < SPANS; span++) {
        int column = span * 32 + lane % 4 * PIECE;
        weights[span] = load_piece(args.weights.expand + line * MLA_LATENT_DIM + column);
    }
    int share = split_rows(shared.split, args.batch, work.blocks);

    int row_count = args.batch.row_count;
    int stride = gridDim.y * TEAMS;
    for (int first = blockIdx.y * TEAMS, phase = 0; first < row_count;
         first += stride, phase ^= 1) {
        int rows = min(row_count - first, TEAMS);
        slots own = team_slots(shared.split, share, first, rows);
        cluster_wait();
        if (threadIdx.x == 0) {
            barrier_arrive_expecting(latents_ready, rows * MLA_LATENT_DIM * sizeof(bf16));
        }
        wait_for_prior_kernels();
        merge_partials(shared, work, own);
        __syncthreads();
        send_quarter(shared, rows, own.stride);
        barrier_wait(latents_ready, phase);
        uint32_t pair = expand_values(shared, weights);
        if (first + stride < row_count) {
            cluster_arrive();
        }
        if (lane / 4 < rows) {
            bf16 *out = args.out + (size_t(first + lane / 4) * args.heads + head) * MLA_VALUE_DIM;
            reinterpret_cast<uint32_t *>(out + first_value)[lane % 4] = pair;
        }
    }
}

} // namespace

void mla_combine(struct queue *queue, const mla_args &args, const absorbed_work &work) {
    dim3 grid(args.heads * CLUSTER, MIN(CEIL_DIV(args.batch.row_count, TEAMS), MAX_ROW_BLOCKS));
    launch(queue, mla_combine_kernel, {grid, WARPGROUP, 0, CLUSTER}, args, work);
}
