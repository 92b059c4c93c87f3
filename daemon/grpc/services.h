// The front's services. Each adds its methods to the server.
#pragma once

#include "daemon/api/service.h"
#include "proto/rpc.h"

void inference_add(struct rpc_server *server, struct service *service);
void tokenize_add(struct rpc_server *server, struct service *service);
void contexts_add(struct rpc_server *server, struct service *service);
void admin_add(struct rpc_server *server, struct service *service);

struct health *health_add(struct rpc_server *server, struct service *service);
void health_destroy(struct health *health);

struct reflection *reflection_add(struct rpc_server *server);
void reflection_destroy(struct reflection *reflection);

// Of a call that the front has admitted.
struct tenant call_tenant(const struct service *service, const struct rpc_call *call);
