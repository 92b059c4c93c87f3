// The CPU back end. A sequence's results are the same bit for bit however it is batched, chunked
// or spread over threads.
#pragma once

#include "kernels/device.h"

enum status cpu_device_open(struct device **device, struct error *error);
