// FP8 weights: making them, and products that widen a few rows at a time, within the cache.
#include "kernels/cpu/fp8.h"

#include <stdlib.h>

#include "common/alloc.h"
#include "common/arith.h"
#include "kernels/cpu/matrix.h"
#include "kernels/cpu/ops.h"
#include "kernels/cpu/vector.h"

enum {
    BLOCK_ROWS = 32,
    RUN = 16, // Values that are widened together.
};

typedef int8_t narrow_run __attribute__((vector_size(RUN), aligned(1), may_alias));
typedef int16_t wide_run __attribute__((vector_size(RUN * sizeof(bf16)), aligned(2), may_alias));

uint8_t fp8_from_float(float value) {
    if (isnan(value)) {
        return 0;
    }
    float magnitude = fminf(fabsf(value), FP8_MAX);
    // Each binade from 2^-6 up has eight steps, and the subnormals share the lowest one's.
    int binade = ilogbf(fmaxf(magnitude, 0x1p-6F));
    int code = 8 * (binade + 6) + (int)nearbyintf(ldexpf(magnitude, 3 - binade));
    return (uint8_t)(code | (signbit(value) ? 0x80 : 0));
}

static void quantize_row(const void *context, size_t row) {
    const struct quantize_args *args = context;
    const bf16 *in = args->in + row * args->columns;
    bf16 largest = 0; // Compared as bits, NaN is the largest of all.
    for (int32_t i = 0; i < args->columns; i++) {
        largest = MAX(largest, in[i] & 0x7fff);
    }
    float scale = largest == 0 ? 1 : bf16_to_float(largest) / FP8_MAX;
    args->scales[row] = scale;
    for (int32_t i = 0; i < args->columns; i++) {
        args->values[row * args->columns + i] = fp8_from_float(bf16_to_float(in[i]) / scale);
    }
}

void cpu_quantize(struct queue *queue, const struct quantize_args *args) {
    cpu_parallel(queue, args->rows, quantize_row, args);
}

// A normal number only needs its exponent's bias changed. A subnormal m / 512 is put together from
// the line that its three binades lie on in bf16, which avoids slow subnormal float arithmetic.
VECTORISED void fp8_widen(const uint8_t *in, size_t count, bf16 *out) {
    for (size_t i = 0; i < count; i += RUN) {
        wide_run bits = __builtin_convertvector(*(const narrow_run *)(in + i), wide_run);
        wide_run m = bits & 0x7f;
        wide_run wide = (m << 4) + 0x3c00;
        wide += (m < 8) & ((m - 8) * 16);
        wide += (m < 4) & ((m - 4) * 32);
        wide += (m < 2) & ((m - 2) * 64);
        *(wide_run *)(out + i) = (wide & (m > 0)) | (bits & INT16_MIN);
    }
}

struct product {
    struct fp8_matrix matrix;
    size_t rows;
    size_t columns;
    const float *in;
    size_t lines;
    float *out;
};

static void apply_block(const void *context, size_t block) {
    const struct product *product = context;
    size_t first = block * BLOCK_ROWS;
    size_t rows = MIN(BLOCK_ROWS, product->rows - first);
    bf16 *wide = alloc_array(rows * product->columns, sizeof *wide);
    float *sums = alloc_array(product->lines * rows, sizeof *sums);
    fp8_widen(product->matrix.values + first * product->columns, rows * product->columns, wide);
    matrix_dot(matrix_packed(wide, rows, product->columns), product->in, product->lines, sums);
    for (size_t line = 0; line < product->lines; line++) {
        float *out = product->out + line * product->rows + first;
        for (size_t row = 0; row < rows; row++) {
            out[row] = sums[line * rows + row] * product->matrix.scales[first + row];
        }
    }
    free(sums);
    free(wide);
}

void fp8_apply(struct queue *queue, struct fp8_matrix matrix, size_t rows, size_t columns,
               const float *in, size_t lines, float *out) {
    struct product product = {matrix, rows, columns, in, lines, out};
    cpu_parallel(queue, CEIL_DIV(rows, BLOCK_ROWS), apply_block, &product);
}
