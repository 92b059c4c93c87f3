#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "common/address.h"
#include "common/alloc.h"
#include "common/arith.h"
#include "common/limits.h"
#include "proto/rpc_internal.h"

enum {
    KEEPALIVE_MS = 15000, // A client that answers no ping within twice this is taken for gone.
    LEAST_PING_INTERVAL_MS = 100,
};

struct route {
    const struct rpc_method *method;
    void *context;
};

struct rpc_server {
    struct rpc *rpc;
    struct rpc_server *next;
    struct rpc_server_options options;
    char *address;
    grpc_server *server;
    struct route *routes;
    size_t route_count;

    struct rpc_op arrival_op;
    grpc_call *arrival;
    grpc_call_details details;
    grpc_metadata_array metadata;
    struct rpc_op stop_op;
};

static void await_call(struct rpc_server *server) {
    struct rpc *rpc = server->rpc;
    rpc->waits++;
    grpc_call_details_init(&server->details);
    grpc_metadata_array_init(&server->metadata);
    grpc_call_error result =
        grpc_server_request_call(server->server, &server->arrival, &server->details,
                                 &server->metadata, rpc->queue, rpc->queue, &server->arrival_op);
    assert(result == GRPC_CALL_OK);
}

static char *slice_string(grpc_slice slice) {
    return alloc_printf("%.*s", (int)GRPC_SLICE_LENGTH(slice),
                        (const char *)GRPC_SLICE_START_PTR(slice));
}

static enum status find_route(struct rpc_server *server, struct rpc_call *call, const char *path,
                              struct route *route, struct error *error) {
    if (server->rpc->stopping) {
        return error_set(error, STATUS_UNAVAILABLE, "shutting down");
    }
    // The authority may have signed certificates for other uses too.
    const struct rpc_server_options *options = &server->options;
    if (options->tls.peer_name != NULL &&
        !rpc_tls_peer_is_named(call->call, options->tls.peer_name)) {
        return error_set(error, STATUS_PERMISSION_DENIED, "the caller's certificate is not for %s",
                         options->tls.peer_name);
    }
    for (size_t i = 0; i < server->route_count; i++) {
        if (strcmp(server->routes[i].method->path, path) == 0) {
            *route = server->routes[i];
            return options->admit != NULL
                       ? options->admit(options->admit_context, call, path, error)
                       : STATUS_OK;
        }
    }
    return error_set(error, STATUS_UNIMPLEMENTED, "%s is not implemented", path);
}

static void serve_call(struct rpc_server *server) {
    struct rpc_call *call = rpc_call_new(server->rpc, server->arrival, true);
    call->metadata = server->metadata;
    call->metadata_values = alloc_array(call->metadata.count, sizeof(char *));
    for (size_t i = 0; i < call->metadata.count; i++) {
        call->metadata_values[i] = slice_string(call->metadata.metadata[i].value);
    }
    grpc_op close = {.op = GRPC_OP_RECV_CLOSE_ON_SERVER,
                     .data.recv_close_on_server.cancelled = &call->cancelled};
    rpc_call_submit(call, &close, 1, &call->close_op);

    char *path = slice_string(server->details.method);
    struct route route;
    struct error error;
    enum status status = find_route(server, call, path, &route, &error);
    free(path);
    if (status != STATUS_OK) {
        rpc_call_finish(call, &error);
        return;
    }
    call->incoming_type = route.method->request;
    rpc_call_read(call);
    if (route.method->streams_requests) {
        route.method->on_call(route.context, call, NULL);
    } else {
        call->awaited = route.method;
        call->awaited_context = route.context;
    }
}

static void on_arrival(void *op) {
    struct rpc_server *server = ((struct rpc_op *)op)->owner;
    server->rpc->waits--;
    if (server->arrival_op.ok) {
        serve_call(server);
    } else {
        grpc_metadata_array_destroy(&server->metadata);
    }
    grpc_call_details_destroy(&server->details);
    if (!server->rpc->stopping) {
        await_call(server);
    }
}

static void on_stopped(void *op) {
    struct rpc_server *server = ((struct rpc_op *)op)->owner;
    server->rpc->waits--;
}

static grpc_server *create_grpc_server(size_t memory_bytes) {
    grpc_resource_quota *quota = grpc_resource_quota_create(NULL);
    if (memory_bytes > 0) {
        grpc_resource_quota_resize(quota, memory_bytes);
    }
    grpc_arg arguments[] = {
        {.type = GRPC_ARG_POINTER,
         .key = GRPC_ARG_RESOURCE_QUOTA,
         .value.pointer = {quota, grpc_resource_quota_arg_vtable()}},
        // gRPC would inflate a message whole, outside the quota, before it looked at the size.
        rpc_integer_argument(GRPC_COMPRESSION_CHANNEL_ENABLED_ALGORITHMS_BITSET,
                             1 << GRPC_COMPRESS_NONE),
        rpc_integer_argument(GRPC_ARG_ALLOW_REUSEPORT, 0),
        rpc_integer_argument(GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, LIMIT_MESSAGE_BYTES),
        rpc_integer_argument(GRPC_ARG_KEEPALIVE_TIME_MS, KEEPALIVE_MS),
        rpc_integer_argument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, KEEPALIVE_MS),
        rpc_integer_argument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0),
        // Clients may ping all through a long, silent prefill.
        rpc_integer_argument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1),
        rpc_integer_argument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                             LEAST_PING_INTERVAL_MS),
        rpc_integer_argument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0),
    };
    grpc_server *server =
        grpc_server_create(&(grpc_channel_args){COUNT_OF(arguments), arguments}, NULL);
    grpc_resource_quota_unref(quota);
    return server;
}

enum status rpc_server_create(struct rpc *rpc, const struct rpc_server_options *options,
                              struct rpc_server **created, struct error *error) {
    const char *address = options->address;
    grpc_server_credentials *credentials;
    if (rpc_address_check_free(address, error) != STATUS_OK ||
        rpc_tls_for_server(&options->tls, &credentials, error) != STATUS_OK) {
        return error->status;
    }
    grpc_server *handle = create_grpc_server(options->memory_bytes);
    grpc_server_register_completion_queue(handle, rpc->queue, NULL);
    int port = grpc_server_add_http2_port(handle, address, credentials);
    grpc_server_credentials_release(credentials);
    if (port == 0) {
        grpc_server_destroy(handle);
        return error_set(error, STATUS_UNAVAILABLE, "cannot listen on %s", address);
    }
    grpc_server_start(handle);

    struct rpc_server *server = alloc_array(1, sizeof *server);
    *server = (struct rpc_server){
        .rpc = rpc,
        .next = rpc->servers,
        .options = *options,
        .server = handle,
        .arrival_op = {.done = on_arrival, .owner = server},
        .stop_op = {.done = on_stopped, .owner = server},
    };
    server->address =
        address_unix_path(address) != NULL
            ? alloc_string(address)
            : alloc_printf("%.*s:%d", (int)(strrchr(address, ':') - address), address, port);
    rpc->servers = server;
    await_call(server);
    *created = server;
    return STATUS_OK;
}

void rpc_server_add(struct rpc_server *server, const struct rpc_method *methods, size_t count,
                    void *context) {
    server->routes =
        alloc_resize(server->routes, server->route_count + count, sizeof *server->routes);
    for (size_t i = 0; i < count; i++) {
        server->routes[server->route_count++] = (struct route){&methods[i], context};
    }
}

const char *rpc_server_address(const struct rpc_server *server) {
    return server->address;
}

void rpc_server_list(const struct rpc_server *server,
                     void (*visit)(void *context, const char *path), void *context) {
    for (size_t i = 0; i < server->route_count; i++) {
        visit(context, server->routes[i].method->path);
    }
}

void rpc_servers_stop(struct rpc *rpc) {
    for (struct rpc_server *server = rpc->servers; server != NULL; server = server->next) {
        rpc->waits++;
        grpc_server_shutdown_and_notify(server->server, rpc->queue, &server->stop_op);
    }
}

void rpc_servers_cancel_calls(struct rpc *rpc) {
    for (struct rpc_server *server = rpc->servers; server != NULL; server = server->next) {
        grpc_server_cancel_all_calls(server->server);
    }
}

void rpc_servers_free(struct rpc *rpc) {
    while (rpc->servers != NULL) {
        struct rpc_server *server = rpc->servers;
        rpc->servers = server->next;
        grpc_server_destroy(server->server);
        free(server->routes);
        free(server->address);
        free(server);
    }
}
