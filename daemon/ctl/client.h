// deltactl's connection to a coordinator, and the flags that every command takes for it.
#pragma once

#include "common/flags.h"
#include "proto/rpc.h"

struct client_key {
    const char *text;
    const char *file;
    char *authorization; // The header's value, or NULL with no key.
};

struct client {
    const char *server;
    struct client_key api_key;
    struct client_key admin_key;
    const char *authority;
    const char *server_name;
    int64_t timeout_ns; // For client_call; 0 is none.

    struct event_base *base;
    struct rpc *rpc;
    struct rpc_channel *channel;
};

// As flags_parse, with the connection's flags added to the command's.
enum status client_parse(struct client *client, struct command command, int *argc, char **argv,
                         struct error *error);

enum status client_open(struct client *client, struct error *error);
void client_close(struct client *client);

// Adds the key that the path needs to `options`, and starts the call.
struct rpc_call *client_start(struct client *client, struct rpc_call_options options);

// Runs callbacks until one of them calls client_wake.
void client_wait(struct client *client);
void client_wake(struct client *client);

// Copies a call's result, adding the remedy where the connection or the key is at fault.
enum status client_explain(const struct client *client, const struct error *result,
                           struct error *error);

// One request and one reply, which is released with client_release. `path` is from the package on:
// "Admin/Drain".
enum status client_call(struct client *client, const char *path, const ProtobufCMessage *request,
                        const ProtobufCMessageDescriptor *reply_type, ProtobufCMessage **reply,
                        struct error *error);

// A deep copy, to outlive a callback.
ProtobufCMessage *client_keep(const ProtobufCMessage *message);
void client_release(ProtobufCMessage *message); // Takes NULL too.
