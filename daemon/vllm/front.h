// vllm.grpc.engine.VllmEngine, for gateways that tokenize for themselves.
#pragma once

#include "daemon/api/service.h"
#include "proto/rpc.h"

struct vllm_front;

// `model_path` is where a gateway on this host or volume finds the tokenizer. It is copied.
struct vllm_front *vllm_front_create(struct service *service, struct rpc_server *server,
                                     const char *model_path);

// Once the server has been destroyed, which closes every call.
void vllm_front_destroy(struct vllm_front *front);
