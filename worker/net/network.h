// Which RDMA port or network interface carries state. Choosing it needs neither UCX nor the pools.
#pragma once

#include "worker/net/net.h"
#include "worker/net/verbs.h"

#define MEMLOCK_REMEDY                                                                             \
    "raise the locked-memory limit (ulimit -l unlimited, LimitMEMLOCK=infinity or CAP_IPC_LOCK)"

enum {
    LEAST_LOCKED_BYTES = 128 << 20 // The staging region, and as much again for UCX's own buffers.
};

struct network {
    int32_t port_count;
    struct verbs_port ports[VERBS_MAX_PORTS];
    const struct verbs_port *port; // The one in use, or NULL.
    struct error port_trouble;     // Why there is none.
};

// `network` starts zeroed. Having no port is a failure only if `config` asks for one.
enum status network_choose(struct network *network, const struct net_config *config,
                           struct error *error);
