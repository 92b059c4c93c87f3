// Shared by the files that implement rpc.h.
#pragma once

#include <grpc/grpc.h>
#include <grpc/grpc_security.h>
#include <pthread.h>
#include <sys/queue.h>

#include "proto/rpc.h"

struct rpc {
    grpc_completion_queue *queue;
    pthread_t pump;
    struct mailbox *mailbox;
    LIST_HEAD(, rpc_call) calls;
    struct rpc_server *servers;
    size_t waits; // Completions owed to servers.
    bool stopping;
};

// The tag of one batch. Only the loop touches it: it sets `ok` and runs `done(op)`.
struct rpc_op {
    void (*done)(void *op);
    void *owner;
    bool ok;
};

struct rpc_outgoing {
    STAILQ_ENTRY(rpc_outgoing) link;
    size_t bytes;
    uint8_t data[];
};

struct rpc_call {
    struct rpc *rpc;
    LIST_ENTRY(rpc_call) link;
    grpc_call *call;
    bool serving;
    bool released; // The owner's handle is invalid. The memory goes when no batch is pending.
    int pending;
    const struct rpc_handlers *handlers;
    void *context;

    struct rpc_op open_op;
    grpc_metadata *headers; // What a client sends.
    size_t header_count;
    grpc_metadata_array metadata; // The peer's initial metadata.
    char **metadata_values;       // A served call has them as C strings too.

    struct rpc_op read_op;
    const ProtobufCMessageDescriptor *incoming_type;
    grpc_byte_buffer *incoming;
    const struct rpc_method *awaited; // Set until a served call's only request has come.
    void *awaited_context;
    bool paused;
    bool read_parked; // A read finished while paused.
    bool reads_ended;

    struct rpc_op write_op;
    STAILQ_HEAD(, rpc_outgoing) outgoing;
    grpc_byte_buffer *in_flight;
    size_t queued_bytes;
    bool writing;
    bool metadata_sent;
    bool ending; // The status, or the end of requests, follows what is queued.
    bool writes_ended;

    struct rpc_op close_op;
    bool closed;
    int cancelled;
    grpc_status_code code;
    grpc_slice details;
    grpc_metadata_array trailers;
};

struct rpc_call *rpc_call_new(struct rpc *rpc, grpc_call *call, bool serving);
void rpc_call_submit(struct rpc_call *call, const grpc_op *ops, size_t count, struct rpc_op *op);
void rpc_call_read(struct rpc_call *call);
void rpc_call_enqueue(struct rpc_call *call, const ProtobufCMessage *message);

// Cancels a call that its owner still holds, and tells the owner.
void rpc_call_abort(struct rpc_call *call, const struct error *cause);

void rpc_servers_stop(struct rpc *rpc);
void rpc_servers_cancel_calls(struct rpc *rpc);
void rpc_servers_free(struct rpc *rpc);

enum status rpc_tls_for_server(const struct rpc_tls *tls, grpc_server_credentials **credentials,
                               struct error *error);
bool rpc_tls_peer_is_named(grpc_call *call, const char *name);
enum status rpc_tls_for_channel(const struct rpc_tls *tls, grpc_channel_credentials **credentials,
                                struct error *error);

// gRPC says only that it could not listen, and takes over a unix socket that is in use.
enum status rpc_address_check_free(const char *address, struct error *error);

static inline grpc_arg rpc_integer_argument(const char *key, int value) {
    return (grpc_arg){.type = GRPC_ARG_INTEGER, .key = (char *)key, .value.integer = value};
}
