// Sampling by sorting, which checks the GPU's radix search with another algorithm.
#include <stdlib.h>

#include "common/alloc.h"
#include "kernels/cpu/ops.h"
#include "kernels/cpu/queue.h"
#include "kernels/penalties.h"

struct candidate {
    float value;
    int32_t token;
};

static int by_value_descending(const void *left, const void *right) {
    float a = ((const struct candidate *)left)->value;
    float b = ((const struct candidate *)right)->value;
    return (a < b) - (a > b);
}

// The least value that top-k and top-p keep. Tokens that tie with it are kept too.
static float cut_off(struct candidate *candidates, int32_t count, const struct sampling *sampling) {
    qsort(candidates, count, sizeof *candidates, by_value_descending);
    int32_t kept = sampling->top_k > 0 ? MIN(sampling->top_k, count) : count;
    double total = 0;
    for (int32_t i = 0; i < count && candidates[i].value >= candidates[kept - 1].value; i++) {
        total += expf(candidates[i].value);
    }
    double running = 0;
    for (int32_t i = 0; i < kept; i++) {
        running += expf(candidates[i].value);
        if (running >= sampling->top_p * total) {
            return candidates[i].value;
        }
    }
    return candidates[kept - 1].value;
}

static int32_t draw(const float *logits, const struct token_state *states, int32_t vocab,
                    const struct sample_job *job) {
    const struct sampling *sampling = &job->sampling;
    struct candidate *candidates = alloc_array(vocab, sizeof *candidates);
    struct candidate best = {-INFINITY, 0};
    for (int32_t token = 0; token < vocab; token++) {
        candidates[token] =
            (struct candidate){penalized_logit(logits[token], states[token], job), token};
        best = candidates[token].value > best.value ? candidates[token] : best;
    }
    if (sampling->temperature > 0 && isfinite(best.value)) {
        float least = logf(sampling->min_p);
        int32_t count = 0;
        for (int32_t token = 0; token < vocab; token++) {
            float nats = (candidates[token].value - best.value) / sampling->temperature;
            candidates[count] = (struct candidate){nats, token};
            count += nats >= least;
        }
        if (sampling->top_k > 0 || sampling->top_p < 1) {
            least = cut_off(candidates, count, sampling);
        }
        uint64_t noise_seed = seeded_bits(sampling->seed, job->position);
        best.value = -INFINITY;
        for (int32_t i = 0; i < count && candidates[i].value >= least; i++) {
            struct candidate noisy = candidates[i];
            noisy.value += gumbel_noise(seeded_bits(noise_seed, noisy.token));
            best = noisy.value > best.value ? noisy : best;
        }
    }
    free(candidates);
    return best.token;
}

// NaN if any logit is not finite.
static double log_sum_exp(const float *logits, int32_t vocab) {
    float peak = -INFINITY;
    for (int32_t token = 0; token < vocab; token++) {
        if (!isfinite(logits[token])) {
            return NAN;
        }
        peak = MAX(peak, logits[token]);
    }
    double mass = 0;
    for (int32_t token = 0; token < vocab; token++) {
        mass += expf(logits[token] - peak);
    }
    return peak + log(mass);
}

static void list_likeliest(const float *logits, int32_t vocab, int32_t count, int32_t *tokens) {
    for (int32_t token = 0; token < vocab; token++) {
        int32_t place = MIN(token, count);
        for (; place > 0 && logits[tokens[place - 1]] < logits[token]; place--) {
            if (place < count) {
                tokens[place] = tokens[place - 1];
            }
        }
        if (place < count) {
            tokens[place] = token;
        }
    }
}

static void sample_task(const void *context, size_t index) {
    const struct sample_args *args = context;
    const struct sample_job *job = &args->jobs[index];
    if (job->lane == PADDING_JOB) {
        return;
    }
    const float *logits = args->logits + index * args->vocab;
    struct sample_result *result = &args->results[index];
    double log_total = log_sum_exp(logits, args->vocab);
    result->finite = !isnan(log_total);
    result->token = job->token;
    if (job->lane != SCORE_ONLY) {
        struct token_state *states = args->token_states + (size_t)job->lane * args->vocab;
        result->token = draw(logits, states, args->vocab, job);
        states[result->token].marks++;
        args->lane_tokens[job->lane] = result->token;
    }
    result->logprob = (float)(logits[result->token] - log_total);
    list_likeliest(logits, args->vocab, job->top_count, result->top_tokens);
    for (int32_t place = 0; place < job->top_count; place++) {
        result->top_logprobs[place] = (float)(logits[result->top_tokens[place]] - log_total);
    }
}

void cpu_sample(struct queue *queue, const struct sample_args *args) {
    cpu_parallel(queue, args->job_count, sample_task, args);
}
