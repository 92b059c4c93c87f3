#include "kernels/cpu/matrix.h"

#include "common/arith.h"
#include "kernels/cpu/vector.h"

enum {
    // Register tiles: with their operands, they fit AVX2's 16 registers.
    DOT_ROWS = 4,
    DOT_LINES = 3,
    MIX_LINES = 4,
    MIX_VECTORS = 2,
    // A thread's share of a parallel product. Its operands stay in the second-level cache.
    BLOCK_ROWS = 64,
    BLOCK_LINES = 48,
    // Fewer multiplications than this take less time than waking a thread.
    PARALLEL_PRODUCTS = 1 << 20,
};

typedef bf16 halves __attribute__((vector_size(LANES * sizeof(bf16)), aligned(2), may_alias));
typedef bf16 half_pairs __attribute__((vector_size(LANES * sizeof(float))));

// Puts a zero below each value.
VECTOR_HELPER void load_bf16(const bf16 *from, floats *to) {
    halves values = *(const halves *)from;
    half_pairs pairs = __builtin_shufflevector((halves){0}, values, 0, 8, 1, 9, 2, 10, 3, 11, 4, 12,
                                               5, 13, 6, 14, 7, 15);
    *to = (floats)pairs;
}

VECTOR_HELPER void dot_tile(struct matrix matrix, size_t row, size_t rows, const float *in,
                            size_t lines, float *out) {
    floats sums[DOT_LINES][DOT_ROWS] = {0};
    for (size_t column = 0; column < matrix.columns; column += LANES) {
        UNROLLED for (size_t r = 0; r < rows; r++) {
            floats weights;
            load_bf16(matrix.data + (row + r) * matrix.stride + column, &weights);
            UNROLLED for (size_t l = 0; l < lines; l++) {
                sums[l][r] += weights * *(const floats *)(in + l * matrix.columns + column);
            }
        }
    }
    UNROLLED for (size_t l = 0; l < lines; l++) {
        UNROLLED for (size_t r = 0; r < rows; r++) {
            floats s = sums[l][r];
            s += __builtin_shufflevector(s, s, 4, 5, 6, 7, 0, 1, 2, 3);
            s += __builtin_shufflevector(s, s, 2, 3, 0, 1, 6, 7, 4, 5);
            out[l * matrix.rows + row + r] = s[0] + s[1];
        }
    }
}

VECTOR_HELPER void dot_lines(struct matrix matrix, const float *in, size_t lines, float *out) {
    size_t row = 0;
    for (; row + DOT_ROWS <= matrix.rows; row += DOT_ROWS) {
        dot_tile(matrix, row, DOT_ROWS, in, lines, out);
    }
    for (; row < matrix.rows; row++) {
        dot_tile(matrix, row, 1, in, lines, out);
    }
}

VECTORISED void matrix_dot(struct matrix matrix, const float *in, size_t lines, float *out) {
    size_t line = 0;
    for (; line + DOT_LINES <= lines; line += DOT_LINES) {
        dot_lines(matrix, in + line * matrix.columns, DOT_LINES, out + line * matrix.rows);
    }
    for (; line < lines; line++) {
        dot_lines(matrix, in + line * matrix.columns, 1, out + line * matrix.rows);
    }
}

VECTOR_HELPER void mix_lines(struct matrix matrix, const float *in, size_t lines, float *out) {
    for (size_t column = 0; column < matrix.columns; column += (size_t)MIX_VECTORS * LANES) {
        floats sums[MIX_LINES][MIX_VECTORS] = {0};
        for (size_t row = 0; row < matrix.rows; row++) {
            UNROLLED for (size_t v = 0; v < MIX_VECTORS; v++) {
                floats values;
                load_bf16(matrix.data + row * matrix.stride + column + v * LANES, &values);
                UNROLLED for (size_t l = 0; l < lines; l++) {
                    sums[l][v] += values * in[l * matrix.rows + row];
                }
            }
        }
        UNROLLED for (size_t l = 0; l < lines; l++) {
            UNROLLED for (size_t v = 0; v < MIX_VECTORS; v++) {
                *(floats *)(out + l * matrix.columns + column + v * LANES) += sums[l][v];
            }
        }
    }
}

VECTORISED void matrix_mix(struct matrix matrix, const float *in, size_t lines, float *out) {
    size_t line = 0;
    for (; line + MIX_LINES <= lines; line += MIX_LINES) {
        mix_lines(matrix, in + line * matrix.rows, MIX_LINES, out + line * matrix.columns);
    }
    for (; line < lines; line++) {
        mix_lines(matrix, in + line * matrix.rows, 1, out + line * matrix.columns);
    }
}

struct product {
    struct matrix matrix;
    const float *in;
    size_t lines;
    enum matrix_output output;
    void *out;
};

static void emit(const struct product *product, size_t at, const float *sums, size_t count) {
    switch (product->output) {
    case MATRIX_STORE_FLOAT:
        memcpy((float *)product->out + at, sums, count * sizeof *sums);
        break;
    case MATRIX_STORE_BF16:
        narrow(sums, count, (bf16 *)product->out + at);
        break;
    case MATRIX_ADD_FLOAT:
        for (size_t i = 0; i < count; i++) {
            ((float *)product->out)[at + i] += sums[i];
        }
        break;
    }
}

static void apply_block(const void *context, size_t index) {
    const struct product *product = context;
    struct matrix whole = product->matrix;
    size_t row_blocks = CEIL_DIV(whole.rows, BLOCK_ROWS);
    size_t row = index % row_blocks * BLOCK_ROWS;
    size_t line = index / row_blocks * BLOCK_LINES;
    size_t lines = MIN(BLOCK_LINES, product->lines - line);

    struct matrix part = whole;
    part.data += row * whole.stride;
    part.rows = MIN(BLOCK_ROWS, whole.rows - row);
    float sums[BLOCK_LINES * BLOCK_ROWS];
    matrix_dot(part, product->in + line * whole.columns, lines, sums);
    for (size_t l = 0; l < lines; l++) {
        emit(product, (line + l) * whole.rows + row, sums + l * part.rows, part.rows);
    }
}

void matrix_apply(struct queue *queue, struct matrix matrix, const float *in, size_t lines,
                  enum matrix_output output, void *out) {
    struct product product = {matrix, in, lines, output, out};
    size_t blocks = CEIL_DIV(matrix.rows, BLOCK_ROWS) * CEIL_DIV(lines, BLOCK_LINES);
    if (lines * matrix.rows * matrix.columns >= PARALLEL_PRODUCTS) {
        cpu_parallel(queue, blocks, apply_block, &product);
        return;
    }
    for (size_t block = 0; block < blocks; block++) {
        apply_block(&product, block);
    }
}
