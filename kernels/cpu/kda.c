// KDA as the plain recurrence, token by token and in float throughout. A task is one head of one
// row. The GPU's chunked form is checked against this.
#include "kernels/cpu/matrix.h"
#include "kernels/cpu/ops.h"
#include "kernels/cpu/vector.h"

enum {
    DIM = KDA_HEAD_DIM,
    HISTORY = KDA_CONV_TAPS - 1,
    STRIP_VECTORS = 4, // Value columns are independent, so a strip of them is updated at a time.
};

enum part {
    QUERY,
    KEY,
    VALUE,
    PARTS,
};

static const float L2_EPSILON = 1e-6F;

struct head_state {
    _Alignas(sizeof(floats)) float matrix[DIM][DIM];
    bf16 history[HISTORY][PARTS][DIM];
};

// What the recurrence takes for one token.
struct head_input {
    float parts[PARTS][DIM];
    float decay[DIM];
    float beta;
};

static float *slot_matrix(const struct kda_args *args, int32_t slot, size_t head) {
    return (float *)(args->states + slot * args->slot_bytes) + head * DIM * DIM;
}

static bf16 *slot_history(const struct kda_args *args, int32_t slot, size_t head, size_t age,
                          size_t part) {
    bf16 *history =
        (bf16 *)(args->states + slot * args->slot_bytes + KDA_MATRIX_BYTES(args->heads));
    return history + ((age * PARTS + part) * args->heads + head) * DIM;
}

static void load_state(const struct kda_args *args, int32_t slot, size_t head,
                       struct head_state *state) {
    if (slot == NO_SLOT) {
        memset(state, 0, sizeof *state);
        return;
    }
    memcpy(state->matrix, slot_matrix(args, slot, head), sizeof state->matrix);
    for (size_t age = 0; age < HISTORY; age++) {
        for (size_t part = 0; part < PARTS; part++) {
            memcpy(state->history[age][part], slot_history(args, slot, head, age, part),
                   DIM * sizeof(bf16));
        }
    }
}

static void store_state(const struct kda_args *args, int32_t slot, size_t head,
                        const struct head_state *state) {
    memcpy(slot_matrix(args, slot, head), state->matrix, sizeof state->matrix);
    for (size_t age = 0; age < HISTORY; age++) {
        for (size_t part = 0; part < PARTS; part++) {
            memcpy(slot_history(args, slot, head, age, part), state->history[age][part],
                   DIM * sizeof(bf16));
        }
    }
}

static void convolve(const struct kda_args *args, size_t head, const bf16 *line,
                     struct head_state *state, struct head_input *input) {
    memset(input->parts, 0, sizeof input->parts);
    bf16 current[PARTS][DIM];
    for (size_t part = 0; part < PARTS; part++) {
        size_t channel = (part * args->heads + head) * DIM;
        const bf16 *taps = args->weights.conv + channel * KDA_CONV_TAPS;
        memcpy(current[part], line + channel, sizeof current[part]);
        float *sums = input->parts[part];
        for (size_t tap = 0; tap < KDA_CONV_TAPS; tap++) {
            const bf16 *values = tap < HISTORY ? state->history[tap][part] : current[part];
            for (size_t i = 0; i < DIM; i++) {
                sums[i] += bf16_to_float(taps[i * KDA_CONV_TAPS + tap]) * bf16_to_float(values[i]);
            }
        }
        for (size_t i = 0; i < DIM; i++) {
            sums[i] = silu(sums[i]);
        }
    }
    memmove(state->history[0], state->history[1], (HISTORY - 1) * sizeof current);
    memcpy(state->history[HISTORY - 1], current, sizeof current);
}

static void set_length(float *vector, float length) {
    float scale = length / sqrtf(sum_of_squares(vector, DIM) + L2_EPSILON);
    for (size_t i = 0; i < DIM; i++) {
        vector[i] *= scale;
    }
}

// One head's logits from a low-rank gate.
static void expand_gate(const bf16 *up, size_t head, const bf16 *low_rank, float *logits) {
    float in[DIM];
    widen(low_rank, DIM, in);
    matrix_dot(matrix_packed(up + head * DIM * DIM, DIM, DIM), in, 1, logits);
}

// This form keeps the slow decays, which log(1 + exp(x)) rounds to nothing.
static float softplus(float x) {
    return (x < 0 ? 0 : x) + log1pf(expf(-fabsf(x)));
}

static void compute_decay(const struct kda_weights *weights, size_t head, const bf16 *low_rank,
                          float *decay) {
    expand_gate(weights->decay_up, head, low_rank, decay);
    float rate = expf(weights->a_log[head]);
    for (size_t i = 0; i < DIM; i++) {
        decay[i] = expf(-rate * softplus(decay[i] + weights->dt_bias[head * DIM + i]));
    }
}

VECTORISED static void delta_rule(const struct head_input *input, struct head_state *state,
                                  float *out) {
    const float *query = input->parts[QUERY];
    const float *key = input->parts[KEY];
    for (size_t column = 0; column < DIM; column += (size_t)STRIP_VECTORS * LANES) {
        floats recalled[STRIP_VECTORS] = {0};
        for (size_t i = 0; i < DIM; i++) {
            floats *strip = (floats *)&state->matrix[i][column];
            UNROLLED for (size_t v = 0; v < STRIP_VECTORS; v++) {
                strip[v] *= input->decay[i];
                recalled[v] += strip[v] * key[i];
            }
        }
        const floats *value = (const floats *)&input->parts[VALUE][column];
        floats change[STRIP_VECTORS];
        UNROLLED for (size_t v = 0; v < STRIP_VECTORS; v++) {
            change[v] = (value[v] - recalled[v]) * input->beta;
        }
        floats read[STRIP_VECTORS] = {0};
        for (size_t i = 0; i < DIM; i++) {
            floats *strip = (floats *)&state->matrix[i][column];
            UNROLLED for (size_t v = 0; v < STRIP_VECTORS; v++) {
                strip[v] += change[v] * key[i];
                read[v] += strip[v] * query[i];
            }
        }
        memcpy(out + column, read, sizeof read);
    }
}

static void norm_and_gate(const struct kda_weights *weights, size_t head, const bf16 *low_rank,
                          const float *read, bf16 *out) {
    float gate[DIM];
    expand_gate(weights->gate_up, head, low_rank, gate);
    float scale = 1.0F / sqrtf(sum_of_squares(read, DIM) / DIM + weights->o_norm.epsilon);
    for (size_t i = 0; i < DIM; i++) {
        float normed = bf16_to_float(weights->o_norm.gain[i]) * read[i] * scale;
        out[i] = bf16_from_float(normed * sigmoid(gate[i]));
    }
}

static void run_head(const void *context, size_t index) {
    const struct kda_args *args = context;
    size_t heads = args->heads;
    size_t head = index % heads;
    const struct row *row = &args->batch.rows[index / heads];
    if (row->count == 0) {
        return;
    }
    struct head_state state;
    load_state(args, row->slot_in, head, &state);
    for (int32_t t = row->first_token; t < row->first_token + row->count; t++) {
        const bf16 *line = args->projected + t * KDA_PROJECTED_WIDTH(heads);
        const bf16 *decay_low_rank = line + PARTS * heads * DIM;
        const bf16 *gate_low_rank = decay_low_rank + DIM;
        const bf16 *beta_logits = gate_low_rank + DIM;

        struct head_input input;
        convolve(args, head, line, &state, &input);
        set_length(input.parts[QUERY], 1.0F / sqrtf(DIM));
        set_length(input.parts[KEY], 1.0F);
        compute_decay(&args->weights, head, decay_low_rank, input.decay);
        input.beta = sigmoid(bf16_to_float(beta_logits[head]));

        float read[DIM];
        delta_rule(&input, &state, read);
        norm_and_gate(&args->weights, head, gate_low_rank, read,
                      args->out + (t * heads + head) * DIM);
    }
    store_state(args, row->slot_out, head, &state);
}

void cpu_kda(struct queue *queue, const struct kda_args *args) {
    cpu_parallel(queue, (size_t)args->batch.row_count * args->heads, run_head, args);
}
