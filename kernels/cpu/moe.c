// The mixture of experts, one expert at a time over the tokens that chose it. Each token thus sums
// its experts in the order of their numbers, whatever else is in the batch.
#include <stdlib.h>

#include "common/alloc.h"
#include "common/arith.h"
#include "kernels/cpu/fp8.h"
#include "kernels/cpu/matrix.h"
#include "kernels/cpu/moe.h"
#include "kernels/cpu/ops.h"
#include "kernels/cpu/vector.h"

enum {
    GROUP_TOKENS = 192 // Of one expert, at a time: this bounds the working memory.
};

static const float RENORMALIZE_EPSILON = 1e-20F;

// Tokens on their way through one expert.
struct group {
    size_t count;
    int32_t tokens[GROUP_TOKENS];
    float weights[GROUP_TOKENS];
    float *lines;       // [count][hidden]: the inputs, and then the outputs.
    float *gates;       // [count][2 * width]
    float *activations; // [count][width]
};

// Turns `logits` into scores. NaN loses every comparison, and still yields distinct experts.
static void route(const struct moe_args *args, float *logits, struct share *shares) {
    const struct moe_shape *shape = &args->shape;
    const float *bias = args->weights.router_bias;
    for (int32_t e = 0; e < shape->experts; e++) {
        logits[e] = sigmoid(logits[e]);
    }
    const float *scores = logits;
    float total = 0;
    for (int32_t pick = 0; pick < shape->experts_per_token; pick++) {
        int32_t best = 0;
        while (shares[best].chosen) {
            best++;
        }
        for (int32_t e = best + 1; e < shape->experts; e++) {
            if (!shares[e].chosen && scores[e] + bias[e] > scores[best] + bias[best]) {
                best = e;
            }
        }
        shares[best].chosen = true;
        total += scores[best];
        if (args->expert_tokens != NULL) {
            args->expert_tokens[best]++;
        }
    }
    float divisor = shape->renormalize ? total + RENORMALIZE_EPSILON : 1.0F;
    for (int32_t e = 0; e < shape->experts; e++) {
        shares[e].weight = scores[e] / divisor * shape->routed_scale;
    }
    for (int32_t e = shape->experts; e < shape->experts + shape->shared_experts; e++) {
        shares[e] = (struct share){.chosen = true, .weight = 1.0F};
    }
}

struct share *cpu_moe_route(struct queue *queue, const struct moe_args *args, float *normed) {
    size_t tokens = args->batch.token_count;
    size_t hidden = args->hidden;
    for (size_t t = 0; t < tokens; t++) {
        normalize(args->weights.norm, args->residual + t * hidden, hidden, normed + t * hidden);
    }
    size_t routed = args->shape.experts;
    size_t experts = routed + args->shape.shared_experts;
    float *logits = alloc_array(tokens * routed, sizeof *logits);
    matrix_apply(queue, matrix_packed(args->weights.router, routed, args->hidden), normed, tokens,
                 MATRIX_STORE_FLOAT, logits);
    struct share *shares = alloc_array(tokens * experts, sizeof *shares);
    for (int32_t r = 0; r < args->batch.row_count; r++) {
        const struct row *row = &args->batch.rows[r];
        for (int32_t t = row->first_token; t < row->first_token + row->count; t++) {
            route(args, logits + t * routed, shares + t * experts);
        }
    }
    free(logits);
    return shares;
}

// Applies one expert's rows of whichever of the two matrices the weights have.
static void apply_expert(struct queue *queue, const bf16 *wide, struct fp8_matrix fp8,
                         size_t expert, size_t rows, size_t columns, const float *in, size_t lines,
                         float *out) {
    if (wide != NULL) {
        matrix_apply(queue, matrix_packed(wide + expert * rows * columns, rows, columns), in, lines,
                     MATRIX_STORE_FLOAT, out);
    } else if (lines > 0) {
        fp8.values += expert * rows * columns;
        fp8.scales += expert * rows;
        fp8_apply(queue, fp8, rows, columns, in, lines, out);
    }
}

static void run_expert(struct queue *queue, const struct moe_args *args, size_t expert,
                       const float *normed, struct group *group) {
    size_t hidden = args->hidden;
    size_t width = args->shape.width;
    for (size_t i = 0; i < group->count; i++) {
        memcpy(group->lines + i * hidden, normed + group->tokens[i] * hidden,
               hidden * sizeof *normed);
    }
    const struct moe_weights *weights = &args->weights;
    apply_expert(queue, weights->gate_up, weights->gate_up_fp8, expert, 2 * width, hidden,
                 group->lines, group->count, group->gates);
    for (size_t i = 0; i < group->count; i++) {
        const float *gates = group->gates + i * 2 * width;
        for (size_t c = 0; c < width; c++) {
            group->activations[i * width + c] = round_to_bf16(silu(gates[c]) * gates[width + c]);
        }
    }
    apply_expert(queue, weights->down, weights->down_fp8, expert, hidden, width, group->activations,
                 group->count, group->lines);
    for (size_t i = 0; i < group->count; i++) {
        float *residual = args->residual + group->tokens[i] * hidden;
        for (size_t c = 0; c < hidden; c++) {
            residual[c] += group->weights[i] * group->lines[i * hidden + c];
        }
    }
    group->count = 0;
}

void cpu_moe_apply(struct queue *queue, const struct moe_args *args, const float *normed,
                   const struct share *shares) {
    size_t tokens = args->batch.token_count;
    size_t hidden = args->hidden;
    size_t experts = args->shape.experts + args->shape.shared_experts;
    size_t capacity = MIN(tokens, GROUP_TOKENS);
    struct group group = {
        .lines = alloc_array(capacity * hidden, sizeof(float)),
        .gates = alloc_array(capacity * 2 * args->shape.width, sizeof(float)),
        .activations = alloc_array(capacity * args->shape.width, sizeof(float)),
    };
    for (size_t expert = 0; expert < experts; expert++) {
        for (size_t t = 0; t < tokens; t++) {
            struct share share = shares[t * experts + expert];
            if (share.chosen) {
                group.tokens[group.count] = (int32_t)t;
                group.weights[group.count++] = share.weight;
            }
            if (group.count == capacity || t + 1 == tokens) {
                run_expert(queue, args, expert, normed, &group);
            }
        }
    }
    free(group.activations);
    free(group.gates);
    free(group.lines);
}

void cpu_moe(struct queue *queue, const struct moe_args *args) {
    float *normed = alloc_array((size_t)args->batch.token_count * args->hidden, sizeof *normed);
    struct share *shares = cpu_moe_route(queue, args, normed);
    cpu_moe_apply(queue, args, normed, shares);
    free(shares);
    free(normed);
}
