// --probe: what `deltad serve`, which links no CUDA, needs to know to fit its pools to the devices.
#pragma once

#include "worker/shell/options.h"

// Prints one line of JSON.
enum status probe_print(const struct worker_options *options, struct error *error);
