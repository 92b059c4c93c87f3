// One thread's means of taking a read from its file to the device, converted on the way.
#pragma once

#include "worker/model/reads.h"

struct reader {
    struct device *device;
    struct queue *queue;
    void *raw;         // As in the file, when that is not how it goes to the device.
    void *raw_scales;  // The same.
    float *scales;     // For each row of an FP8 source.
    void *staging;     // Pinned.
    bf16 *unquantized; // On the device.
};

// Close the reader whatever this returns.
enum status reader_open(struct reader *reader, struct device *device, const struct reads *reads,
                        struct error *error);
void reader_close(struct reader *reader);

// `memory` is the weights' allocation. The data is there on return, unless another rank holds it.
// `hash` may be NULL.
enum status reader_transfer(struct reader *reader, const struct read *read, char *memory,
                            uint64_t *hash, struct error *error);
