// The gRPC front: deltad.v1, health and reflection.
#pragma once

#include "daemon/api/service.h"
#include "proto/rpc.h"

struct grpc_front;

enum status grpc_front_create(struct rpc *rpc, struct service *service, const char *address,
                              const struct rpc_tls *tls, struct grpc_front **front,
                              struct error *error);

// Methods added to it need an API key like the rest, and reflection lists them.
struct rpc_server *grpc_front_server(const struct grpc_front *front);

// After rpc_destroy, which closes every call.
void grpc_front_destroy(struct grpc_front *front);
