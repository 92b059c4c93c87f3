// Dense products of a few tokens, which are bound by reading the weights. The kernels are compiled
// for the published model's widths, and each call returns false for work that it does not take.
#pragma once

#include "kernels/cuda/queue.cuh"

bool skinny_project(struct queue *queue, const project_args &args);

// The input must not be gated.
bool skinny_accumulate(struct queue *queue, const accumulate_args &args);
