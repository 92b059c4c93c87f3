// Sampling, with a cluster of 8 blocks for each job.
//
// Memory: a block keeps its eighth of the penalised logits in shared memory. Each thread reads back
// only what it wrote.
//
// Nothing is sorted. Top-k and top-p find their cut-off by a radix search over each token's
// distance below the best, with integer histograms, so the result does not depend on timing. The
// draw is the largest of logit + Gumbel noise among the tokens inside the cut-off.
//
// Barriers: one cluster barrier for each reduction and each radix pass; the buffers that other
// blocks touch alternate, so one is enough.
#include <cooperative_groups.h>

#include "kernels/cuda/ops.cuh"
#include "kernels/cuda/ptx.cuh"
#include "kernels/penalties.h"

namespace cg = cooperative_groups;

constexpr int BLOCKS = 8;
constexpr int THREADS = 1024;
constexpr int LOADS = 10;
constexpr int RADIX_BITS = 8;
constexpr int BINS = 1 << RADIX_BITS;
constexpr float STEPS_PER_NAT = 0x1p27F; // Distances saturate at 32, a ratio of 1e-14.
constexpr float WHOLE_MASS = 0x1p31F;
constexpr uint32_t FARTHEST = 0xffffffff;

using ranked = unsigned long long; // Orders by value, and then by lower token.

DEVICE_INLINE ranked rank(float value, int token) {
    uint32_t bits = __float_as_uint(value + 0.0F); // Turns -0 into 0.
    bits ^= bits >> 31 ? 0xffffffff : 0x80000000;
    return ranked(bits) << 32 | ~uint32_t(token);
}

DEVICE_INLINE float ranked_value(ranked key) {
    uint32_t bits = key >> 32;
    return __uint_as_float(bits ^ (bits >> 31 ? 0x80000000 : 0xffffffff));
}

DEVICE_INLINE int ranked_token(ranked key) {
    return int(~uint32_t(key));
}

struct team_shared {
    ranked warp_values[THREADS / WARP];
    ranked block_values[2][BLOCKS];
    uint32_t histograms[2][BINS];
    uint32_t totals[BINS];
    uint32_t chosen_bin;
    uint32_t weight_before;
};

// The threads of one job. All of them make each call.
struct team {
    team_shared &shared;
    int first_token;
    int share;
    int reductions = 0;

    template <typename Visit>
    DEVICE_INLINE void each(Visit visit) const {
#pragma unroll LOADS
        for (int i = threadIdx.x; i < share; i += THREADS) {
            visit(i, first_token + i);
        }
    }

    template <typename T, typename Join>
    DEVICE_INLINE T reduce(T value, Join join) {
        auto across_warp = [&](T own) {
            for (int distance = WARP / 2; distance > 0; distance /= 2) {
                own = join(own, __shfl_xor_sync(ALL_LANES, own, distance));
            }
            return own;
        };
        cg::cluster_group cluster = cg::this_cluster();
        T *warp_values = reinterpret_cast<T *>(shared.warp_values);
        T *block_values = reinterpret_cast<T *>(shared.block_values[reductions++ % 2]);
        value = across_warp(value);
        if (threadIdx.x % WARP == 0) {
            warp_values[threadIdx.x / WARP] = value;
        }
        __syncthreads();
        if (threadIdx.x < WARP) {
            value = across_warp(warp_values[threadIdx.x]);
            if (threadIdx.x < BLOCKS) {
                cluster.map_shared_rank(block_values, threadIdx.x)[cluster.block_rank()] = value;
            }
        }
        cluster.sync();
        value = block_values[0];
        for (int block = 1; block < BLOCKS; block++) {
            value = join(value, block_values[block]);
        }
        return value;
    }

    DEVICE_INLINE ranked best(ranked value) {
        return reduce(value, [](ranked a, ranked b) { return max(a, b); });
    }

    DEVICE_INLINE float sum(float value) {
        return reduce(value, [](float a, float b) { return a + b; });
    }

    // Finds the first bin at which the running total reaches `wanted`, or else the last.
    DEVICE_INLINE void choose_bin(uint32_t *histogram, uint32_t wanted) {
        cg::cluster_group cluster = cg::this_cluster();
        cluster.sync();
        if (threadIdx.x < BINS) {
            uint32_t total = 0;
            for (int block = 0; block < BLOCKS; block++) {
                total += cluster.map_shared_rank(histogram, block)[threadIdx.x];
            }
            shared.totals[threadIdx.x] = total;
        }
        __syncthreads();
        if (threadIdx.x < WARP) {
            constexpr int LANE_BINS = BINS / WARP;
            const uint32_t *totals = shared.totals + threadIdx.x * LANE_BINS;
            uint32_t own = 0;
            for (int i = 0; i < LANE_BINS; i++) {
                own += totals[i];
            }
            uint32_t running = own;
            for (int distance = 1; distance < WARP; distance *= 2) {
                uint32_t earlier = __shfl_up_sync(ALL_LANES, running, distance);
                running += threadIdx.x >= distance ? earlier : 0;
            }
            running -= own;
            for (int i = 0; i < LANE_BINS; i++) {
                int bin = threadIdx.x * LANE_BINS + i;
                if (running < wanted && (running + totals[i] >= wanted || bin == BINS - 1)) {
                    shared.chosen_bin = bin;
                    shared.weight_before = running;
                }
                running += totals[i];
            }
        }
        __syncthreads();
    }
};

DEVICE_INLINE uint32_t distance_of(float nats) {
    return __float2uint_rz(-nats * STEPS_PER_NAT);
}

// The least distance within which the tokens weigh `wanted` or more; never past `limit`.
template <typename Weigh>
DEVICE_INLINE uint32_t cut_off(team &team, const float *nats, uint32_t limit, uint32_t wanted,
                               Weigh weigh) {
    uint32_t prefix = 0;
    for (int shift = 32 - RADIX_BITS; shift >= 0; shift -= RADIX_BITS) {
        uint32_t *histogram = team.shared.histograms[shift / RADIX_BITS % 2];
        if (threadIdx.x < BINS) {
            histogram[threadIdx.x] = 0;
        }
        __syncthreads();
        team.each([&](int i, int) {
            uint32_t distance = distance_of(nats[i]);
            if (distance <= limit && distance != FARTHEST &&
                distance >> shift >> RADIX_BITS == prefix) {
                atomicAdd(&histogram[(distance >> shift) % BINS], weigh(nats[i]));
            }
        });
        team.choose_bin(histogram, wanted);
        prefix = prefix << RADIX_BITS | team.shared.chosen_bin;
        wanted -= team.shared.weight_before;
    }
    return min(prefix, limit);
}

// `nats` arrives as penalised logits, and becomes log-probabilities relative to the best token.
DEVICE_INLINE int draw(team &team, float *nats, float best_logit, const sample_job &job) {
    const sampling &sampling = job.sampling;
    float coldness = fminf(1 / sampling.temperature, FLT_MAX);
    team.each([&](int i, int) { nats[i] = (nats[i] - best_logit) * coldness; });
    uint32_t limit = sampling.min_p > 0 ? distance_of(logf(sampling.min_p)) : FARTHEST;
    if (sampling.top_k > 0) {
        limit = cut_off(team, nats, limit, sampling.top_k, [](float) { return 1U; });
    }
    if (sampling.top_p < 1) {
        float mass = 0;
        team.each([&](int i, int) { mass += distance_of(nats[i]) <= limit ? __expf(nats[i]) : 0; });
        float scale = WHOLE_MASS / team.sum(mass);
        uint32_t wanted = max(1U, __float2uint_rz(sampling.top_p * WHOLE_MASS));
        limit = cut_off(team, nats, limit, wanted,
                        [=](float value) { return __float2uint_rn(__expf(value) * scale); });
    }
    uint64_t noise_seed = seeded_bits(sampling.seed, job.position);
    ranked winner = 0;
    team.each([&](int i, int token) {
        if (distance_of(nats[i]) <= limit) {
            winner =
                max(winner, rank(nats[i] + gumbel_noise(seeded_bits(noise_seed, token)), token));
        }
    });
    return ranked_token(team.best(winner));
}

static __global__ void __launch_bounds__(THREADS) sample_kernel(sample_args args) {
    extern __shared__ float penalized[];
    __shared__ team_shared shared;
    cg::cluster_group cluster = cg::this_cluster();
    int index = blockIdx.x / BLOCKS;
    int share = args.vocab / BLOCKS;
    team team = {shared, int(cluster.block_rank()) * share, share};
    bool leads = cluster.thread_rank() == 0;
    cluster.sync(); // A block must be running before another writes to it.
    const sample_job job = args.jobs[index];
    const float *logits = args.logits + size_t(index) * args.vocab;
    token_state *states = args.token_states + size_t(max(job.lane, 0)) * args.vocab;
    sample_result &result = args.results[index];
    if (threadIdx.x == 0 && job.lane >= 0) {
        bulk_prefetch(states + team.first_token, share * sizeof *states);
    }
    wait_for_prior_kernels();
    if (job.lane == PADDING_JOB) {
        return;
    }

    ranked likeliest = 0;
    ranked favourite = 0;
    // Loads go ahead of the branches in the penalties, which would otherwise serialise them.
    for (int first = threadIdx.x; first < share; first += LOADS * THREADS) {
        float raw[LOADS];
        token_state known[LOADS];
#pragma unroll
        for (int k = 0; k < LOADS; k++) {
            int token = team.first_token + min(first + k * THREADS, share - 1);
            raw[k] = logits[token];
            known[k] = job.lane >= 0 ? states[token] : token_state{};
        }
#pragma unroll
        for (int k = 0; k < LOADS; k++) {
            int i = first + k * THREADS;
            if (i < share) {
                penalized[i] = penalized_logit(raw[k], known[k], &job);
                likeliest = max(likeliest, rank(raw[k], team.first_token + i));
                favourite = max(favourite, rank(penalized[i], team.first_token + i));
            }
        }
    }
    likeliest = team.best(likeliest);
    float peak = ranked_value(likeliest);
    float mass = 0;
    // The product is NaN for an infinite logit, which the exponential alone would hide.
    team.each([&](int, int token) { mass += __expf(logits[token] - peak) + 0 * logits[token]; });
    float log_mass = logf(team.sum(mass));
    bool finite = isfinite(log_mass);

    int token = job.token;
    if (job.lane != SCORE_ONLY) {
        favourite = team.best(favourite);
        float best_logit = ranked_value(favourite);
        bool draws = finite && job.sampling.temperature > 0 && isfinite(best_logit);
        token = draws ? draw(team, penalized, best_logit, job) : ranked_token(favourite);
    }
    if (leads) {
        result.token = token;
        result.finite = finite;
        result.logprob = logits[token] - peak - log_mass;
        if (job.lane != SCORE_ONLY) {
            atomicAdd(&states[token].marks, 1);
            args.lane_tokens[job.lane] = token;
        }
    }
    for (int place = 0; place < job.top_count; place++) {
        if (leads) {
            result.top_tokens[place] = ranked_token(likeliest);
            result.top_logprobs[place] = ranked_value(likeliest) - peak - log_mass;
        }
        ranked next = 0;
        team.each([&](int, int other) {
            ranked key = rank(logits[other], other);
            next = key < likeliest ? max(next, key) : next;
        });
        likeliest = team.best(next);
    }
}

void cuda_sample(struct queue *queue, const struct sample_args *args) {
    size_t shared_bytes = args->vocab / BLOCKS * sizeof(float);
    launch(queue, sample_kernel, {args->job_count * BLOCKS, THREADS, shared_bytes, BLOCKS}, *args);
}
