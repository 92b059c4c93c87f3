#include "daemon/serve/layout.h"

#include "common/arith.h"

#define GB 1e9
// What a worker wants beside its weights, for scratch memory and a useful cache.
#define LEAST_ROOM_BYTES (2 * GB)
#define AMPLE_ROOM_BYTES (12 * GB)

static bool fits(const struct devices *devices, double memory_share, int32_t workers) {
    double weight_bytes = devices->weight_bytes;
    double room_bytes =
        MIN(weight_bytes + (devices->gpus ? LEAST_ROOM_BYTES : 0), AMPLE_ROOM_BYTES);
    int32_t most_sharers = CEIL_DIV(workers, devices->count);
    return most_sharers == 1 ||
           most_sharers * (weight_bytes + room_bytes) <= memory_share * devices->memory_bytes;
}

enum status layout_fit(struct layout *layout, const struct devices *devices, double memory_share,
                       struct error *error) {
    if (layout->decode < 0) {
        int32_t prefill = layout->prefill >= 0 ? layout->prefill : devices->count / 2;
        layout->decode = MAX(1, devices->count - prefill);
    }
    if (layout->prefill < 0) {
        layout->prefill =
            MAX(devices->count - layout->decode, fits(devices, memory_share, layout->decode + 1));
    }
    int32_t sharers = layout_sharers(layout, devices, 0);
    double usable_bytes = (devices->gpus ? memory_share : 1) * devices->memory_bytes;
    if (sharers > 1 && sharers * devices->weight_bytes > usable_bytes) {
        return error_set(
            error, STATUS_RESOURCE_EXHAUSTED,
            "%d workers with %.1f GB of weights each do not fit in the %.1f GB that "
            "one device offers; lower --prefill or --decode, or try --quantization fp8",
            sharers, devices->weight_bytes / GB, usable_bytes / GB);
    }
    return STATUS_OK;
}

int32_t layout_device(const struct devices *devices, int32_t worker) {
    return worker % devices->count;
}

int32_t layout_sharers(const struct layout *layout, const struct devices *devices, int32_t worker) {
    int32_t workers = layout->prefill + layout->decode;
    return CEIL_DIV(workers - layout_device(devices, worker), devices->count);
}
