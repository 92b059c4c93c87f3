#include "common/clock.h"
#include "kernels/cpu/ops.h"

void cpu_stopwatch(struct queue *queue, const struct stopwatch_args *args) {
    (void)queue;
    uint64_t now_ns = clock_now_ns();
    if (args->stops) {
        args->watch->total_ns += now_ns - args->watch->started_ns;
    } else {
        args->watch->started_ns = now_ns;
    }
}
