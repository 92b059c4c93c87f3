#include "worker/shell/options.h"

#include "common/address.h"
#include "common/arith.h"
#include "common/flags.h"
#include "common/limits.h"
#include "common/log.h"
#include "kernels/ops/batch.h"
#include "proto/worker.pb-c.h"

const char *const worker_roles[] = {"both", "prefill", "decode", NULL};
const char *const worker_transports[] = {"auto", "rdma", "tcp", NULL};

static const char *const devices[] = {"auto", "cpu", "cuda", NULL};
static const char *const quantizations[] = {"none", "fp8", NULL};
static const char *const cache_types[] = {"auto", "fp8", NULL};

static const double MOST_BYTES = 1e15;
static const double MOST_SECONDS = 86400;

int32_t worker_group_size(const struct worker_options *options) {
    return (int32_t)MAX(options->expert_ranks, options->stages);
}

static enum status check_group(const struct worker_options *options, struct error *error) {
    int32_t size = worker_group_size(options);
    if (options->stages > 1 && options->expert_ranks > 1) {
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "a group splits layers or experts: give --prefill-stages or "
                         "--expert-parallel, not both");
    }
    if (options->group_rank >= size) {
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "--group-rank %lld is outside a group of %d, whose ranks count from 0",
                         (long long)options->group_rank, size);
    }
    if (size == 1 || options->probe) {
        return STATUS_OK;
    }
    if (options->stages > 1 && options->role != DELTAD__WORKER__ROLE__ROLE_PREFILL) {
        return error_set(error, STATUS_INVALID_ARGUMENT, "--prefill-stages needs --role prefill");
    }
    if (options->group_leader == NULL) {
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "a group of %d needs --group-leader and, on each worker, its --group-rank",
                         size);
    }
    if (address_check(options->group_leader, error) != STATUS_OK) {
        return error_prefix(error, "--group-leader");
    }
    if (options->tls.certificate == NULL && !options->insecure_cluster &&
        !rpc_address_is_private(options->group_leader)) {
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "anyone who reaches %s could join this group: give --cluster-cert, "
                         "--cluster-key and --cluster-ca, or --insecure-cluster",
                         options->group_leader);
    }
    return STATUS_OK;
}

static enum status check(struct worker_options *options, struct error *error) {
    struct rpc_tls *tls = &options->tls;
    int files = (tls->certificate != NULL) + (tls->key != NULL) + (tls->authority != NULL);
    if (files != 0 && files != 3) {
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "--cluster-cert, --cluster-key and --cluster-ca go together");
    }
    tls->peer_name = files > 0 ? RPC_CLUSTER_NAME : NULL;
    if (address_check(options->listen, error) != STATUS_OK) {
        return error_prefix(error, "--listen");
    }
    if (files == 0 && !options->insecure_cluster && !rpc_address_is_private(options->listen)) {
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "anyone who reaches %s could read this worker's memory: give "
                         "--cluster-cert, --cluster-key and --cluster-ca, or --insecure-cluster",
                         options->listen);
    }
    return check_group(options, error);
}

static enum status parse(int argc, char **argv, struct worker_options *to, struct error *error) {
    const struct flag flags[] = {
        {"model", "DIR", "A checkpoint folder, or a repo id in the Hugging Face cache.",
         .required = true, .string = &to->model},
        {"role", NULL, "The pool that coordinators place it in.", .choice = &to->role,
         .choices = worker_roles},
        {"listen", "ADDR", "HOST:PORT or unix:PATH, for coordinators and peers.",
         .string = &to->listen},
        {"health", "ADDR", "HOST:PORT for /health and /livez over plain HTTP.",
         .string = &to->health},
        {"probe", NULL, "Print the devices' and the weights' sizes as JSON, and exit.",
         .toggle = &to->probe},
        {"device", NULL, "Where the model runs.", .choice = &to->device, .choices = devices},
        {"gpu", "N", "Which GPU.", .integer = &to->gpu, .most = 1023},
        {"synthetic-weights", NULL, "Seeded weights from config.json alone, for benchmarks.",
         .toggle = &to->synthetic_weights},
        {"quantization", NULL, "fp8 converts the experts as they load.",
         .choice = &to->quantization, .choices = quantizations},
        {"kv-cache-dtype", NULL, "How cached latents are held. auto is bf16.",
         .choice = &to->cache_quantization, .choices = cache_types},
        {"max-model-len", "TOKENS", "The longest sequence. Default: the model's, if it fits.",
         .integer = &to->context_tokens, .least = 2, .most = 1 << 28},
        {"max-num-seqs", "N", "Sequences that run at once. Default: 256, or 64 on the CPU.",
         .integer = &to->sequences, .least = 1, .most = MAX_BATCH_ROWS},
        {"max-num-batched-tokens", "TOKENS",
         "Prompt tokens in a step. Default: 8192, or 1024 on the CPU.",
         .integer = &to->chunk_tokens, .least = 1, .most = 1 << 16},
        {"max-step-ms", "MS",
         "Prefill chunks take about this long, or 3.5 times it while nothing decodes.",
         .real = &to->step_ms, .least = 1, .most = MOST_SECONDS * 1000},
        {"gpu-memory-utilization", "SHARE", "The share of the GPU's memory to use in all.",
         .real = &to->memory_share, .least = 0.01, .most = 1},
        {"cache-bytes", "BYTES", "Memory for state slots and pages, in place of that share.",
         .integer = &to->cache_bytes, .least = 1, .most = MOST_BYTES},
        {"host-cache-bytes", "BYTES",
         "Host memory for evicted and paused state. Default: 12G, at most an eighth of it; 0 on "
         "the CPU.",
         .integer = &to->host_cache_bytes, .most = MOST_BYTES},
        {"no-enable-prefix-caching", NULL, "Reuse no state between requests, but kept contexts.",
         .toggle = &to->no_prefix_caching},
        {"state-dir", "DIR", "Where saved contexts live.", .string = &to->state_dir},
        {"transport", NULL, "How state moves. auto never opens a TCP port.",
         .choice = &to->transport, .choices = worker_transports},
        {"transport-interface", "NAME", "The interface for tcp, or an RDMA port such as mlx5_0:1.",
         .string = &to->transport_interface},
        {"transport-staging", NULL, "Always move state through pinned host memory.",
         .toggle = &to->transport_staging},
        {"transfer-timeout", "SECONDS", "How long a transfer may stall.",
         .real = &to->transfer_seconds, .least = 0.01, .most = MOST_SECONDS},
        {"expert-parallel", "N", "The workers of its group, which split the routed experts.",
         .integer = &to->expert_ranks, .least = 1, .most = LIMIT_GROUP_RANKS},
        {"prefill-stages", "N", "The workers of its pipeline, a group that splits the layers.",
         .integer = &to->stages, .least = 1, .most = LIMIT_GROUP_RANKS},
        {"group-leader", "ADDR", "Where rank 0 listens for the group, on a port of its own.",
         .string = &to->group_leader},
        {"group-rank", "N", "This worker's place in the group, from 0.", .integer = &to->group_rank,
         .most = LIMIT_GROUP_RANKS - 1},
        {"group-timeout", "SECONDS", "How long to wait for the other ranks to arrive.",
         .real = &to->group_seconds, .least = 1, .most = MOST_SECONDS},
        {"worker-timeout", "SECONDS", "A rank that is silent for this long is taken for dead.",
         .real = &to->silence_seconds, .least = 2, .most = MOST_SECONDS},
        {"group-shares-gpu", NULL, "Lets ranks use the same GPU, through sockets. Slow; for tests.",
         .toggle = &to->group_shares_gpu},
        {"cluster-cert", "FILE", "This worker's certificate, for mutual TLS.",
         .string = &to->tls.certificate},
        {"cluster-key", "FILE", "Its key.", .string = &to->tls.key},
        {"cluster-ca", "FILE", "The authority that signed every peer's certificate.",
         .string = &to->tls.authority},
        {"insecure-cluster", NULL, "Allow other hosts to connect without TLS.",
         .toggle = &to->insecure_cluster},
        {"grace-period", "SECONDS", "How long draining may take.", .real = &to->grace_seconds,
         .most = MOST_SECONDS},
        {"log-level", NULL, "The least that is logged.", .choice = &to->log_level,
         .choices = flags_log_levels},
        {"log-format", NULL, "The form of log lines.", .choice = &to->log_format,
         .choices = flags_log_formats},
    };
    const struct command command = {
        .usage = "deltad-worker --model DIR [--role ROLE] [--listen ADDR] [options]",
        .summary = "Runs the model on one device, for the coordinators that dial it.\n"
                   "SIGTERM drains it; a second signal stops it at once.",
        .flags = flags,
        .flag_count = COUNT_OF(flags),
    };
    return flags_parse(&command, &argc, argv, error);
}

enum status worker_options_parse(int argc, char **argv, struct worker_options *options,
                                 struct error *error) {
    *options = (struct worker_options){
        .listen = "127.0.0.1:50052",
        .context_tokens = -1,
        .sequences = -1,
        .chunk_tokens = -1,
        .step_ms = 200,
        .memory_share = 0.9,
        .cache_bytes = -1,
        .host_cache_bytes = -1,
        .transfer_seconds = 10,
        .expert_ranks = 1,
        .stages = 1,
        .group_seconds = 120,
        .silence_seconds = 5,
        .grace_seconds = 25,
        .log_level = LOG_INFO,
    };
    if (parse(argc, argv, options, error) != STATUS_OK) {
        return error->status;
    }
    return check(options, error);
}
