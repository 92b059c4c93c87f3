#include "kernels/device.h"

#include "kernels/cpu/device.h"
#include "kernels/cuda/device.h"

#ifndef DELTAD_HAS_CUDA
enum status cuda_gpu_count(int32_t *count, struct error *error) {
    (void)error;
    *count = 0;
    return STATUS_OK;
}

enum status cuda_device_open(int32_t index, struct device **device, struct error *error) {
    (void)index;
    (void)device;
    return error_set(error, STATUS_FAILED_PRECONDITION,
                     "this build has no CUDA back end; build it again with nvcc on the PATH, or "
                     "pass --device cpu");
}
#endif

int32_t device_gpu_count(void) {
    int32_t count = 0;
    struct error error;
    return cuda_gpu_count(&count, &error) == STATUS_OK ? count : 0;
}

enum status device_open(enum device_kind kind, int32_t index, struct device **device,
                        struct error *error) {
    int32_t gpus = 0;
    if (kind != DEVICE_CPU && cuda_gpu_count(&gpus, error) != STATUS_OK) {
        return error->status;
    }
    if (kind == DEVICE_CUDA || gpus > 0) {
        return cuda_device_open(index, device, error);
    }
    return cpu_device_open(device, error);
}
