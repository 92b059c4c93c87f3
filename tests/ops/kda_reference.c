#include "tests/ops/kda_reference.h"

#include <math.h>
#include <stdlib.h>

#include "common/alloc.h"

enum {
    DIM = KDA_HEAD_DIM,
    HISTORY = KDA_CONV_TAPS - 1,
};

struct run {
    const struct kda_args *args;
    const struct row *row;
    size_t heads;
    const bf16 *history; // As the row found it.
};

static double logistic(double x) {
    return 1 / (1 + exp(-x));
}

// A negative offset reaches back into the history.
static const bf16 *input_line(const struct run *run, int64_t offset) {
    if (offset < 0) {
        return run->history + (HISTORY + offset) * 3 * run->heads * DIM;
    }
    return run->args->projected +
           (run->row->first_token + offset) * KDA_PROJECTED_WIDTH(run->heads);
}

// Returns the length that the L2 norm divides by.
static double convolved(const struct run *run, int64_t offset, size_t column, double *out) {
    double squares = 0;
    for (size_t i = 0; i < DIM; i++) {
        double sum = 0;
        for (int tap = 0; tap < KDA_CONV_TAPS; tap++) {
            double weight =
                bf16_to_float(run->args->weights.conv[(column + i) * KDA_CONV_TAPS + tap]);
            sum += weight * bf16_to_float(input_line(run, offset - HISTORY + tap)[column + i]);
        }
        out[i] = sum * logistic(sum);
        squares += out[i] * out[i];
    }
    return sqrt(squares + 1e-6);
}

static double gate_logit(const bf16 *up, size_t channel, const bf16 *low_rank) {
    double sum = 0;
    for (size_t i = 0; i < DIM; i++) {
        sum += (double)bf16_to_float(up[channel * DIM + i]) * bf16_to_float(low_rank[i]);
    }
    return sum;
}

static void consume(const struct run *run, int64_t offset, size_t head, double (*state)[DIM],
                    float *out) {
    const struct kda_weights *weights = &run->args->weights;
    const bf16 *low_ranks = input_line(run, offset) + 3 * run->heads * DIM;
    double q[DIM];
    double k[DIM];
    double v[DIM];
    double q_length = convolved(run, offset, head * DIM, q) * sqrt(DIM);
    double k_length = convolved(run, offset, (run->heads + head) * DIM, k);
    convolved(run, offset, (2 * run->heads + head) * DIM, v);
    double beta = logistic(bf16_to_float(low_ranks[(size_t)2 * DIM + head]));

    for (size_t i = 0; i < DIM; i++) {
        size_t channel = head * DIM + i;
        double logit =
            gate_logit(weights->decay_up, channel, low_ranks) + weights->dt_bias[channel];
        double decay = exp(-exp((double)weights->a_log[head]) * log1p(exp(logit)));
        k[i] /= k_length;
        q[i] /= q_length;
        for (size_t j = 0; j < DIM; j++) {
            state[i][j] *= decay;
            v[j] -= k[i] * state[i][j];
        }
    }
    double read[DIM] = {0};
    for (size_t i = 0; i < DIM; i++) {
        for (size_t j = 0; j < DIM; j++) {
            state[i][j] += k[i] * beta * v[j];
            read[j] += q[i] * state[i][j];
        }
    }
    double mean = 0;
    for (size_t j = 0; j < DIM; j++) {
        mean += read[j] * read[j] / DIM;
    }
    for (size_t j = 0; j < DIM; j++) {
        double gate = logistic(gate_logit(weights->gate_up, head * DIM + j, low_ranks + DIM));
        out[j] = (float)(bf16_to_float(weights->o_norm.gain[j]) * gate * read[j] /
                         sqrt(mean + weights->o_norm.epsilon));
    }
}

static void run_row(const struct kda_args *args, const struct row *row, float *out) {
    size_t heads = args->heads;
    size_t bytes = KDA_MATRIX_BYTES(heads) + KDA_HISTORY_BYTES(heads);
    char *before = alloc_array(bytes, 1);
    if (row->slot_in != NO_SLOT) {
        memcpy(before, args->states + row->slot_in * args->slot_bytes, bytes);
    }
    char *after = args->states + row->slot_out * args->slot_bytes;
    struct run run = {args, row, heads, (const bf16 *)(before + KDA_MATRIX_BYTES(heads))};
    const size_t elements = (size_t)DIM * DIM;
    for (size_t head = 0; head < heads; head++) {
        double state[DIM][DIM];
        for (size_t i = 0; i < elements; i++) {
            state[i / DIM][i % DIM] = ((const float *)before)[head * elements + i];
        }
        for (int64_t offset = 0; offset < row->count; offset++) {
            consume(&run, offset, head, state,
                    out + ((row->first_token + offset) * heads + head) * DIM);
        }
        for (size_t i = 0; i < elements; i++) {
            ((float *)after)[head * elements + i] = (float)state[i / DIM][i % DIM];
        }
    }
    size_t line_bytes = KDA_HISTORY_BYTES(heads) / HISTORY;
    for (int age = 0; age < HISTORY; age++) {
        memcpy(after + KDA_MATRIX_BYTES(heads) + age * line_bytes,
               input_line(&run, row->count - HISTORY + age), line_bytes);
    }
    free(before);
}

void kda_reference(const struct kda_args *args, float *out) {
    for (int32_t i = 0; i < args->batch.row_count; i++) {
        if (args->batch.host_rows[i].count > 0) {
            run_row(args, &args->batch.host_rows[i], out);
        }
    }
}
