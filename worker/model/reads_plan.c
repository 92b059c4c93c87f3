#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/alloc.h"
#include "common/log.h"
#include "worker/model/reads.h"

enum {
    READ_BYTES = 8 << 20,
    ROW_MULTIPLE = 4, // Keeps each read's scales aligned.
    SHAPE_TEXT_BYTES = 24 * TENSOR_MAX_RANK,
};

// transformers saves a dense FFN under the experts' name.
static const struct stored_tensor *find_source(const struct checkpoint *checkpoint,
                                               const char *name) {
    static const char DENSE[] = ".mlp.";
    const struct stored_tensor *source = checkpoint_find(checkpoint, name);
    const char *dense = strstr(name, DENSE);
    if (source == NULL && dense != NULL) {
        char *saved = alloc_printf("%.*s.block_sparse_moe.%s", (int)(dense - name), name,
                                   dense + strlen(DENSE));
        source = checkpoint_find(checkpoint, saved);
        free(saved);
    }
    return source;
}

// Axes of size 1 do not count.
static void describe_shape(const uint64_t *shape, int32_t rank, char text[SHAPE_TEXT_BYTES]) {
    strncpy(text, "1", SHAPE_TEXT_BYTES);
    int used = 0;
    for (int32_t axis = 0; axis < rank; axis++) {
        if (shape[axis] != 1) {
            used += snprintf(text + used, SHAPE_TEXT_BYTES - used, "%s%" PRIu64,
                             used > 0 ? " x " : "", shape[axis]);
        }
    }
}

static enum status check_shape(const struct piece *piece, const struct stored_tensor *source,
                               struct error *error) {
    char found[SHAPE_TEXT_BYTES];
    char expected[SHAPE_TEXT_BYTES];
    describe_shape(source->tensor->shape, source->tensor->rank, found);
    describe_shape((uint64_t[]){piece->tensor_rows, piece->tensor_columns}, 2, expected);
    if (strcmp(found, expected) != 0) {
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "%s: tensor %s is %s, and config.json calls for %s", source->shard->path,
                         source->tensor->name, found, expected);
    }
    return STATUS_OK;
}

size_t read_file_bytes(const struct read *read) {
    return read->rows * read->piece->tensor_columns * tensor_type_bytes(read->source->tensor->type);
}

static const struct stored_tensor *find_beside(const struct checkpoint *checkpoint,
                                               const struct stored_tensor *weight,
                                               const char *sibling) {
    const char *name = weight->tensor->name;
    char *full = alloc_printf("%.*s.%s", (int)(strrchr(name, '.') - name), name, sibling);
    const struct stored_tensor *found = checkpoint_find(checkpoint, full);
    free(full);
    return found;
}

static enum status find_scales(const struct checkpoint *checkpoint, struct read *read,
                               struct error *error) {
    read->scales = find_beside(checkpoint, read->source, "weight_scale");
    if (read->scales != NULL && read->scales->tensor->type != TENSOR_FP8) {
        const struct tensor *scales = read->scales->tensor;
        uint64_t count = scales->bytes / tensor_type_bytes(scales->type);
        if (count == 1 || (count == read->piece->tensor_rows && scales->shape[0] == count)) {
            return STATUS_OK;
        }
    }
    return error_set(error, STATUS_INVALID_ARGUMENT,
                     "%s: FP8 tensor %s needs a weight_scale for each row or one for all; "
                     "scales by block or group are not read",
                     read->source->shard->path, read->source->tensor->name);
}

// Adds `read`'s whole piece, a few megabytes at a time.
static void add_reads(struct reads *reads, struct read read) {
    const struct piece *piece = read.piece;
    bool has_floats = piece->type == TENSOR_F32 || read.source->tensor->type == TENSOR_F32;
    size_t row_bytes = piece->tensor_columns * (has_floats ? sizeof(float) : sizeof(bf16));
    uint64_t step = ROUND_UP(CEIL_DIV(READ_BYTES, row_bytes), ROW_MULTIPLE);
    for (; read.first_row < piece->rows; read.first_row += step) {
        read.rows = MIN(step, piece->rows - read.first_row);
        reads->items =
            alloc_reserve(reads->items, &reads->capacity, reads->count + 1, sizeof *reads->items);
        reads->items[reads->count++] = read;
        reads->largest_bytes = MAX(reads->largest_bytes, read.rows * row_bytes);
        reads->most_rows = MAX(reads->most_rows, read.rows);
        reads->file_bytes += read_file_bytes(&read);
    }
}

static int compare_positions(const void *left, const void *right) {
    const struct read *a = left;
    const struct read *b = right;
    if (a->source->shard != b->source->shard) {
        return a->source->shard < b->source->shard ? -1 : 1;
    }
    if (a->source->tensor != b->source->tensor) {
        return a->source->tensor < b->source->tensor ? -1 : 1;
    }
    return (a->first_row > b->first_row) - (a->first_row < b->first_row);
}

// A tensor that nothing reads is a layer, an expert or a bias that the answers would lack.
static enum status check_all_read(const struct checkpoint *checkpoint, const struct reads *reads,
                                  struct error *error) {
    bool *read = alloc_array(checkpoint->tensor_count, sizeof *read);
    for (size_t i = 0; i < reads->count; i++) {
        const struct read *item = &reads->items[i];
        read[item->source - checkpoint->tensors] = true;
        if (item->scales != NULL) {
            read[item->scales - checkpoint->tensors] = true;
            // Activations are never quantized, so their scale is of no use.
            const struct stored_tensor *unused =
                find_beside(checkpoint, item->source, "input_scale");
            if (unused != NULL) {
                read[unused - checkpoint->tensors] = true;
            }
        }
    }
    enum status status = STATUS_OK;
    for (size_t i = 0; i < checkpoint->tensor_count && status == STATUS_OK; i++) {
        if (!read[i]) {
            status =
                error_set(error, STATUS_INVALID_ARGUMENT,
                          "%s: tensor %s is no part of the model that config.json describes",
                          checkpoint->tensors[i].shard->path, checkpoint->tensors[i].tensor->name);
        }
    }
    free(read);
    return status;
}

void reads_keep_held(struct reads *reads) {
    size_t count = 0;
    for (size_t i = 0; i < reads->count; i++) {
        if (reads->items[i].piece->elsewhere) {
            reads->file_bytes -= read_file_bytes(&reads->items[i]);
        } else {
            reads->items[count++] = reads->items[i];
        }
    }
    reads->count = count;
}

bool reads_find_fp8_experts(const struct catalog *catalog, const struct checkpoint *checkpoint) {
    bool any = false;
    for (size_t i = 0; i < catalog->piece_count; i++) {
        if (catalog->pieces[i].type == TENSOR_FP8) {
            any = true;
            const struct stored_tensor *source = find_source(checkpoint, catalog->pieces[i].name);
            if (source == NULL || source->tensor->type != TENSOR_FP8) {
                return false;
            }
        }
    }
    return any;
}

enum status reads_plan(const struct catalog *catalog, const struct checkpoint *checkpoint,
                       struct reads *reads, struct error *error) {
    *reads = (struct reads){0};
    bool rounds = false;
    for (size_t i = 0; i < catalog->piece_count; i++) {
        const struct piece *piece = &catalog->pieces[i];
        const struct stored_tensor *source = find_source(checkpoint, piece->name);
        if (source == NULL) {
            return error_set(error, STATUS_INVALID_ARGUMENT,
                             "the weights lack tensor %s, which config.json calls for",
                             piece->name);
        }
        struct read read = {.piece = piece, .source = source};
        enum status status = check_shape(piece, source, error);
        if (status == STATUS_OK && source->tensor->type == TENSOR_FP8) {
            status = find_scales(checkpoint, &read, error);
        }
        if (status != STATUS_OK) {
            return status;
        }
        rounds |= source->tensor->type == TENSOR_F32 && piece->type == TENSOR_BF16;
        add_reads(reads, read);
    }
    if (rounds) {
        log_warning("the checkpoint has float32 weights, which are rounded to bfloat16");
    }
    if (reads->count > 0) {
        qsort(reads->items, reads->count, sizeof *reads->items, compare_positions);
    }
    return check_all_read(checkpoint, reads, error);
}

void reads_free(struct reads *reads) {
    free(reads->items);
    free(reads->hashes);
}
