// The two halves of the mixture of experts, which ranks run apart.
#pragma once

#include "kernels/ops.h"

struct share {
    bool chosen;
    float weight;
};

// Fills `normed`, and returns [token_count][experts + shared], for free().
struct share *cpu_moe_route(struct queue *queue, const struct moe_args *args, float *normed);

// Adds the chosen experts' weighted outputs to the residual. Of the batch, it reads token_count.
void cpu_moe_apply(struct queue *queue, const struct moe_args *args, const float *normed,
                   const struct share *shares);
