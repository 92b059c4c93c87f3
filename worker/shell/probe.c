#include "worker/shell/probe.h"

#include <stdio.h>
#include <stdlib.h>

#include "common/model_folder.h"
#include "worker/model/weights.h"

static enum status weight_bytes(const struct worker_options *options, uint64_t *bytes,
                                struct error *error) {
    char *folder = NULL;
    if (model_folder_resolve(options->model, &folder, error) != STATUS_OK) {
        return error->status;
    }
    struct model_config config;
    enum status status = model_config_load(folder, &config, error);
    if (status == STATUS_OK) {
        int32_t ranks = (int32_t)options->expert_ranks; // The last holds the most.
        status = model_config_split(&config, (struct expert_split){ranks, ranks - 1}, error);
    }
    if (status == STATUS_OK) {
        struct weights_options wanted = {.folder = folder,
                                         .synthetic = options->synthetic_weights,
                                         .fp8_experts = options->quantization == QUANTIZATION_FP8};
        status = weights_measure(&config, wanted, bytes, error);
    }
    free(folder);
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
