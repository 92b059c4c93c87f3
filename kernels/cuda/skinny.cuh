// Dense products of a few tokens, which are bound by reading the weights.
#pragma once

#include "kernels/cuda/queue.cuh"

constexpr int SKINNY_TOKENS = 8;
constexpr int SKINNY_DEPTH = 4096;

// Needs token_count <= SKINNY_TOKENS and hidden <= SKINNY_DEPTH.
void skinny_project(struct queue *queue, const project_args &args);

// Needs token_count <= SKINNY_TOKENS and an input that is not gated.
void skinny_accumulate(struct queue *queue, const accumulate_args &args);
