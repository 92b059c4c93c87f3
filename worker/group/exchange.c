#include "worker/group/carrier.h"

#ifndef DELTAD_HAS_NCCL
enum status carrier_open_nccl(struct group *group, struct device *device,
                              struct exchange **exchange, struct error *error) {
    (void)group;
    (void)device;
    (void)exchange;
    return error_set(error, STATUS_FAILED_PRECONDITION,
                     "a group of GPUs needs NCCL, which this build lacks; install libnccl-dev and "
                     "build again");
}
#endif

enum status exchange_open(struct group *group, const struct net_config *config,
                          struct exchange **exchange, struct error *error) {
    return config->device->kind == DEVICE_CUDA
               ? carrier_open_nccl(group, config->device, exchange, error)
               : carrier_open_ucx(group, config, exchange, error);
}

void exchange_close(struct exchange *exchange) {
    exchange->close(exchange);
}

void exchange_start(struct exchange *exchange, struct queue *queue,
                    const struct transfer *transfers, size_t count) {
    exchange->start(exchange, queue, transfers, count);
}

void exchange_finish(struct exchange *exchange, struct queue *queue) {
    exchange->finish(exchange, queue);
}
