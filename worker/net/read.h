// One step of a pull that is in flight: a direct get, or a chunk borrowed from the source's
// staging. Progress thread only.
#pragma once

#include "worker/net/link.h"
#include "worker/net/pull.h"
#include "worker/net/stage.h"

// A chunk of this worker's staging, and the ranges that are passing through it.
struct inbound {
    enum {
        INBOUND_FREE,
        INBOUND_TO_ASK,
        INBOUND_ASKED,
        INBOUND_ANSWERED,
        INBOUND_GETTING,
    } state;
    uint64_t staging_offset;
    int64_t asked_ns;
    struct stage_loan loan;
    uint64_t segment_count;
    struct segment segments[STAGE_MAX_SPANS];
};

struct read {
    struct pull *pull;
    uint64_t bytes;
    void *request;           // UCX's, while a get is in flight.
    struct inbound *inbound; // NULL for a direct get.
};

// Prepares the chunks, and has the sources' answers delivered to them.
void read_listen(struct fabric *fabric, struct inbound chunks[INBOUND_CHUNKS]);

// Starts on the front of the pull. Returns false when a staged link finds no chunk free.
bool read_start(struct read *read, struct link *link, struct pull *pull,
                struct inbound chunks[INBOUND_CHUNKS]);

// Returns true when the read has ended; if it did not deliver, its pull or its link has failed.
bool read_advance(struct read *read, struct link *link, int64_t now_ns);

// Forgets a get that UCX left pending on a closed endpoint.
void read_abandon(struct read *read);
