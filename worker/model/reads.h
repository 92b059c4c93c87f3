// The reads that take a checkpoint's tensors to their places in device memory.
#pragma once

#include "worker/model/catalog.h"
#include "worker/model/checkpoint.h"

// Some rows of a piece.
struct read {
    const struct piece *piece;
    const struct stored_tensor *source;
    const struct stored_tensor *scales; // Of an FP8 source: one for each row, or one for all.
    uint64_t first_row;
    uint64_t rows;
};

struct reads {
    struct read *items; // In the order of the files' data.
    size_t count;
    size_t capacity;
    size_t largest_bytes; // Of one read, in the file or in memory.
    size_t most_rows;
    uint64_t file_bytes;
    uint64_t *hashes; // If not NULL, a run sets one for each item, of what the file has.
};

// Whether the checkpoint has FP8 for all the pieces that an FP8 catalog keeps so, and there are
// any.
bool reads_find_fp8_experts(const struct catalog *catalog, const struct checkpoint *checkpoint);

// Fails unless the checkpoint holds exactly the catalog's tensors, in their shapes. Free the
// reads whatever this returns.
enum status reads_plan(const struct catalog *catalog, const struct checkpoint *checkpoint,
                       struct reads *reads, struct error *error);
void reads_free(struct reads *reads);

// Drops the reads of what other ranks hold.
void reads_keep_held(struct reads *reads);

// Runs them on several threads, through pinned memory, and logs the progress. What other ranks hold
// does not go to the device.
enum status reads_run(const struct reads *reads, struct device *device, char *memory,
                      struct error *error);

size_t read_file_bytes(const struct read *read);
