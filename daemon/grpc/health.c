// grpc.health.v1.Health. Every service is healthy exactly when a request can be served.
#include <event2/event.h>
#include <stdlib.h>
#include <string.h>

#include "common/alloc.h"
#include "common/arith.h"
#include "daemon/grpc/services.h"
#include "proto/grpc/health/v1/health.pb-c.h"

enum {
    WATCH_PERIOD_US = 250000
};

typedef Grpc__Health__V1__HealthCheckResponse__ServingStatus serving_status;

struct health {
    struct rpc_server *server;
    struct service *service;
};

struct watch {
    struct health *health;
    struct rpc_call *call;
    struct event *timer;
    serving_status told;
};

struct search {
    const char *name;
    bool found;
};

static void match_service(void *context, const char *path) {
    struct search *search = context;
    size_t bytes = strlen(search->name);
    search->found |= strncmp(path + 1, search->name, bytes) == 0 && path[bytes + 1] == '/';
}

static bool is_known(const struct health *health, const ProtobufCMessage *request) {
    struct search search = {.name =
                                ((const Grpc__Health__V1__HealthCheckRequest *)request)->service};
    rpc_server_list(health->server, match_service, &search);
    return search.found || search.name[0] == '\0';
}

static Grpc__Health__V1__HealthCheckResponse judge(const struct health *health) {
    Grpc__Health__V1__HealthCheckResponse reply = GRPC__HEALTH__V1__HEALTH_CHECK_RESPONSE__INIT;
    struct error error;
    reply.status = service_check_ready(health->service, &error) == STATUS_OK
                       ? GRPC__HEALTH__V1__HEALTH_CHECK_RESPONSE__SERVING_STATUS__SERVING
                       : GRPC__HEALTH__V1__HEALTH_CHECK_RESPONSE__SERVING_STATUS__NOT_SERVING;
    return reply;
}

static void check(void *health, struct rpc_call *call, const ProtobufCMessage *request) {
    if (is_known(health, request)) {
        Grpc__Health__V1__HealthCheckResponse reply = judge(health);
        rpc_call_reply(call, &reply.base);
    } else {
        struct error error;
        error_set(&error, STATUS_NOT_FOUND, "there is no such service");
        rpc_call_finish(call, &error);
    }
}

static void tell_change(evutil_socket_t unused, short what, void *context) {
    (void)unused;
    (void)what;
    struct watch *watch = context;
    Grpc__Health__V1__HealthCheckResponse reply = judge(watch->health);
    if (reply.status != watch->told) {
        watch->told = reply.status;
        rpc_call_send(watch->call, &reply.base);
    }
}

static void on_close(void *context, const struct error *result) {
    (void)result;
    struct watch *watch = context;
    event_free(watch->timer);
    free(watch);
}

static void start_watch(void *context, struct rpc_call *call, const ProtobufCMessage *request) {
    static const struct rpc_handlers handlers = {.on_close = on_close};
    struct health *health = context;
    if (!is_known(health, request)) {
        Grpc__Health__V1__HealthCheckResponse reply = GRPC__HEALTH__V1__HEALTH_CHECK_RESPONSE__INIT;
        reply.status = GRPC__HEALTH__V1__HEALTH_CHECK_RESPONSE__SERVING_STATUS__SERVICE_UNKNOWN;
        rpc_call_send(call, &reply.base);
        return;
    }
    struct watch *watch = alloc_array(1, sizeof *watch);
    watch->health = health;
    watch->call = call;
    watch->timer = event_new(service_base(health->service), -1, EV_PERSIST, tell_change, watch);
    event_add(watch->timer, &(struct timeval){.tv_usec = WATCH_PERIOD_US});
    rpc_call_attach(call, &handlers, watch);
    tell_change(-1, 0, watch);
}

struct health *health_add(struct rpc_server *server, struct service *service) {
    static const struct rpc_method methods[] = {
        {"/grpc.health.v1.Health/Check", &grpc__health__v1__health_check_request__descriptor,
         .on_call = check},
        {"/grpc.health.v1.Health/Watch", &grpc__health__v1__health_check_request__descriptor,
         .on_call = start_watch},
    };
    struct health *health = alloc_array(1, sizeof *health);
    *health = (struct health){server, service};
    rpc_server_add(server, methods, COUNT_OF(methods), health);
    return health;
}

void health_destroy(struct health *health) {
    free(health);
}
