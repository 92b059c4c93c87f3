// One call's reads, writes and end, for both sides.
#include <assert.h>
#include <grpc/byte_buffer_reader.h>
#include <stdlib.h>
#include <string.h>

#include "common/alloc.h"
#include "common/limits.h"
#include "common/mailbox.h"
#include "proto/rpc_internal.h"

// Two bytes on the wire can stand for a whole struct, so unpacking has a bound of its own.
#define UNPACKED_BYTES ((size_t)4 * LIMIT_MESSAGE_BYTES)

static const struct rpc_handlers no_handlers;

static struct rpc_outgoing *dequeue(struct rpc_call *call) {
    struct rpc_outgoing *head = STAILQ_FIRST(&call->outgoing);
    STAILQ_REMOVE_HEAD(&call->outgoing, link);
    call->queued_bytes -= sizeof *head + head->bytes;
    return head;
}

static void free_if_idle(struct rpc_call *call) {
    if (!call->released || call->pending > 0) {
        return;
    }
    while (!STAILQ_EMPTY(&call->outgoing)) {
        free(dequeue(call));
    }
    for (size_t i = 0; call->metadata_values != NULL && i < call->metadata.count; i++) {
        free(call->metadata_values[i]);
    }
    free(call->metadata_values);
    for (size_t i = 0; i < call->header_count; i++) {
        grpc_slice_unref(call->headers[i].key);
        grpc_slice_unref(call->headers[i].value);
    }
    free(call->headers);
    grpc_byte_buffer_destroy(call->incoming);
    grpc_metadata_array_destroy(&call->metadata);
    grpc_metadata_array_destroy(&call->trailers);
    grpc_slice_unref(call->details);
    grpc_call_unref(call->call);
    LIST_REMOVE(call, link);
    free(call);
}

static void end_batch(struct rpc_call *call) {
    call->pending--;
    free_if_idle(call);
}

void rpc_call_submit(struct rpc_call *call, const grpc_op *ops, size_t count, struct rpc_op *op) {
    call->pending++;
    grpc_call_error result = grpc_call_start_batch(call->call, ops, count, op, NULL);
    assert(result == GRPC_CALL_OK);
}

// ---- The end ----

static void tell_closed(struct rpc_call *call, const struct error *result) {
    call->released = true;
    if (call->handlers->on_close != NULL) {
        call->handlers->on_close(call->context, result);
    }
}

static void tell_verdict(struct rpc_call *call) {
    if (call->released || !call->closed || !call->reads_ended) {
        return;
    }
    struct error result;
    error_set(&result, (enum status)call->code, "%.*s", (int)GRPC_SLICE_LENGTH(call->details),
              (const char *)GRPC_SLICE_START_PTR(call->details));
    tell_closed(call, &result);
}

static void on_closed(void *op) {
    struct rpc_call *call = ((struct rpc_op *)op)->owner;
    call->closed = true;
    if (!call->serving) {
        tell_verdict(call);
    } else if (!call->released) {
        struct error result;
        error_set(&result, STATUS_CANCELLED, "the client left, or its deadline passed");
        tell_closed(call, &result);
    }
    end_batch(call);
}

static void on_opened(void *op) {
    end_batch(((struct rpc_op *)op)->owner);
}

static void break_off(struct rpc_call *call, const struct error *cause) {
    call->writes_ended = true;
    grpc_call_cancel_with_status(call->call, (grpc_status_code)cause->status, cause->message, NULL);
    tell_closed(call, cause);
}

void rpc_call_abort(struct rpc_call *call, const struct error *cause) {
    call->pending++;
    break_off(call, cause);
    end_batch(call);
}

void rpc_call_cancel(struct rpc_call *call) {
    if (!call->released) {
        call->released = true;
        call->writes_ended = true;
        grpc_call_cancel(call->call, NULL);
        free_if_idle(call);
    }
}

// ---- Writing ----

static grpc_op ending_op(struct rpc_call *call) {
    if (!call->serving) {
        return (grpc_op){.op = GRPC_OP_SEND_CLOSE_FROM_CLIENT};
    }
    return (grpc_op){
        .op = GRPC_OP_SEND_STATUS_FROM_SERVER,
        .data.send_status_from_server = {.status = call->code, .status_details = &call->details},
    };
}

// gRPC takes one message at a time. The headers and the end ride along where they can.
static void write_next(struct rpc_call *call) {
    struct rpc_outgoing *head = STAILQ_FIRST(&call->outgoing);
    if (call->writing || call->writes_ended || (head == NULL && !call->ending)) {
        return;
    }
    grpc_op ops[3];
    size_t count = 0;
    if (!call->metadata_sent) {
        call->metadata_sent = true;
        ops[count++] = (grpc_op){.op = GRPC_OP_SEND_INITIAL_METADATA};
    }
    if (head != NULL) {
        grpc_slice slice =
            grpc_slice_new_with_user_data(head->data, head->bytes, free, dequeue(call));
        call->in_flight = grpc_raw_byte_buffer_create(&slice, 1);
        grpc_slice_unref(slice);
        ops[count++] = (grpc_op){.op = GRPC_OP_SEND_MESSAGE,
                                 .data.send_message.send_message = call->in_flight};
    }
    if (call->ending && STAILQ_EMPTY(&call->outgoing)) {
        call->writes_ended = true;
        ops[count++] = ending_op(call);
    }
    call->writing = true;
    rpc_call_submit(call, ops, count, &call->write_op);
}

static void on_written(void *op) {
    struct rpc_call *call = ((struct rpc_op *)op)->owner;
    call->writing = false;
    call->writes_ended = call->writes_ended || !call->write_op.ok;
    grpc_byte_buffer_destroy(call->in_flight);
    call->in_flight = NULL;
    write_next(call);
    if (!call->writing && !call->writes_ended && !call->released &&
        call->handlers->on_drained != NULL) {
        call->handlers->on_drained(call->context);
    }
    end_batch(call);
}

void rpc_call_enqueue(struct rpc_call *call, const ProtobufCMessage *message) {
    if (call->writes_ended || call->ending) {
        return;
    }
    size_t bytes = protobuf_c_message_get_packed_size(message);
    struct rpc_outgoing *outgoing = alloc_resize(NULL, 1, sizeof *outgoing + bytes);
    outgoing->bytes = protobuf_c_message_pack(message, outgoing->data);
    STAILQ_INSERT_TAIL(&call->outgoing, outgoing, link);
    call->queued_bytes += sizeof *outgoing + bytes;
}

void rpc_call_send(struct rpc_call *call, const ProtobufCMessage *message) {
    rpc_call_enqueue(call, message);
    write_next(call);
}

size_t rpc_call_queued_bytes(const struct rpc_call *call) {
    return call->queued_bytes;
}

void rpc_call_end_requests(struct rpc_call *call) {
    call->ending = true;
    write_next(call);
}

void rpc_call_finish(struct rpc_call *call, const struct error *error) {
    if (call->released) {
        return;
    }
    call->released = true;
    call->ending = true;
    if (error != NULL) {
        call->code = (grpc_status_code)error->status;
        call->details = grpc_slice_from_copied_string(error->message);
    }
    write_next(call);
}

void rpc_call_reply(struct rpc_call *call, const ProtobufCMessage *message) {
    rpc_call_enqueue(call, message);
    rpc_call_finish(call, NULL);
}

// ---- Reading ----

static void *allocate_within(void *budget_bytes, size_t bytes) {
    size_t *left_bytes = budget_bytes;
    if (bytes > *left_bytes) {
        return NULL;
    }
    *left_bytes -= bytes;
    return malloc(bytes);
}

static void release(void *budget_bytes, void *memory) {
    (void)budget_bytes;
    free(memory);
}

static ProtobufCMessage *unpack(grpc_byte_buffer *buffer, const ProtobufCMessageDescriptor *type) {
    grpc_byte_buffer_reader reader;
    if (!grpc_byte_buffer_reader_init(&reader, buffer)) {
        return NULL;
    }
    grpc_slice slice = grpc_byte_buffer_reader_readall(&reader);
    grpc_byte_buffer_reader_destroy(&reader);
    size_t left_bytes = UNPACKED_BYTES;
    ProtobufCAllocator allocator = {allocate_within, release, &left_bytes};
    ProtobufCMessage *message = protobuf_c_message_unpack(
        type, &allocator, GRPC_SLICE_LENGTH(slice), GRPC_SLICE_START_PTR(slice));
    grpc_slice_unref(slice);
    return message;
}

static void refuse_message(struct rpc_call *call, const char *fault) {
    struct error error;
    error_set(&error, STATUS_INVALID_ARGUMENT, "%s %s message", fault, call->incoming_type->name);
    if (call->serving) {
        rpc_call_finish(call, &error);
        tell_closed(call, &error);
    } else {
        break_off(call, &error);
    }
}

static void deliver_message(struct rpc_call *call) {
    ProtobufCMessage *message = unpack(call->incoming, call->incoming_type);
    grpc_byte_buffer_destroy(call->incoming);
    call->incoming = NULL;
    if (message == NULL) {
        refuse_message(call, "malformed");
        return;
    }
    const struct rpc_method *method = call->awaited;
    call->awaited = NULL;
    if (method != NULL) {
        method->on_call(call->awaited_context, call, message);
    } else {
        rpc_call_read(call);
        if (call->handlers->on_message != NULL) {
            call->handlers->on_message(call->context, message);
        }
    }
    protobuf_c_message_free_unpacked(message, NULL);
}

static void deliver_end(struct rpc_call *call) {
    call->reads_ended = true;
    if (!call->serving) {
        tell_verdict(call);
    } else if (call->awaited != NULL) {
        refuse_message(call, "missing or oversized");
    } else if (call->read_op.ok && call->handlers->on_end_of_requests != NULL) {
        call->handlers->on_end_of_requests(call->context);
    }
}

static void on_read(void *op) {
    struct rpc_call *call = ((struct rpc_op *)op)->owner;
    call->read_parked = call->paused;
    if (!call->released && !call->paused) {
        if (call->incoming != NULL) {
            deliver_message(call);
        } else {
            deliver_end(call);
        }
    }
    end_batch(call);
}

void rpc_call_read(struct rpc_call *call) {
    grpc_op op = {.op = GRPC_OP_RECV_MESSAGE, .data.recv_message.recv_message = &call->incoming};
    rpc_call_submit(call, &op, 1, &call->read_op);
}

void rpc_call_pause(struct rpc_call *call, bool paused) {
    call->paused = paused;
    if (!paused && call->read_parked) {
        call->read_parked = false;
        call->pending++;
        mailbox_post(call->rpc->mailbox, on_read, &call->read_op);
    }
}

// ---- The start ----

struct rpc_call *rpc_call_new(struct rpc *rpc, grpc_call *handle, bool serving) {
    struct rpc_call *call = alloc_array(1, sizeof *call);
    call->rpc = rpc;
    call->call = handle;
    call->serving = serving;
    call->handlers = &no_handlers;
    call->open_op = (struct rpc_op){.done = on_opened, .owner = call};
    call->read_op = (struct rpc_op){.done = on_read, .owner = call};
    call->write_op = (struct rpc_op){.done = on_written, .owner = call};
    call->close_op = (struct rpc_op){.done = on_closed, .owner = call};
    call->details = grpc_empty_slice();
    STAILQ_INIT(&call->outgoing);
    LIST_INSERT_HEAD(&rpc->calls, call, link);
    return call;
}

void rpc_call_attach(struct rpc_call *call, const struct rpc_handlers *handlers, void *context) {
    call->handlers = handlers != NULL ? handlers : &no_handlers;
    call->context = context;
}

const char *rpc_call_metadata(const struct rpc_call *call, const char *key) {
    for (size_t i = 0; call->metadata_values != NULL && i < call->metadata.count; i++) {
        if (grpc_slice_str_cmp(call->metadata.metadata[i].key, key) == 0) {
            return call->metadata_values[i];
        }
    }
    return NULL;
}
