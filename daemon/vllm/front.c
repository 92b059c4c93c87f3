#include "daemon/vllm/front.h"

#include <stdlib.h>
#include <time.h>

#include "common/alloc.h"
#include "common/arith.h"
#include "daemon/vllm/generate.h"
#include "proto/vllm/engine.pb-c.h"

static void health_check(void *context, struct rpc_call *call, const ProtobufCMessage *request) {
    (void)request;
    const struct vllm_front *front = context;
    struct error error;
    Vllm__Grpc__Engine__HealthCheckResponse reply = VLLM__GRPC__ENGINE__HEALTH_CHECK_RESPONSE__INIT;
    reply.healthy = service_check_ready(front->service, &error) == STATUS_OK;
    reply.message = reply.healthy ? "ready" : error.message;
    rpc_call_reply(call, &reply.base);
}

static void get_model_info(void *context, struct rpc_call *call, const ProtobufCMessage *request) {
    (void)request;
    const struct vllm_front *front = context;
    const struct tokenizer *tokenizer = service_tokenizer(front->service);
    struct service_info info = service_info(front->service);
    char *architecture = "KimiLinearForCausalLM";
    Vllm__Grpc__Engine__GetModelInfoResponse reply =
        VLLM__GRPC__ENGINE__GET_MODEL_INFO_RESPONSE__INIT;
    reply.model_path = reply.tokenizer_path = front->model_path;
    reply.served_model_name = (char *)info.model_name;
    reply.is_generation = true;
    reply.max_context_length = info.max_model_len;
    reply.max_req_input_len = info.max_model_len - 1;
    reply.vocab_size = tokenizer_size(tokenizer);
    reply.model_type = "kimi_linear";
    reply.n_architectures = 1;
    reply.architectures = &architecture;
    reply.n_eos_token_ids = tokenizer_end_tokens(tokenizer)->count;
    reply.eos_token_ids = tokenizer_end_tokens(tokenizer)->ids;
    reply.pad_token_id = MAX(tokenizer_control(tokenizer, CONTROL_PAD), 0);
    reply.bos_token_id = MAX(tokenizer_control(tokenizer, CONTROL_BOS), 0);
    rpc_call_reply(call, &reply.base);
}

static void get_server_info(void *context, struct rpc_call *call, const ProtobufCMessage *request) {
    (void)request;
    const struct vllm_front *front = context;
    struct service_load load = service_load(front->service);
    Vllm__Grpc__Engine__GetServerInfoResponse reply =
        VLLM__GRPC__ENGINE__GET_SERVER_INFO_RESPONSE__INIT;
    reply.active_requests = load.running + load.waiting;
    reply.last_receive_timestamp = (double)time(NULL);
    reply.uptime_seconds = difftime(time(NULL), service_info(front->service).started_unix_s);
    reply.server_type = "vllm-grpc"; // Gateways choose their protocol by it.
    reply.data_parallel_size = 1;
    reply.max_num_seqs = load.max_running;
    rpc_call_reply(call, &reply.base);
}

static void get_loads(void *context, struct rpc_call *call, const ProtobufCMessage *request) {
    (void)request;
    const struct vllm_front *front = context;
    struct service_load load = service_load(front->service);
    Vllm__Grpc__Engine__SchedulerLoad rank = VLLM__GRPC__ENGINE__SCHEDULER_LOAD__INIT;
    rank.num_running_reqs = load.running;
    rank.num_waiting_reqs = load.waiting;
    rank.num_total_reqs = load.running + load.waiting;
    rank.num_used_tokens = (int32_t)MIN(load.used_tokens, INT32_MAX);
    rank.max_total_num_tokens = (int32_t)MIN(load.total_tokens, INT32_MAX);
    rank.token_usage = rank.utilization = load.cache_usage;
    rank.max_running_requests = load.max_running;

    char timestamp[sizeof "2000-01-01T00:00:00+00:00"];
    struct tm utc;
    strftime(timestamp, sizeof timestamp, "%FT%T+00:00", gmtime_r(&(time_t){time(NULL)}, &utc));
    Vllm__Grpc__Engine__SchedulerLoad *ranks[] = {&rank};
    Vllm__Grpc__Engine__GetLoadsResponse reply = VLLM__GRPC__ENGINE__GET_LOADS_RESPONSE__INIT;
    reply.timestamp = timestamp;
    reply.version = "deltad " DELTAD_VERSION;
    reply.dp_rank_count = COUNT_OF(ranks);
    reply.n_loads = COUNT_OF(ranks);
    reply.loads = ranks;
    rpc_call_reply(call, &reply.base);
}

#define METHOD(name, message, handler)                                                             \
    {                                                                                              \
        "/vllm.grpc.engine.VllmEngine/" name, &vllm__grpc__engine__##message##__descriptor,        \
            handler, false                                                                         \
    }

static const struct rpc_method METHODS[] = {
    METHOD("Generate", generate_request, vllm_generate),
    METHOD("Abort", abort_request, vllm_abort),
    METHOD("HealthCheck", health_check_request, health_check),
    METHOD("GetModelInfo", get_model_info_request, get_model_info),
    METHOD("GetServerInfo", get_server_info_request, get_server_info),
    METHOD("GetLoads", get_loads_request, get_loads),
};

struct vllm_front *vllm_front_create(struct service *service, struct rpc_server *server,
                                     const char *model_path) {
    struct vllm_front *front = alloc_array(1, sizeof *front);
    front->service = service;
    front->model_path = alloc_string(model_path);
    rpc_server_add(server, METHODS, COUNT_OF(METHODS), front);
    return front;
}

void vllm_front_destroy(struct vllm_front *front) {
    free(front->model_path);
    free(front);
}
