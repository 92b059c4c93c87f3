#include "worker/net/link.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    // A get is the unit of cancellation and of progress, so none should take long.
    MAX_GET_BYTES = 4 << 20,
    MAX_CUDA_IPC_GET_BYTES = 128 << 20,
    // Shared memory may carry gets as messages of 8 KiB, through the receiver's queue. UCX never
    // frees an endpoint to a process that died with that queue full, so each link takes at most 40
    // of its 256 places: 4 for the answer to each get, and 1 for each get the other way.
    MAX_SHM_GET_BYTES = 32 << 10,
    MAX_SHM_READS = 8,
    MOST_BACKLOG_POLLS = 256, // Each reads at least one place of that queue.
};

// The kinds of transport that UCX chose for an endpoint.
struct lanes {
    bool tcp;
    bool shm;
    bool cuda_ipc;
    bool rdma;
    bool rdma_carries_host_gets; // Older versions prefer the port to shared memory's emulation.
};

static bool is_named(const char *name, const char *transport) {
    return strncmp(name, transport, strlen(transport)) == 0;
}

static void note_lane(struct lanes *lanes, const char *line) {
    char name[32];
    if (sscanf(line, "# lane[%*[0-9]]: %*[0-9]:%31[^/]", name) != 1) {
        return;
    }
    if (is_named(name, "tcp")) {
        lanes->tcp = true;
    } else if (is_named(name, "cuda_ipc")) {
        lanes->cuda_ipc = true;
    } else if (is_named(name, "rc_") || is_named(name, "dc_") || is_named(name, "ud_") ||
               is_named(name, "srd")) {
        lanes->rdma = true;
        lanes->rdma_carries_host_gets |= strstr(line, " rma#") != NULL;
    } else if (is_named(name, "sysv") || is_named(name, "cma") || is_named(name, "self")) {
        lanes->shm = true;
    }
}

// UCX 1.13 has no query for this; the printed form is the same up to 1.22.
static struct lanes read_lanes(ucp_ep_h endpoint) {
    char *text = NULL;
    size_t length;
    FILE *stream = open_memstream(&text, &length);
    assert(stream != NULL);
    ucp_ep_print_info(endpoint, stream);
    fclose(stream);

    struct lanes lanes = {0};
    for (char *rest = text; rest != NULL;) {
        note_lane(&lanes, strsep(&rest, "\n"));
    }
    free(text);
    return lanes;
}

// A CUDA IPC lane is no proof: the peer's GPU may be hidden from us, or have no path to ours.
static bool map_pools(const struct link *link) {
    for (int i = 0; i < NET_MAX_POOLS; i++) {
        void *mapped;
        if (link->remote[i].key != NULL &&
            ucp_rkey_ptr(link->remote[i].key, link->remote[i].base, &mapped) != UCS_OK) {
            return false;
        }
    }
    return true;
}

static bool port_reaches(uint64_t flags) {
    return !(flags & OFFER_ON_GPU) || (flags & OFFER_GPU_DIRECT);
}

// Where UCX has no direct path to GPU memory it would emulate one, far slower than our staging.
static void choose_route(struct link *link, uint64_t peer_flags) {
    struct lanes lanes = read_lanes(link->endpoint);
    uint64_t own_flags = link->fabric->self.flags;
    uint64_t both = own_flags & peer_flags;
    link->max_get_bytes = MAX_GET_BYTES;
    link->max_reads = LINK_MAX_READS;
    if (lanes.tcp) {
        link->transport = "tcp";
    } else {
        link->transport = lanes.shm && !lanes.rdma_carries_host_gets ? "shm" : "rdma";
    }

    if (!(both & OFFER_DIRECT)) {
        link->staged = true;
    } else if ((both & OFFER_ON_GPU) && lanes.cuda_ipc && map_pools(link)) {
        link->transport = "cuda_ipc";
        link->max_get_bytes = MAX_CUDA_IPC_GET_BYTES;
    } else if ((own_flags | peer_flags) & OFFER_ON_GPU) {
        link->staged = !(lanes.rdma && port_reaches(own_flags) && port_reaches(peer_flags));
        link->transport = link->staged ? link->transport : "rdma";
    } else if (strcmp(link->transport, "shm") == 0) {
        link->max_get_bytes = MAX_SHM_GET_BYTES;
        link->max_reads = MAX_SHM_READS;
    }
}

void link_fail(struct link *link, ucs_status_t status) {
    if (link->error.status != STATUS_OK) {
        return;
    }
    const char *remedy = status != UCS_ERR_UNREACHABLE
                             ? ""
                             : "; if it is alive, the two share neither memory nor an RDMA "
                               "network: see --transport and deltactl doctor";
    error_set(&link->error, STATUS_UNAVAILABLE, "cannot read from the source worker (%s)%s",
              ucs_status_string(status), remedy);
}

static void on_failure(void *link, ucp_ep_h endpoint, ucs_status_t status) {
    (void)endpoint;
    link_fail(link, status);
}

// UCX pairs a new endpoint with the peer's own request to connect, and aborts if that was still
// unread and the peer has since given it up. A worker that wakes from a freeze has such requests.
static void read_backlog(struct fabric *fabric) {
    int polls = 0;
    while (polls < MOST_BACKLOG_POLLS && ucp_worker_progress(fabric->worker) > 0) {
        polls++;
    }
}

void link_open(struct link *link, struct fabric *fabric, const struct identity *peer) {
    *link = (struct link){.fabric = fabric, .peer_id = peer->id, .transport = "none"};
    ucp_ep_params_t parameters = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .address = peer->address.data,
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = {on_failure, link},
    };
    read_backlog(fabric);
    ucp_ep_h endpoint;
    ucs_status_t status = fabric_connect(fabric, &parameters, &endpoint);
    if (status != UCS_OK) {
        link_fail(link, status);
        return;
    }
    link->endpoint = endpoint;
    for (int i = 0; i < REGION_COUNT; i++) {
        const struct offer_region *region = &peer->regions[i];
        link->remote[i].base = region->base;
        link->remote[i].bytes = region->bytes;
        if (region->key.bytes == 0 ||
            (i != REGION_STAGING && !(fabric->self.flags & OFFER_DIRECT))) {
            continue;
        }
        status = ucp_ep_rkey_unpack(endpoint, region->key.data, &link->remote[i].key);
        if (status != UCS_OK) {
            link_fail(link, status);
            return;
        }
    }
    choose_route(link, peer->flags);
}

void *link_get(struct link *link, const struct span *from, int32_t to_region, uint64_t to_offset) {
    const struct region *to = &link->fabric->regions[to_region];
    ucp_request_param_t parameters = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_MEMH | UCP_OP_ATTR_FIELD_MEMORY_TYPE,
        .memory_type = to->type,
        .memh = to->handle,
    };
    ucs_status_ptr_t request = ucp_get_nbx(link->endpoint, to->base + to_offset, from->bytes,
                                           link->remote[from->pool].base + from->offset,
                                           link->remote[from->pool].key, &parameters);
    if (UCS_PTR_IS_ERR(request)) {
        link_fail(link, UCS_PTR_STATUS(request));
        return NULL;
    }
    return request;
}

bool link_close(struct link *link, int64_t now_ns) {
    if (link->endpoint != NULL) {
        ucp_request_param_t parameters = {
            .op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
            .flags = UCP_EP_CLOSE_FLAG_FORCE,
        };
        ucs_status_ptr_t request = ucp_ep_close_nbx(link->endpoint, &parameters);
        link->closing = UCS_PTR_IS_PTR(request) ? request : NULL;
        link->endpoint = NULL;
        link->closed_ns = now_ns;
    }
    if (link->closing != NULL && ucp_request_check_status(link->closing) != UCS_INPROGRESS) {
        ucp_request_free(link->closing);
        link->closing = NULL;
    }
    return link->closing == NULL;
}

void link_release(struct link *link) {
    if (link->closing != NULL) {
        ucp_request_free(link->closing);
    }
    for (int i = 0; i < REGION_COUNT; i++) {
        if (link->remote[i].key != NULL) {
            ucp_rkey_destroy(link->remote[i].key);
        }
    }
}
