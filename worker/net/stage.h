// Staging, for pools that a get cannot reach. The receiver asks for up to a chunk of ranges; the
// source gathers them into pinned memory and lends the chunk; the receiver gets it and hands it
// back. A loan also ends by itself, so a dead receiver holds nothing, and a receiver keeps only
// what it read before the loan could have ended. Memory is bounded whatever the size of a pull.
#pragma once

#include "common/clock.h"
#include "worker/net/fabric.h"

#define STAGE_MAX_LOAN_NS (3600 * NS_PER_S)

enum stage_message {
    STAGE_ASK = 1,
    STAGE_LOAN,
    STAGE_RETURN,
};

enum {
    STAGE_MAX_SPANS = 64,
    STAGE_BUSY = -1,
    STAGE_REFUSED = -2,
};

struct stage_ask {
    uint64_t source_id;
    uint64_t tag;
    int64_t loan_ns;
    uint64_t span_count;
    struct span spans[STAGE_MAX_SPANS];
};

// The answer to an ask, and what the receiver sends back.
struct stage_loan {
    uint64_t tag;
    uint64_t ticket;
    int64_t chunk; // An index, STAGE_BUSY or STAGE_REFUSED.
};

// The source's side. It belongs to the progress thread.
struct stage {
    struct fabric *fabric;
    uint64_t last_ticket;
    struct {
        uint64_t ticket;
        int64_t due_ns;
    } loans[OUTBOUND_CHUNKS];
};

// `stage` starts zeroed. Loans outlast a second call, which a renewed fabric needs.
void stage_serve(struct stage *stage, struct fabric *fabric);

// Copies a message of exactly `bytes` out of a handler's arguments.
bool stage_read(void *message, size_t bytes, const void *data, size_t data_bytes,
                const ucp_am_recv_param_t *parameters);
