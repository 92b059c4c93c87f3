#include "worker/shell/probe.h"

#include <stdio.h>

#include "worker/shell/engine.h"

// Of the rank that has the most.
static enum status weight_bytes(const struct worker_options *options, uint64_t *most,
                                struct error *error) {
    struct worker_options rank = *options;
    enum status status = STATUS_OK;
    // Of expert-parallel ranks, that is the last.
    for (rank.group_rank = options->expert_ranks - 1;
         status == STATUS_OK && rank.group_rank < worker_group_size(options); rank.group_rank++) {
        struct engine engine = {0};
        uint64_t bytes = 0;
        status = engine_configure(&engine, &rank, error);
        if (status == STATUS_OK) {
            struct weights_options wanted = {.folder = engine.folder,
                                             .synthetic = options->synthetic_weights,
                                             .fp8_experts =
                                                 options->quantization == QUANTIZATION_FP8};
            status = weights_measure(&engine.config, wanted, &bytes, error);
        }
        *most = MAX(*most, bytes);
        engine_close(&engine);
    }
    return status;
}

enum status probe_print(const struct worker_options *options, struct error *error) {
    uint64_t bytes = 0;
    if (weight_bytes(options, &bytes, error) != STATUS_OK) {
        return error->status;
    }
    bool gpus = false;
    size_t smallest = SIZE_MAX;
    int32_t count = 1;
    for (int32_t index = 0; index < count; index++) {
        struct device *device = NULL;
        if (device_open(options->device, index, &device, error) != STATUS_OK) {
            return error->status;
        }
        size_t free_bytes = 0;
        size_t total_bytes = 0;
        device->memory(device, &free_bytes, &total_bytes);
        smallest = MIN(smallest, total_bytes);
        gpus = device->kind == DEVICE_CUDA;
        count = gpus ? device_gpu_count() : 1;
        device->close(device);
    }
    printf("{\"device\":\"%s\",\"count\":%d,\"memory_bytes\":%zu,\"weight_bytes\":%llu}\n",
           gpus ? "cuda" : "cpu", count, smallest, (unsigned long long)bytes);
    return STATUS_OK;
}
