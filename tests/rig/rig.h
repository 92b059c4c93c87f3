// Runs operations on one back end, for tests and benchmarks. Write a case as a function of a rig
// and call it with both: seeded inputs are the same on each. The rig owns all that it returns, and
// ends the program if the device fails.
#pragma once

#include "kernels/device.h"

struct rig {
    struct device *device;
    const struct ops *ops;
    struct queue *queue;
    struct rig_block *blocks;
};

// The published model's sizes.
struct op_limits rig_full_limits(int32_t tokens);

struct rig *rig_open(enum device_kind kind, struct op_limits limits);
// Ends the program if anything wrote just before or after a block.
void rig_close(struct rig *rig);
void rig_wait(struct rig *rig);

// Device memory. rig_poisoned is all 0xff, which is NaN in every float type.
void *rig_poisoned(struct rig *rig, size_t bytes);
void *rig_zeroed(struct rig *rig, size_t bytes);
void *rig_upload(struct rig *rig, const void *host, size_t bytes);
// Uniform in mean +- spread.
bf16 *rig_random_bf16(struct rig *rig, uint64_t seed, float mean, float spread, size_t count);
float *rig_random_float(struct rig *rig, uint64_t seed, float mean, float spread, size_t count);

// Fills in each row's first_token, and uploads the rows and the page lists.
struct batch rig_batch(struct rig *rig, const struct row *rows, int32_t row_count,
                       int32_t decode_rows, const int32_t *pages, size_t page_count);

// Host memory. Reading waits for the queue.
void *rig_host(struct rig *rig, size_t bytes);
void *rig_read(struct rig *rig, const void *device, size_t bytes);
float *rig_read_bf16(struct rig *rig, const bf16 *device, size_t count);

// |got - want| / |want| in the L2 norm; infinite if either holds a value that is not finite.
double relative_error(const float *got, const float *want, size_t count);

// The median time of one call, from replays of a recording of call(context, 0 .. calls - 1).
// Use the index to rotate among buffers, so that the L2 cache is not what gets measured.
double rig_time_ms(struct rig *rig, void (*call)(struct rig *rig, void *context, int32_t index),
                   void *context, int32_t calls);

// Prints a benchmark's result as a line of JSON, or ends the program if `error` exceeds `bound`.
void rig_report(const struct rig *rig, const char *name, double ms, double error, double bound);
