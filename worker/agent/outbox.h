// The events that wait to go to one coordinator, already encoded.
#pragma once

#include "proto/worker.pb-c.h"
#include "worker/core/actions.h"

struct outbox {
    ProtobufCBinaryData *events;
    size_t count;
    size_t capacity;
    size_t bytes;
};

// Sets `field` of a new event to `message`, and adds the event.
#define OUTBOX_ADD(outbox, event_id, KIND, field, message)                                         \
    outbox_add(outbox, (Deltad__Worker__Event){                                                    \
                           .base = PROTOBUF_C_MESSAGE_INIT(&deltad__worker__event__descriptor),    \
                           .id = (event_id),                                                       \
                           .kind_case = DELTAD__WORKER__EVENT__KIND_##KIND,                        \
                           .field = (message),                                                     \
                       })

void outbox_add(struct outbox *outbox, Deltad__Worker__Event event);

// `hello` gives the sizes of slots and pages.
void outbox_add_report(struct outbox *outbox, const struct report *report,
                       const Deltad__Worker__Hello *hello);

void outbox_clear(struct outbox *outbox);
