#include "tests/rig/rig.h"

#include <stdio.h>
#include <stdlib.h>

#include "common/alloc.h"
#include "common/clock.h"
#include "kernels/seeded.h"

enum {
    GUARD_BYTES = 1024,
    GUARD_VALUE = 0xff, // NaN, so that a stray read shows too.
    TIMED_REPLAYS = 5,
};

struct rig_block {
    struct rig_block *next;
    char *memory;
    size_t bytes;
    bool on_device;
};

_Noreturn static void give_up(const char *cause) {
    fflush(stdout);
    fprintf(stderr, "%s\n", cause);
    _Exit(EXIT_FAILURE);
}

struct op_limits rig_full_limits(int32_t tokens) {
    return (struct op_limits){
        .tokens = tokens,
        .rows = MAX_BATCH_ROWS,
        .hidden = 2304,
        .dense_width = 9216,
        .vocab = 163840,
        .kda_heads = 32,
        .mla_heads = 32,
        .moe = {.experts = 256,
                .shared_experts = 1,
                .experts_per_token = 8,
                .width = 1024,
                .renormalize = true,
                .routed_scale = 2.446F},
    };
}

struct rig *rig_open(enum device_kind kind, struct op_limits limits) {
    struct rig *rig = alloc_array(1, sizeof *rig);
    struct error error;
    if (device_open(kind, 0, &rig->device, &error) != STATUS_OK ||
        rig->device->queue_open(rig->device, &limits, &rig->queue, &error) != STATUS_OK) {
        give_up(error.message);
    }
    rig->ops = rig->device->ops;
    return rig;
}

void rig_wait(struct rig *rig) {
    struct error error;
    if (rig->device->wait(rig->queue, &error) != STATUS_OK) {
        give_up(error.message);
    }
}

static void check_guard(struct rig *rig, const char *guard) {
    uint8_t bytes[GUARD_BYTES];
    rig->device->copy(rig->queue, bytes, guard, sizeof bytes);
    rig_wait(rig);
    for (size_t i = 0; i < sizeof bytes; i++) {
        if (bytes[i] != GUARD_VALUE) {
            give_up("an operation wrote outside a buffer");
        }
    }
}

void rig_close(struct rig *rig) {
    rig_wait(rig);
    while (rig->blocks != NULL) {
        struct rig_block *block = rig->blocks;
        rig->blocks = block->next;
        if (block->on_device) {
            check_guard(rig, block->memory);
            check_guard(rig, block->memory + GUARD_BYTES + block->bytes);
            rig->device->free(rig->device, block->memory);
        } else {
            free(block->memory);
        }
        free(block);
    }
    rig->device->queue_close(rig->queue);
    rig->device->close(rig->device);
    free(rig);
}

static char *keep(struct rig *rig, char *memory, size_t bytes, bool on_device) {
    struct rig_block block = {rig->blocks, memory, bytes, on_device};
    rig->blocks = alloc_copy(&block, 1, sizeof block);
    return memory;
}

void *rig_host(struct rig *rig, size_t bytes) {
    return keep(rig, alloc_array(bytes, 1), bytes, false);
}

static void *guarded(struct rig *rig, size_t bytes) {
    char *memory = rig->device->alloc(rig->device, GUARD_BYTES + bytes + GUARD_BYTES);
    if (memory == NULL) {
        give_up("out of device memory");
    }
    rig->device->fill(rig->queue, memory, GUARD_VALUE, GUARD_BYTES);
    rig->device->fill(rig->queue, memory + GUARD_BYTES + bytes, GUARD_VALUE, GUARD_BYTES);
    return keep(rig, memory, bytes, true) + GUARD_BYTES;
}

void *rig_poisoned(struct rig *rig, size_t bytes) {
    void *memory = guarded(rig, bytes);
    rig->device->fill(rig->queue, memory, 0xff, bytes);
    return memory;
}

void *rig_zeroed(struct rig *rig, size_t bytes) {
    void *memory = guarded(rig, bytes);
    rig->device->fill(rig->queue, memory, 0, bytes);
    return memory;
}

void *rig_upload(struct rig *rig, const void *host, size_t bytes) {
    void *memory = guarded(rig, bytes);
    rig->device->copy(rig->queue, memory, host, bytes);
    rig_wait(rig);
    return memory;
}

bf16 *rig_random_bf16(struct rig *rig, uint64_t seed, float mean, float spread, size_t count) {
    struct randomize_args args = {seed, mean, spread, count, guarded(rig, count * sizeof(bf16))};
    rig->ops->randomize(rig->queue, &args);
    rig_wait(rig); // Kernels read weights without waiting for the kernel before them.
    return args.out;
}

float *rig_random_float(struct rig *rig, uint64_t seed, float mean, float spread, size_t count) {
    float *values = alloc_array(count, sizeof *values);
    for (size_t i = 0; i < count; i++) {
        values[i] = seeded_weight(seeded_bits(seed, i / 4), i % 4, mean, spread);
    }
    float *memory = rig_upload(rig, values, count * sizeof *values);
    free(values);
    return memory;
}

struct batch rig_batch(struct rig *rig, const struct row *rows, int32_t row_count,
                       int32_t decode_rows, const int32_t *pages, size_t page_count) {
    struct row *placed = rig_host(rig, row_count * sizeof *rows);
    struct batch batch = {.row_count = row_count, .decode_rows = decode_rows, .host_rows = placed};
    for (int32_t i = 0; i < row_count; i++) {
        placed[i] = rows[i];
        placed[i].first_token = batch.token_count;
        batch.token_count += i < decode_rows ? 1 : rows[i].count;
    }
    batch.rows = rig_upload(rig, placed, row_count * sizeof *rows);
    batch.pages = rig_upload(rig, pages, page_count * sizeof *pages);
    return batch;
}

void *rig_read(struct rig *rig, const void *device, size_t bytes) {
    void *host = rig_host(rig, bytes);
    rig->device->copy(rig->queue, host, device, bytes);
    rig_wait(rig);
    return host;
}

float *rig_read_bf16(struct rig *rig, const bf16 *device, size_t count) {
    const bf16 *narrow = rig_read(rig, device, count * sizeof *narrow);
    float *wide = rig_host(rig, count * sizeof *wide);
    for (size_t i = 0; i < count; i++) {
        wide[i] = bf16_to_float(narrow[i]);
    }
    return wide;
}

double relative_error(const float *got, const float *want, size_t count) {
    double difference = 0;
    double size = 0;
    for (size_t i = 0; i < count; i++) {
        difference += ((double)got[i] - want[i]) * ((double)got[i] - want[i]);
        size += (double)want[i] * want[i];
    }
    if (!isfinite(difference)) {
        return INFINITY;
    }
    return difference == 0 ? 0 : sqrt(difference / size);
}

static int ascending(const void *left, const void *right) {
    return (*(const double *)left > *(const double *)right) -
           (*(const double *)left < *(const double *)right);
}

double rig_time_ms(struct rig *rig, void (*call)(struct rig *rig, void *context, int32_t index),
                   void *context, int32_t calls) {
    struct device *device = rig->device;
    call(rig, context, 0);
    rig_wait(rig);
    device->record_begin(rig->queue);
    for (int32_t i = 0; i < calls; i++) {
        call(rig, context, i);
    }
    struct recording *recording = device->record_end(rig->queue);
    device->replay(rig->queue, recording);
    rig_wait(rig);
    double times_ms[TIMED_REPLAYS];
    for (size_t i = 0; i < TIMED_REPLAYS; i++) {
        int64_t start_ns = clock_now_ns();
        device->replay(rig->queue, recording);
        rig_wait(rig);
        times_ms[i] = (double)(clock_now_ns() - start_ns) / NS_PER_MS / calls;
    }
    device->recording_close(recording);
    qsort(times_ms, TIMED_REPLAYS, sizeof *times_ms, ascending);
    return times_ms[TIMED_REPLAYS / 2];
}

void rig_report(const struct rig *rig, const char *name, double ms, double error, double bound) {
    if (!(error <= bound)) {
        fprintf(stderr, "%s took %.5f ms with an error of %g, above %g\n", name, ms, error, bound);
        give_up("a benchmark's result is wrong");
    }
    printf("{\"name\": \"%s\", \"ms\": %.5f, \"error\": %.2e, \"device\": \"%s\"}\n", name, ms,
           error, rig->device->name);
    fflush(stdout);
}
