// A back end: memory, ordered queues of work, and the operations. A device may be used from any
// thread; a queue, and what was made from it, from one thread at a time.
#pragma once

#include "common/status.h"
#include "kernels/ops.h"

enum device_kind {
    DEVICE_AUTO,
    DEVICE_CPU,
    DEVICE_CUDA,
};

struct recording; // Enqueued work, kept to be replayed.
struct fence;     // A point in a queue that the host can wait for.

struct device {
    enum device_kind kind;
    int32_t index;
    char name[128];
    char pci_address[32]; // Empty for the CPU.
    const struct ops *ops;

    void (*close)(struct device *device);
    // Makes this the calling thread's GPU, for libraries that call CUDA themselves. NULL on the
    // CPU.
    void (*bind_thread)(struct device *device);
    void (*memory)(struct device *device, size_t *free_bytes, size_t *total_bytes);
    // Both give 256-byte aligned memory with any contents, or NULL. Pinned memory is host memory
    // that copies can use without blocking.
    void *(*alloc)(struct device *device, size_t bytes);
    void (*free)(struct device *device, void *memory);
    void *(*alloc_pinned)(struct device *device, size_t bytes);
    void (*free_pinned)(struct device *device, void *memory);

    // With NULL limits the queue has no scratch memory: it copies, fills, digests and randomizes.
    // The CPU's queues do their work inside the call that enqueues it.
    enum status (*queue_open)(struct device *device, const struct op_limits *limits,
                              struct queue **queue, struct error *error);
    void (*queue_close)(struct queue *queue);
    // Between any two of host and device memory.
    void (*copy)(struct queue *queue, void *to, const void *from, size_t bytes);
    void (*fill)(struct queue *queue, void *to, uint8_t value, size_t bytes);
    // Waits for all enqueued work. After a failure the queue is of no further use.
    enum status (*wait)(struct queue *queue, struct error *error);

    struct fence *(*fence_open)(struct queue *queue);
    void (*fence_close)(struct fence *fence);
    void (*fence_set)(struct queue *queue, struct fence *fence);
    enum status (*fence_wait)(struct queue *queue, struct fence *fence, struct error *error);

    // Both NULL on the CPU. What a queue is given after `follow` waits for another queue's fence.
    // `stream` gives its cudaStream_t, for libraries that enqueue work themselves.
    void (*follow)(struct queue *queue, struct fence *fence);
    void *(*stream)(struct queue *queue);

    // NULL on a back end that gains nothing from replay. Work enqueued between the first two is
    // kept and not run.
    void (*record_begin)(struct queue *queue);
    struct recording *(*record_end)(struct queue *queue);
    void (*replay)(struct queue *queue, struct recording *recording);
    void (*recording_close)(struct recording *recording);
};

// The GPUs that this process can use: 0 with no working driver or no CUDA back end.
int32_t device_gpu_count(void);

// DEVICE_AUTO takes GPU `index` if there is any GPU, and the CPU otherwise. A GPU that this build
// cannot serve is an error, never a silent fall-back.
enum status device_open(enum device_kind kind, int32_t index, struct device **device,
                        struct error *error);
