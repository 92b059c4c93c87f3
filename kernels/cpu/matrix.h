// Products of float lines with bf16 matrices, summed in float. The order of each sum depends only
// on its length, which is what makes results independent of batching.
#pragma once

#include "kernels/cpu/queue.h"
#include "kernels/ops/linear.h"

struct matrix {
    const bf16 *data;
    size_t rows;
    size_t columns; // A multiple of 16.
    size_t stride;  // From one row to the next.
};

static inline struct matrix matrix_packed(const bf16 *data, size_t rows, size_t columns) {
    return (struct matrix){.data = data, .rows = rows, .columns = columns, .stride = columns};
}

// out[lines][rows] = in[lines][columns] . transpose(matrix), on this thread.
void matrix_dot(struct matrix matrix, const float *in, size_t lines, float *out);

// out[lines][columns] += in[lines][rows] . matrix, on this thread.
void matrix_mix(struct matrix matrix, const float *in, size_t lines, float *out);

enum matrix_output {
    MATRIX_STORE_FLOAT,
    MATRIX_STORE_BF16,
    MATRIX_ADD_FLOAT,
};

// matrix_dot on all of the queue's threads.
void matrix_apply(struct queue *queue, struct matrix matrix, const float *in, size_t lines,
                  enum matrix_output output, void *out);
