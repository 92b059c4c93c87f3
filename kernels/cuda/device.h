#pragma once

#include "kernels/device.h"

// Fails only where a GPU is present and unusable, such as with a driver that is too old.
enum status cuda_gpu_count(int32_t *count, struct error *error);
enum status cuda_device_open(int32_t index, struct device **device, struct error *error);
