// Products with FP8 matrices.
#pragma once

#include "kernels/cpu/queue.h"
#include "kernels/ops/quantize.h"

// out[lines][rows] = in[lines][columns] . transpose(matrix), on all of the queue's threads. Columns
// are a multiple of 16.
void fp8_apply(struct queue *queue, struct fp8_matrix matrix, size_t rows, size_t columns,
               const float *in, size_t lines, float *out);
