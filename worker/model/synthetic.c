#include "worker/model/synthetic.h"

#include <math.h>
#include <stdlib.h>

#include "common/alloc.h"

// Random blocks add much the same vector to every token. Were that to outgrow the embedding, all
// tokens would choose the same experts, and a benchmark would read far too few weights.
static const float OUTPUT_GAIN = 0.1F;
static const float DECAY_GAIN = 4.0F;
static const float LARGEST_A_LOG = 5.3F; // The published model's.
static const double GOLDEN_RATIO = 0.6180339887498949;

struct range {
    float mean;
    float spread;
};

static struct range value_range(const struct piece *piece) {
    // With this spread, a matrix keeps the variance of its input.
    float keeping = sqrtf(3.0F / (float)piece->columns);
    switch (piece->role) {
    case ROLE_EMBEDDING:
        return (struct range){0, sqrtf(3.0F)};
    case ROLE_GAIN:
        return (struct range){1.0F, 0.1F};
    case ROLE_INPUT:
        return (struct range){0, keeping};
    case ROLE_OUTPUT:
        return (struct range){0, OUTPUT_GAIN * keeping};
    case ROLE_DECAY_UP:
        return (struct range){0, DECAY_GAIN * keeping};
    case ROLE_A_LOG:
        return (struct range){0.25F, 2.25F};
    case ROLE_DT_BIAS:
        return (struct range){-6.0F, 8.0F};
    case ROLE_ROUTER_BIAS:
        return (struct range){0, 0.002F};
    }
    abort();
}

// The float vectors are few and short, so the host makes them.
static enum status fill_floats(struct device *device, struct queue *queue,
                               const struct piece *piece, char *memory, struct error *error) {
    struct range range = value_range(piece);
    float *values = alloc_array(piece->columns, sizeof *values);
    for (size_t i = 0; i < piece->columns; i++) {
        float uniform = (float)(2 * fmod((double)i * GOLDEN_RATIO, 1) - 1);
        values[i] = fmaf(range.spread, uniform, range.mean);
    }
    if (piece->role == ROLE_A_LOG) {
        values[0] = LARGEST_A_LOG;
    }
    device->copy(queue, memory + piece->offset, values, piece->columns * sizeof *values);
    enum status status = device->wait(queue, error);
    free(values);
    return status;
}

// An FP8 piece is the bf16 one, made in `scratch` and quantized.
static void fill_matrix(struct device *device, struct queue *queue, const struct piece *piece,
                        uint64_t seed, char *memory, bf16 *scratch) {
    struct range range = value_range(piece);
    struct randomize_args args = {
        .seed = seed,
        .mean = range.mean,
        .spread = range.spread,
        .count = piece->rows * piece->columns,
        .out = piece->type == TENSOR_FP8 ? scratch : (bf16 *)(memory + piece->offset),
    };
    device->ops->randomize(queue, &args);
    if (piece->type == TENSOR_FP8) {
        struct quantize_args quantize = piece_quantization(piece, 0, piece->rows, scratch, memory);
        device->ops->quantize(queue, &quantize);
    }
}

enum status synthetic_fill(struct device *device, struct queue *queue,
                           const struct catalog *catalog, char *memory, struct error *error) {
    size_t scratch_count = 1;
    for (size_t i = 0; i < catalog->piece_count; i++) {
        const struct piece *piece = &catalog->pieces[i];
        if (piece->type == TENSOR_FP8) {
            scratch_count = MAX(scratch_count, piece->rows * piece->columns);
        }
    }
    bf16 *scratch = device->alloc(device, scratch_count * sizeof *scratch);
    if (scratch == NULL) {
        return error_set(error, STATUS_RESOURCE_EXHAUSTED, "the weights leave no memory on %s",
                         device->name);
    }
    enum status status = STATUS_OK;
    for (size_t i = 0; i < catalog->piece_count && status == STATUS_OK; i++) {
        const struct piece *piece = &catalog->pieces[i];
        if (piece->elsewhere) {
            continue;
        }
        if (piece->type == TENSOR_F32) {
            status = fill_floats(device, queue, piece, memory, error);
        } else {
            fill_matrix(device, queue, piece, i, memory, scratch);
        }
    }
    if (status == STATUS_OK) {
        status = device->wait(queue, error);
    }
    device->free(device, scratch);
    return status;
}
