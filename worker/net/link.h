// A connection to one source, and the route that bytes take over it. Progress thread only.
#pragma once

#include "worker/net/fabric.h"

enum {
    LINK_MAX_READS = 128
};

struct link {
    struct fabric *fabric;
    uint64_t peer_id;
    ucp_ep_h endpoint; // NULL once closing has begun.
    void *closing;
    int64_t closed_ns;
    struct {
        uint64_t base;
        uint64_t bytes;
        ucp_rkey_h key;
    } remote[REGION_COUNT];

    const char *transport;
    bool staged;
    uint64_t max_get_bytes;
    int32_t max_reads;  // In flight at once.
    struct error error; // The first failure. A link that has one is of no further use.
};

// A failure is left in link->error. The link must not move afterwards.
void link_open(struct link *link, struct fabric *fabric, const struct identity *peer);

// Records a failure that UCX reported, unless there already is one.
void link_fail(struct link *link, ucs_status_t status);

// Returns a UCX request, or NULL when the get has already ended or has failed the link.
void *link_get(struct link *link, const struct span *from, int32_t to_region, uint64_t to_offset);

// Tears the connection down without waiting for the peer. Call it until it returns true.
bool link_close(struct link *link, int64_t now_ns);

void link_release(struct link *link);
