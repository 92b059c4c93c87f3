// The libraries behind an exchange.
#pragma once

#include "worker/group/exchange.h"

// Each carrier's own state begins with this.
struct exchange {
    void (*start)(struct exchange *exchange, struct queue *queue, const struct transfer *transfers,
                  size_t count);
    void (*finish)(struct exchange *exchange, struct queue *queue);
    void (*close)(struct exchange *exchange);
};

enum status carrier_open_ucx(struct group *group, const struct net_config *config,
                             struct exchange **exchange, struct error *error);
enum status carrier_open_nccl(struct group *group, struct device *device,
                              struct exchange **exchange, struct error *error);
