// Loads a checkpoint on the CPU as a worker does, and prints its fingerprint and size.
//
// With "trace", the device has endless memory that keeps nothing. Each write to it is printed
// instead, as its offset, its size, and its first and last 32 bits.
#include <assert.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "common/model_folder.h"
#include "worker/model/layout.h"
#include "worker/model/weights.h"

static const size_t ENDLESS_BYTES = (size_t)1 << 37;
static const size_t LARGE_BYTES = (size_t)1 << 30;

static struct device cpu;
static char *endless; // Address space only.

static bool is_endless(const void *memory) {
    return (uintptr_t)memory - (uintptr_t)endless < ENDLESS_BYTES;
}

static void trace_memory(struct device *device, size_t *free_bytes, size_t *total_bytes) {
    (void)device;
    *free_bytes = ENDLESS_BYTES;
    *total_bytes = ENDLESS_BYTES;
}

static void *trace_alloc(struct device *device, size_t bytes) {
    return bytes > LARGE_BYTES ? endless : cpu.alloc(device, bytes);
}

static void trace_free(struct device *device, void *memory) {
    if (memory != endless) {
        cpu.free(device, memory);
    }
}

static void trace_copy(struct queue *queue, void *to, const void *from, size_t bytes) {
    if (!is_endless(to)) {
        cpu.copy(queue, to, from, bytes);
        return;
    }
    const uint32_t *words = from;
    printf("%td %zu %u %u\n", (char *)to - endless, bytes, words[0], words[bytes / 4 - 1]);
}

static void trace_fill(struct queue *queue, void *to, uint8_t value, size_t bytes) {
    (void)queue;
    printf("%td %zu %u %u\n", (char *)to - endless, bytes, value, value);
}

static void skip_digest(struct queue *queue, const struct digest_args *args) {
    (void)queue;
    (void)args;
}

static void start_tracing(struct device *device) {
    static struct ops ops = {.digest = skip_digest};
    cpu = *device;
    endless = mmap(NULL, ENDLESS_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    device->ops = &ops;
    device->memory = trace_memory;
    device->alloc = trace_alloc;
    device->free = trace_free;
    device->copy = trace_copy;
    device->fill = trace_fill;
}

static enum status load(struct device *device, struct weights_options options,
                        struct error *error) {
    struct model_config config;
    struct weights *weights = NULL;
    enum status status = model_config_load(options.folder, &config, error);
    if (status == STATUS_OK) {
        status = weights_load(device, &config, options, &weights, error);
    }
    if (status == STATUS_OK) {
        uint64_t foreseen = 0;
        status = weights_measure(&config, options, &foreseen, error);
        assert(foreseen == weights->bytes);
        struct state_layout layout;
        state_layout_init(&layout, &config, weights->fingerprint);
        printf("%" PRIu64 " %zu\n", layout.fingerprint, weights->bytes);
        weights_free(device, weights);
    }
    return status;
}

int main(int argc, char **argv) {
    struct device *device = NULL;
    struct error error;
    if (argc < 2 || device_open(DEVICE_CPU, 0, &device, &error) != STATUS_OK) {
        fputs("usage: load_model MODEL [trace] [synthetic] [fp8]\n", stderr);
        return EXIT_FAILURE;
    }
    struct weights_options options = {0};
    for (int i = 2; i < argc; i++) {
        options.synthetic |= strcmp(argv[i], "synthetic") == 0;
        options.fp8_experts |= strcmp(argv[i], "fp8") == 0;
        if (strcmp(argv[i], "trace") == 0) {
            start_tracing(device);
        }
    }
    char *folder = NULL;
    enum status status = model_folder_resolve(argv[1], &folder, &error);
    if (status == STATUS_OK) {
        options.folder = folder;
        status = load(device, options, &error);
    }
    free(folder);
    device->close(device);
    if (status != STATUS_OK) {
        fprintf(stderr, "%s\n", error.message);
    }
    return status == STATUS_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}
