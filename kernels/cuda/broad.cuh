// The dense product of a long prompt's tokens.
#pragma once

#include "kernels/cuda/queue.cuh"

// Leaves it to cuBLASLt if the kernel's tiles would not keep the card busy.
void broad_product(struct queue *queue, const dense_product &product);
