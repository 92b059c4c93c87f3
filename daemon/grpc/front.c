#include "daemon/grpc/front.h"

#include <stdlib.h>
#include <string.h>

#include "common/alloc.h"
#include "common/limits.h"
#include "daemon/grpc/accept.h"
#include "daemon/grpc/services.h"

struct grpc_front {
    struct rpc_server *server;
    struct health *health;
    struct reflection *reflection;
};

static bool starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

static enum status admit(void *service, struct rpc_call *call, const char *path,
                         struct error *error) {
    if (starts_with(path, "/grpc.health.") || starts_with(path, "/grpc.reflection.")) {
        return STATUS_OK;
    }
    enum access access = starts_with(path, "/deltad.v1.Admin/") ? ACCESS_ADMIN : ACCESS_INFERENCE;
    struct tenant tenant;
    return service_authenticate(service, rpc_call_metadata(call, "authorization"), access, &tenant,
                                error);
}

struct tenant call_tenant(const struct service *service, const struct rpc_call *call) {
    struct tenant tenant;
    struct error error;
    service_authenticate(service, rpc_call_metadata(call, "authorization"), ACCESS_INFERENCE,
                         &tenant, &error);
    return tenant;
}

enum status grpc_front_create(struct rpc *rpc, struct service *service, const char *address,
                              const struct rpc_tls *tls, struct grpc_front **created,
                              struct error *error) {
    struct rpc_server_options options = {
        .address = address,
        .tls = *tls,
        .memory_bytes = (size_t)LIMIT_GRPC_MEMORY_MIB << 20,
        .admit = admit,
        .admit_context = service,
    };
    accept_limit_connections();
    struct rpc_server *server;
    if (rpc_server_create(rpc, &options, &server, error) != STATUS_OK) {
        return error->status;
    }
    inference_add(server, service);
    tokenize_add(server, service);
    contexts_add(server, service);
    admin_add(server, service);
    struct grpc_front *front = alloc_array(1, sizeof *front);
    front->server = server;
    front->health = health_add(server, service);
    front->reflection = reflection_add(server);
    *created = front;
    return STATUS_OK;
}

struct rpc_server *grpc_front_server(const struct grpc_front *front) {
    return front->server;
}

void grpc_front_destroy(struct grpc_front *front) {
    health_destroy(front->health);
    reflection_destroy(front->reflection);
    free(front);
}
