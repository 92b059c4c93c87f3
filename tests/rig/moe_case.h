// Seeded mixture-of-experts blocks, and a float64 computation of them from the model's definition.
#pragma once

#include "tests/rig/rig.h"

// Rounding the activations and each expert's output to bf16 gives about half of this.
#define MOE_ERROR_BOUND 5e-3

// Every expert is about equally likely, and an expert's output has about the size of its input.
struct moe_weights moe_case_weights(struct rig *rig, uint64_t seed, int32_t hidden,
                                    struct moe_shape shape);
// Replaces the experts of `args` with their FP8 form.
void moe_case_quantize(struct rig *rig, struct moe_args *args);

struct moe_judge; // Owned by the rig.
struct moe_judge *moe_judge_open(struct rig *rig, const struct moe_args *args);

// Whether the last expert chosen leads the next one by so little that either choice is right.
bool moe_judge_near_tie(struct moe_judge *judge, const float *before);

// The relative error of what the block added to a token. In a near tie, that of the closer choice.
double moe_judge_error(struct moe_judge *judge, const float *before, const float *after);
