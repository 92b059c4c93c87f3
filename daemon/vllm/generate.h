// The Generate and Abort methods.
#pragma once

#include <sys/queue.h>

#include "daemon/vllm/front.h"

struct stream;

struct vllm_front {
    struct service *service;
    char *model_path;
    LIST_HEAD(, stream) streams;
};

void vllm_generate(void *front, struct rpc_call *call, const ProtobufCMessage *request);
void vllm_abort(void *front, struct rpc_call *call, const ProtobufCMessage *request);
