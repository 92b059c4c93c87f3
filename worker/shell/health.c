#include "worker/shell/health.h"

#include <errno.h>
#include <event2/event.h>
#include <event2/http.h>
#include <event2/listener.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "common/address.h"
#include "common/alloc.h"
#include "common/clock.h"
#include "worker/shell/courier.h"

enum {
    REQUEST_BYTES = 8192,
    REQUEST_SECONDS = 10,
};

static const int64_t OVERDUE_NS = 120 * NS_PER_S;

struct health {
    struct event_base *base;
    struct evhttp *http;
    struct mailbox *mailbox;
    struct courier *courier;
    atomic_bool ready;
    _Atomic int64_t progress_ns; // 0 while loading.
};

static void answer(struct evhttp_request *request, bool good) {
    evhttp_send_reply(request, good ? HTTP_OK : HTTP_SERVUNAVAIL, NULL, NULL);
}

static void on_health(struct evhttp_request *request, void *context) {
    struct health *health = context;
    answer(request, atomic_load(&health->ready));
}

static void on_livez(struct evhttp_request *request, void *context) {
    struct health *health = context;
    int64_t progress_ns = atomic_load(&health->progress_ns);
    answer(request, progress_ns == 0 || clock_now_ns() - progress_ns < OVERDUE_NS);
}

static void serve(void *base) {
    event_base_dispatch(base);
}

static void stop(void *base) {
    event_base_loopbreak(base);
}

enum status health_open(const char *address, struct health **opened, struct error *error) {
    struct addrinfo *found = NULL;
    if (address_resolve(address, &found, error) != STATUS_OK) {
        return error_prefix(error, "--health");
    }
    struct event_base *base = event_base_new();
    struct evconnlistener *listener = evconnlistener_new_bind(
        base, NULL, NULL, LEV_OPT_REUSEABLE | LEV_OPT_CLOSE_ON_EXEC | LEV_OPT_CLOSE_ON_FREE, -1,
        found->ai_addr, (int)found->ai_addrlen);
    int code = errno;
    freeaddrinfo(found);
    if (listener == NULL) {
        event_base_free(base);
        return error_set(error, STATUS_UNAVAILABLE,
                         "cannot listen on %s: %s; choose another address with --health", address,
                         strerror(code));
    }
    struct health *health = alloc_array(1, sizeof *health);
    health->base = base;
    health->http = evhttp_new(base);
    evhttp_bind_listener(health->http, listener);
    evhttp_set_max_headers_size(health->http, REQUEST_BYTES);
    evhttp_set_max_body_size(health->http, REQUEST_BYTES);
    evhttp_set_timeout(health->http, REQUEST_SECONDS);
    evhttp_set_cb(health->http, "/health", on_health, health);
    evhttp_set_cb(health->http, "/livez", on_livez, health);
    health->mailbox = mailbox_create(base);
    health->courier = courier_start("health", health->mailbox);
    courier_send(health->courier, serve, NULL, base);
    *opened = health;
    return STATUS_OK;
}

void health_close(struct health *health) {
    mailbox_post(health->mailbox, stop, health->base);
    courier_stop(health->courier);
    mailbox_destroy(health->mailbox);
    evhttp_free(health->http);
    event_base_free(health->base);
    free(health);
}

void health_update(struct health *health, bool ready, int64_t progress_ns) {
    atomic_store(&health->ready, ready);
    atomic_store(&health->progress_ns, progress_ns);
}
