// This process's end of UCX: the transports that it may use, and its registered memory.
#pragma once

#include <ucp/api/ucp.h>

#include "worker/net/network.h"
#include "worker/net/offer.h"

enum {
    // The staging region is the chunks that peers read, and then those that this worker reads into.
    CHUNK_BYTES = 2 << 20,
    OUTBOUND_CHUNKS = 16,
    INBOUND_CHUNKS = 16,
    STAGING_BYTES = (OUTBOUND_CHUNKS + INBOUND_CHUNKS) * CHUNK_BYTES,

    // Device memory for the gets that warm a new link up. It is in no offer.
    REGION_SCRATCH = REGION_COUNT,
    SCRATCH_BYTES = 256 << 10,
};

_Static_assert(LEAST_LOCKED_BYTES == 2 * STAGING_BYTES, "the trial follows the staging region");

struct region {
    uint8_t *base;
    uint64_t bytes;
    ucs_memory_type_t type;
    ucp_mem_h handle; // NULL for memory that is only reached through staging.
    void *key;
};

struct fabric {
    struct net_config config;
    struct queue *queue; // For copies to and from staging.
    struct region regions[REGION_SCRATCH + 1];
    struct identity self;
    struct network network;

    ucp_context_h context;
    ucp_worker_h worker;
    ucp_address_t *address;
    bool knows_gpu_memory; // This UCX was built with CUDA, and may use it.
};

// `fabric` starts zeroed. Close it after a failure too.
enum status fabric_open(struct fabric *fabric, const struct net_config *config,
                        struct error *error);
void fabric_close(struct fabric *fabric);

// Makes a new UCX worker, which peers take for another source with the same memory. The old one's
// endpoints and handlers go with it. A failure changes nothing.
ucs_status_t fabric_renew(struct fabric *fabric);

ucs_status_t fabric_connect(struct fabric *fabric, const ucp_ep_params_t *parameters,
                            ucp_ep_h *endpoint);

// Sends a copy of a small message. A failure shows as the endpoint's, or as a silent peer.
void fabric_send(ucp_ep_h endpoint, unsigned id, uint32_t flags, const void *data, size_t bytes);

// `handler` runs inside ucp_worker_progress.
void fabric_listen(struct fabric *fabric, unsigned id, ucp_am_recv_callback_t handler,
                   void *context);
