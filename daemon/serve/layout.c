#include "daemon/serve/layout.h"

#include "common/arith.h"
#include "common/limits.h"

#define GB 1e9
// What a worker wants beside its weights, for scratch memory and a useful cache.
#define LEAST_ROOM_BYTES (2 * GB)
#define AMPLE_ROOM_BYTES (12 * GB)

static int32_t pool_workers(struct pool_layout pool) {
    return pool.replicas * pool.ranks;
}

int32_t layout_workers(const struct layout *layout) {
    return pool_workers(layout->prefill) + pool_workers(layout->decode);
}

// On the first device, which has the most.
static double shared_weight_bytes(const struct layout *layout, const struct devices *devices) {
    int32_t prefillers = CEIL_DIV(pool_workers(layout->prefill), devices->count);
    return prefillers * layout->prefill.weight_bytes +
           (layout_sharers(layout, devices, 0) - prefillers) * layout->decode.weight_bytes;
}

// Groups that took turns on GPUs would keep each other's ranks waiting.
static bool fits_one_prefill(struct layout layout, const struct devices *devices,
                             double memory_share) {
    layout.prefill.replicas = 1;
    int32_t sharers = layout_sharers(&layout, devices, 0);
    double weight_bytes = shared_weight_bytes(&layout, devices);
    double room_bytes = MIN(weight_bytes + (devices->gpus ? sharers * LEAST_ROOM_BYTES : 0),
                            sharers * AMPLE_ROOM_BYTES);
    bool gpu_groups = devices->gpus && layout.prefill.ranks * layout.decode.ranks > 1;
    return sharers == 1 ||
           (!gpu_groups && weight_bytes + room_bytes <= memory_share * devices->memory_bytes);
}

enum status layout_fit(struct layout *layout, const struct devices *devices, double memory_share,
                       struct error *error) {
    struct pool_layout *prefill = &layout->prefill;
    struct pool_layout *decode = &layout->decode;
    if (prefill->pipelined && prefill->replicas < 0) { // It was asked for, so there is one.
        int32_t devices_left =
            decode->replicas < 0 ? devices->count / 2 : devices->count - pool_workers(*decode);
        prefill->replicas = MAX(1, devices_left / prefill->ranks);
    }
    if (decode->replicas < 0) {
        int32_t replicas =
            prefill->replicas >= 0 ? prefill->replicas : devices->count / 2 / prefill->ranks;
        decode->replicas = MAX(1, (devices->count - replicas * prefill->ranks) / decode->ranks);
    }
    if (prefill->replicas < 0) {
        prefill->replicas = MAX((devices->count - pool_workers(*decode)) / prefill->ranks,
                                fits_one_prefill(*layout, devices, memory_share));
    }
    if (layout_workers(layout) > LIMIT_WORKERS) {
        return error_set(error, STATUS_INVALID_ARGUMENT, "that is %d workers, and the limit is %d",
                         layout_workers(layout), LIMIT_WORKERS);
    }
    int32_t sharers = layout_sharers(layout, devices, 0);
    double weight_bytes = shared_weight_bytes(layout, devices);
    double usable_bytes = (devices->gpus ? memory_share : 1) * devices->memory_bytes;
    if (sharers > 1 && weight_bytes > usable_bytes) {
        return error_set(
            error, STATUS_RESOURCE_EXHAUSTED,
            "%d workers with %.1f GB of weights each do not fit in the %.1f GB that "
            "one device offers; lower --prefill or --decode, or try --quantization fp8",
            sharers, weight_bytes / sharers / GB, usable_bytes / GB);
    }
    return STATUS_OK;
}

int32_t layout_device(const struct devices *devices, int32_t worker) {
    return worker % devices->count;
}

int32_t layout_sharers(const struct layout *layout, const struct devices *devices, int32_t worker) {
    return CEIL_DIV(layout_workers(layout) - layout_device(devices, worker), devices->count);
}
