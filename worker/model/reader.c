#include "worker/model/reader.h"

#include <math.h>
#include <stdlib.h>
#include <xxhash.h>

#include "common/alloc.h"

enum {
    FP8_NAN = 0x7f,
    FP8_NEGATIVE_NAN = 0xff,
};

enum status reader_open(struct reader *reader, struct device *device, const struct reads *reads,
                        struct error *error) {
    *reader = (struct reader){
        .device = device,
        .raw = alloc_array(reads->largest_bytes, 1),
        .raw_scales = alloc_array(reads->most_rows, sizeof(float)),
        .scales = alloc_array(reads->most_rows, sizeof(float)),
        .staging = device->alloc_pinned(device, reads->largest_bytes),
        .unquantized = device->alloc(device, reads->largest_bytes),
    };
    if (reader->staging == NULL || reader->unquantized == NULL) {
        return error_set(error, STATUS_RESOURCE_EXHAUSTED,
                         "no memory is left to load weights with");
    }
    return device->queue_open(device, NULL, &reader->queue, error);
}

void reader_close(struct reader *reader) {
    struct device *device = reader->device;
    if (reader->queue != NULL) {
        device->queue_close(reader->queue);
    }
    device->free(device, reader->unquantized);
    device->free_pinned(device, reader->staging);
    free(reader->scales);
    free(reader->raw_scales);
    free(reader->raw);
}

static float value_at(const void *data, enum tensor_type type, size_t index) {
    switch (type) {
    case TENSOR_BF16:
        return bf16_to_float(((const bf16 *)data)[index]);
    case TENSOR_F32:
        return ((const float *)data)[index];
    case TENSOR_FP8:
        return fp8_to_float(((const uint8_t *)data)[index]);
    }
    abort();
}

// The kernels would take FP8's NaN for a number, so it is refused here.
static enum status read_scales(struct reader *reader, const struct read *read, const void *values,
                               struct error *error) {
    enum tensor_type type = read->scales->tensor->type;
    size_t each = tensor_type_bytes(type);
    bool by_row = read->scales->tensor->bytes > each;
    uint64_t first = by_row ? read->piece->first_row + read->first_row : 0;
    enum status status = checkpoint_read(
        read->scales, first * each, by_row ? read->rows * each : each, reader->raw_scales, error);
    if (status != STATUS_OK) {
        return status;
    }
    bool finite = memchr(values, FP8_NAN, read_file_bytes(read)) == NULL &&
                  memchr(values, FP8_NEGATIVE_NAN, read_file_bytes(read)) == NULL;
    for (size_t row = 0; row < read->rows; row++) {
        reader->scales[row] = value_at(reader->raw_scales, type, by_row ? row : 0);
        finite = finite && isfinite(reader->scales[row]);
    }
    if (!finite) {
        return error_set(error, STATUS_DATA_LOSS, "%s: tensor %s or its scale is not finite",
                         read->source->shard->path, read->source->tensor->name);
    }
    return STATUS_OK;
}

// Cuts the piece's columns out of `raw`, and puts them in `staging` as `type`.
static void convert(struct reader *reader, const struct read *read, enum tensor_type type) {
    const struct piece *piece = read->piece;
    enum tensor_type stored = read->source->tensor->type;
    size_t row_bytes = piece->columns * tensor_type_bytes(type);
    for (size_t row = 0; row < read->rows; row++) {
        size_t first = row * piece->tensor_columns + piece->first_column;
        const char *in = (char *)reader->raw + first * tensor_type_bytes(stored);
        void *out = (char *)reader->staging + row * row_bytes;
        if (stored == type) {
            memcpy(out, in, row_bytes);
            continue;
        }
        float scale = stored == TENSOR_FP8 ? reader->scales[row] : 1.0F;
        for (size_t column = 0; column < piece->columns; column++) {
            float value = value_at(in, stored, column) * scale;
            if (type == TENSOR_F32) {
                ((float *)out)[column] = value;
            } else {
                ((bf16 *)out)[column] = bf16_from_float(value);
            }
        }
    }
}

static enum status fetch(struct reader *reader, const struct read *read, void *values,
                         uint64_t *hash, struct error *error) {
    const struct piece *piece = read->piece;
    enum tensor_type stored = read->source->tensor->type;
    uint64_t offset =
        (piece->first_row + read->first_row) * piece->tensor_columns * tensor_type_bytes(stored);
    enum status status =
        checkpoint_read(read->source, offset, read_file_bytes(read), values, error);
    if (status == STATUS_OK && stored == TENSOR_FP8) {
        status = read_scales(reader, read, values, error);
    }
    if (status == STATUS_OK && hash != NULL) {
        size_t scale_bytes = stored == TENSOR_FP8 ? read->rows * sizeof *reader->scales : 0;
        uint64_t seed = XXH3_64bits_withSeed(reader->scales, scale_bytes, offset);
        *hash = XXH3_64bits_withSeed(values, read_file_bytes(read), seed);
    }
    return status;
}

enum status reader_transfer(struct reader *reader, const struct read *read, char *memory,
                            uint64_t *hash, struct error *error) {
    const struct piece *piece = read->piece;
    enum tensor_type stored = read->source->tensor->type;
    bool quantizes = piece->type == TENSOR_FP8 && stored != TENSOR_FP8;
    enum tensor_type staged = quantizes ? TENSOR_BF16 : piece->type;
    bool direct = stored == staged && piece->columns == piece->tensor_columns;
    enum status status = fetch(reader, read, direct ? reader->staging : reader->raw, hash, error);
    if (status != STATUS_OK || piece->elsewhere) {
        return status;
    }
    if (!direct) {
        convert(reader, read, staged);
    }
    struct device *device = reader->device;
    size_t row_bytes = piece->columns * tensor_type_bytes(staged);
    void *to = quantizes ? (void *)reader->unquantized
                         : memory + piece->offset + read->first_row * row_bytes;
    device->copy(reader->queue, to, reader->staging, read->rows * row_bytes);
    if (piece->type == TENSOR_FP8) {
        struct quantize_args args =
            piece_quantization(piece, read->first_row, read->rows, reader->unquantized, memory);
        if (quantizes) {
            device->ops->quantize(reader->queue, &args);
        } else {
            device->copy(reader->queue, args.scales, reader->scales, read->rows * sizeof(float));
        }
    }
    return device->wait(reader->queue, error);
}
