#include "worker/model/fingerprint.h"

#include <stdlib.h>
#include <xxhash.h>

#include "common/alloc.h"

enum {
    DIGEST_BLOCK_BYTES = 16
};

struct digest_job {
    _Alignas(16) uint64_t digest;
    _Alignas(16) struct digest_piece pieces[];
};

// Saved contexts carry the fingerprint, so it must never change. Each tensor counts under its name
// in the checkpoint, row by row, wherever it lies in memory; any re-tiling has to come after this.
// Returns the number of digest pieces.
static size_t list_digest_pieces(const struct catalog *catalog, const char *memory, bool own,
                                 struct digest_piece *pieces) {
    size_t count = 0;
    for (size_t i = 0; i < catalog->piece_count; i++) {
        const struct piece *piece = &catalog->pieces[i];
        if (piece->elsewhere || piece->own != own) {
            continue;
        }
        uint64_t first = piece->first_row * piece->tensor_columns + piece->first_column;
        uint64_t start = XXH64(piece->name, strlen(piece->name), first) * DIGEST_BLOCK_BYTES;
        uint64_t bytes = piece->rows * piece->columns * tensor_type_bytes(piece->type);
        bytes = ROUND_UP(bytes, DIGEST_BLOCK_BYTES); // A gap follows an odd size.
        pieces[count++] = (struct digest_piece){memory + piece->offset, bytes, start};
        if (piece->type == TENSOR_FP8) {
            pieces[count++] = (struct digest_piece){memory + piece->scales_offset,
                                                    piece->rows * sizeof(float), start + bytes};
        }
    }
    return count;
}

static enum status take_digest(struct device *device, struct queue *queue,
                               const struct catalog *catalog, const char *memory, bool own,
                               uint64_t *digest, struct error *error) {
    size_t most_pieces = 2 * catalog->piece_count;
    size_t job_bytes = sizeof(struct digest_job) + most_pieces * sizeof(struct digest_piece);
    struct digest_job *on_device = device->alloc(device, job_bytes);
    if (on_device == NULL) {
        return error_set(error, STATUS_RESOURCE_EXHAUSTED, "the weights leave no memory on %s",
                         device->name);
    }
    struct digest_job *job = alloc_array(1, job_bytes);
    size_t count = list_digest_pieces(catalog, memory, own, job->pieces);
    device->copy(queue, on_device, job, job_bytes);
    struct digest_args args = {
        .piece_count = (int32_t)count,
        .pieces = on_device->pieces,
        .digest = &on_device->digest,
    };
    device->ops->digest(queue, &args);
    device->copy(queue, digest, &on_device->digest, sizeof *digest);
    enum status status = device->wait(queue, error);
    free(job);
    device->free(device, on_device);
    return status;
}

enum status fingerprint_weights(struct device *device, struct queue *queue,
                                const struct catalog *catalog, struct weights *weights,
                                struct error *error) {
    const char *memory = weights->memory;
    uint64_t common = 0;
    if (take_digest(device, queue, catalog, memory, false, &common, error) != STATUS_OK ||
        take_digest(device, queue, catalog, memory, true, &weights->own_fingerprint, error) !=
            STATUS_OK) {
        return error->status;
    }
    weights->fingerprint = common + weights->own_fingerprint;
    return STATUS_OK;
}
