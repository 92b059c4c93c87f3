// Times work on the device, so that it can be part of a graph and nothing waits for the host.
#include "kernels/cuda/ops.cuh"
#include "kernels/cuda/ptx.cuh"

static __global__ void stopwatch_kernel(stopwatch_args args) {
    let_next_kernel_start();
    wait_for_prior_kernels();
    uint64_t now_ns;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now_ns));
    if (args.stops) {
        args.watch->total_ns += now_ns - min(now_ns, args.watch->started_ns);
    } else {
        args.watch->started_ns = now_ns;
    }
}

void cuda_stopwatch(struct queue *queue, const struct stopwatch_args *args) {
    launch(queue, stopwatch_kernel, {1, 1}, *args);
}
