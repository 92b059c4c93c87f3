// What server.c, connection.c and exchange.c share.
#pragma once

#include <microhttpd.h>
#include <sys/queue.h>

#include "daemon/http/server.h"

struct lingering;

struct http_server {
    struct event_base *base;
    struct http_handlers handlers;
    struct MHD_Daemon *daemon;
    struct event *ready; // The library's descriptor is readable.
    struct event *due;   // Its next time-out has come.
    char *address;
    size_t connection_count;
    size_t connection_limit;
    size_t uploading_bytes;
    size_t lingering_count;
    LIST_HEAD(, exchange) exchanges;
    LIST_HEAD(, lingering) lingering;
};

// Closing a socket on which a body still arrives resets it, and the client may then never see why
// it was refused. This keeps a copy of the socket open for a while, and discards what comes.
void http_server_linger(struct http_server *server, int socket);

void connection_notify(void *server, struct MHD_Connection *handle, void **slot,
                       enum MHD_ConnectionNotificationCode change);
int connection_socket(struct MHD_Connection *handle);

// Names the exchange to drop if the client hangs up or has done so, or NULL for none.
void connection_set_waiting(struct MHD_Connection *handle, struct exchange *exchange);

enum MHD_Result exchange_advance(void *server, struct MHD_Connection *connection, const char *path,
                                 const char *method, const char *version, const char *upload,
                                 size_t *upload_bytes, void **slot);
void exchange_complete(void *server, struct MHD_Connection *connection, void **slot,
                       enum MHD_RequestTerminationCode reason);

// Tells the owner that its client is gone, and wakes the connection so that it can close.
void exchange_drop(struct exchange *exchange);
void exchange_drop_all(struct http_server *server);
