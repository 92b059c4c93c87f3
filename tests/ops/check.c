#include "tests/ops/check.h"

#include <math.h>

const enum device_kind check_cpu = DEVICE_CPU;
const enum device_kind check_cuda = DEVICE_CUDA;

enum device_kind check_kind(void **state) {
    enum device_kind kind = *(const enum device_kind *)*state;
    if (kind == DEVICE_CUDA && device_gpu_count() == 0) {
        print_message("needs a GPU\n");
        skip();
    }
    return kind;
}

void check_close(const char *what, const float *got, const float *want, size_t count,
                 double bound) {
    double error = relative_error(got, want, count);
    print_message("%s: error %.2e\n", what, error);
    if (error <= bound) {
        return;
    }
    size_t worst = 0;
    for (size_t i = 0; i < count && isfinite(got[worst] - want[worst]); i++) {
        if (!(fabsf(got[i] - want[i]) <= fabsf(got[worst] - want[worst]))) {
            worst = i;
        }
    }
    fail_msg("%s: above %.2e; element %zu of %zu is %g, not %g", what, bound, worst, count,
             got[worst], want[worst]);
}
