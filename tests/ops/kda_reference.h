// KDA as the model defines it, token by token and in double. It judges both back ends.
#pragma once

#include "kernels/ops.h"

// All of `args` is host memory. The outputs go to `out`, unrounded, and not to args->out.
void kda_reference(const struct kda_args *args, float *out);
