#include "worker/net/stage.h"

#include <string.h>

#include "common/clock.h"
#include "common/log.h"

bool stage_read(void *message, size_t bytes, const void *data, size_t data_bytes,
                const ucp_am_recv_param_t *parameters) {
    if (data_bytes != bytes || (parameters->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV)) {
        return false;
    }
    memcpy(message, data, bytes);
    return true;
}

static bool ask_is_valid(const struct stage_ask *ask, const struct identity *self) {
    if (ask->source_id != self->id || ask->span_count > STAGE_MAX_SPANS || ask->loan_ns <= 0 ||
        ask->loan_ns > STAGE_MAX_LOAN_NS) {
        return false;
    }
    uint64_t bytes = 0;
    for (uint64_t i = 0; i < ask->span_count; i++) {
        if (!span_fits(&ask->spans[i], self)) {
            return false;
        }
        bytes += ask->spans[i].bytes;
    }
    return bytes <= CHUNK_BYTES;
}

static bool gather(struct fabric *fabric, const struct stage_ask *ask, int64_t chunk) {
    struct device *device = fabric->config.device;
    uint8_t *to = fabric->regions[REGION_STAGING].base + chunk * CHUNK_BYTES;
    for (const struct span *span = ask->spans; span < ask->spans + ask->span_count; span++) {
        device->copy(fabric->queue, to, fabric->regions[span->pool].base + span->offset,
                     span->bytes);
        to += span->bytes;
    }
    struct error error;
    if (device->wait(fabric->queue, &error) != STATUS_OK) {
        log_error("cannot stage state for a peer: %s", error.message);
        return false;
    }
    return true;
}

static struct stage_loan lend(struct stage *stage, const struct stage_ask *ask) {
    if (!ask_is_valid(ask, &stage->fabric->self)) {
        return (struct stage_loan){.tag = ask->tag, .chunk = STAGE_REFUSED};
    }
    int64_t now_ns = clock_now_ns();
    for (int64_t chunk = 0; chunk < OUTBOUND_CHUNKS; chunk++) {
        if (stage->loans[chunk].due_ns > now_ns) {
            continue;
        }
        if (!gather(stage->fabric, ask, chunk)) {
            return (struct stage_loan){.tag = ask->tag, .chunk = STAGE_REFUSED};
        }
        stage->loans[chunk].ticket = ++stage->last_ticket;
        stage->loans[chunk].due_ns = now_ns + ask->loan_ns;
        return (struct stage_loan){ask->tag, stage->last_ticket, chunk};
    }
    return (struct stage_loan){.tag = ask->tag, .chunk = STAGE_BUSY};
}

// It answers at once, since the reply endpoint may be gone after the next progress call.
static ucs_status_t on_ask(void *context, const void *header, size_t header_bytes, void *data,
                           size_t bytes, const ucp_am_recv_param_t *parameters) {
    (void)header;
    (void)header_bytes;
    struct stage_ask ask;
    if (stage_read(&ask, sizeof(ask), data, bytes, parameters) &&
        (parameters->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP)) {
        struct stage_loan loan = lend(context, &ask);
        fabric_send(parameters->reply_ep, STAGE_LOAN, 0, &loan, sizeof(loan));
    }
    return UCS_OK;
}

static ucs_status_t on_return(void *context, const void *header, size_t header_bytes, void *data,
                              size_t bytes, const ucp_am_recv_param_t *parameters) {
    (void)header;
    (void)header_bytes;
    struct stage *stage = context;
    struct stage_loan loan;
    if (stage_read(&loan, sizeof(loan), data, bytes, parameters) && loan.chunk >= 0 &&
        loan.chunk < OUTBOUND_CHUNKS && stage->loans[loan.chunk].ticket == loan.ticket) {
        stage->loans[loan.chunk].due_ns = 0;
    }
    return UCS_OK;
}

void stage_serve(struct stage *stage, struct fabric *fabric) {
    stage->fabric = fabric;
    fabric_listen(fabric, STAGE_ASK, on_ask, stage);
    fabric_listen(fabric, STAGE_RETURN, on_return, stage);
}
