// FP8 numbers, and products with matrices of them.
#pragma once

#include "kernels/cpu/queue.h"
#include "kernels/ops/quantize.h"

// Rounds to the nearest finite value, ties to even. NaN becomes 0.
uint8_t fp8_from_float(float value);

// Exact. `count` is a multiple of 16.
void fp8_widen(const uint8_t *in, size_t count, bf16 *out);

// out[lines][rows] = in[lines][columns] . transpose(matrix), on all of the queue's threads. Columns
// are a multiple of 16.
void fp8_apply(struct queue *queue, struct fp8_matrix matrix, size_t rows, size_t columns,
               const float *in, size_t lines, float *out);
