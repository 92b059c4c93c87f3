#include <stdlib.h>

#include "common/alloc.h"
#include "kernels/cpu/matrix.h"
#include "kernels/cpu/ops.h"
#include "kernels/cpu/vector.h"

void cpu_embed(struct queue *queue, const struct embed_args *args) {
    (void)queue;
    size_t hidden = args->hidden;
    for (int32_t t = 0; t < args->token_count; t++) {
        int32_t token = args->tokens[t];
        if (token < 0) {
            token = args->lane_tokens[-1 - token];
        }
        widen(args->table + token * hidden, hidden, args->residual + t * hidden);
    }
}

void cpu_project(struct queue *queue, const struct project_args *args) {
    size_t hidden = args->hidden;
    float *normed = alloc_array(args->token_count * hidden, sizeof *normed);
    for (int32_t t = 0; t < args->token_count; t++) {
        int32_t line = args->lines == NULL ? t : args->lines[t];
        normalize(args->norm, args->residual + line * hidden, hidden, normed + t * hidden);
    }
    matrix_apply(queue, matrix_packed(args->weight, args->out_width, hidden), normed,
                 args->token_count, args->float_out ? MATRIX_STORE_FLOAT : MATRIX_STORE_BF16,
                 args->out);
    free(normed);
}

void cpu_accumulate(struct queue *queue, const struct accumulate_args *args) {
    size_t width = args->in_width;
    float *in = alloc_array(args->token_count * width, sizeof *in);
    if (args->gated) {
        for (int32_t t = 0; t < args->token_count; t++) {
            const bf16 *gates = args->in + t * width * 2;
            for (size_t i = 0; i < width; i++) {
                float value = bf16_to_float(gates[width + i]);
                in[t * width + i] = round_to_bf16(silu(bf16_to_float(gates[i])) * value);
            }
        }
    } else {
        widen(args->in, args->token_count * width, in);
    }
    matrix_apply(queue, matrix_packed(args->weight, args->hidden, width), in, args->token_count,
                 MATRIX_ADD_FLOAT, args->residual);
    free(in);
}
