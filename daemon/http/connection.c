// Watches each connection for its client's hang-up, which the library may miss: it does not watch a
// suspended connection, nor read an end that arrives together with data. One that it closes in the
// middle of a stream is freed only with those that are older, or at its own time-out.
#include "daemon/http/server_state.h"

#include <event2/event.h>
#include <poll.h>
#include <stdlib.h>

#include "common/alloc.h"

enum {
    HUNG_UP_TIMEOUT_S = 1 // The shortest there is. A reply that is ready can still go out.
};

struct connection {
    struct http_server *server;
    struct MHD_Connection *handle;
    struct event *input;
    struct exchange *waiting;
    bool hung_up;
};

int connection_socket(struct MHD_Connection *handle) {
    return MHD_get_connection_info(handle, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
}

// Turning it off first restarts its clock. Newer versions ignore both while it is suspended.
static void shorten_timeout(const struct connection *connection) {
    MHD_set_connection_option(connection->handle, MHD_CONNECTION_OPTION_TIMEOUT, 0U);
    MHD_set_connection_option(connection->handle, MHD_CONNECTION_OPTION_TIMEOUT,
                              (unsigned)HUNG_UP_TIMEOUT_S);
    event_active(connection->server->due, EV_TIMEOUT, 0);
}

// Input alone proves nothing: it may be the next request.
static void check_hang_up(evutil_socket_t socket, short events, void *argument) {
    (void)events;
    struct connection *connection = argument;
    if (poll(&(struct pollfd){.fd = socket, .events = POLLRDHUP}, 1, 0) <= 0) {
        return;
    }
    connection->hung_up = true;
    shorten_timeout(connection);
    if (connection->waiting) {
        exchange_drop(connection->waiting);
    }
}

void connection_notify(void *argument, struct MHD_Connection *handle, void **slot,
                       enum MHD_ConnectionNotificationCode change) {
    struct http_server *server = argument;
    struct connection *connection = *slot;
    if (change == MHD_CONNECTION_NOTIFY_CLOSED) {
        event_free(connection->input);
        free(connection);
        server->connection_count--;
        return;
    }
    connection = alloc_array(1, sizeof *connection);
    connection->server = server;
    connection->handle = handle;
    connection->input = event_new(server->base, connection_socket(handle),
                                  EV_READ | EV_ET | EV_PERSIST, check_hang_up, connection);
    event_add(connection->input, NULL);
    server->connection_count++;
    *slot = connection;
}

void connection_set_waiting(struct MHD_Connection *handle, struct exchange *exchange) {
    struct connection *connection =
        MHD_get_connection_info(handle, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
    connection->waiting = exchange;
    // The hang-up has yet to reach a new exchange, or a connection that was suspended.
    if (connection->hung_up) {
        event_active(connection->input, EV_READ, 0);
    }
}
