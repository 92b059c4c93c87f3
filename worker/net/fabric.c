#include "worker/net/fabric.h"

#include <assert.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <ucs/config/global_opts.h>
#include <ucs/debug/log_def.h>

#include "common/alloc.h"
#include "common/arith.h"
#include "common/log.h"

// UCX writes to standard output by itself. What it calls an error, such as a dead peer, we handle.
static ucs_log_func_rc_t forward_log(const char *file, unsigned line, const char *function,
                                     ucs_log_level_t level,
                                     const ucs_log_component_config_t *component,
                                     const char *format, va_list arguments) {
    (void)file;
    (void)line;
    (void)function;
    (void)component;
    if (level == UCS_LOG_LEVEL_FATAL || level > UCS_LOG_LEVEL_WARN) {
        return UCS_LOG_FUNC_RC_CONTINUE;
    }
    char message[ERROR_MESSAGE_BYTES];
    vsnprintf(message, sizeof(message), format, arguments);
    // Transports that are allowed but not built, and UCX's own requests to a peer that died.
    bool is_noise = strstr(message, "not available, please use") != NULL ||
                    strstr(message, "was not returned to mpool") != NULL ||
                    strstr(message, "with uncompleted operation") != NULL;
    log_write(is_noise ? LOG_DEBUG : LOG_WARNING, "UCX: %s", message);
    return UCS_LOG_FUNC_RC_STOP;
}

// The environment is the one way to set transport options that every UCX version shares, and it
// may only change before there are threads. An operator's own values stand.
__attribute__((constructor)) static void set_ucx_defaults(void) {
    static const char *const defaults[][2] = {
        {"UCX_MM_ERROR_HANDLING", "y"},          // Or peer error mode turns shared memory off.
        {"UCX_MM_FIFO_SIZE", "256"},             // The default from 1.16 on. See link.c.
        {"UCX_MM_FIFO_RELEASE_FACTOR", "0.125"}, // Or up to half of it may be read but not free.
        {"UCX_ADAPTIVE_PROGRESS", "n"},          // Or a blocked queue goes unseen with no links.
        {"UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on"}, // Or gets within a GPU run at under 1 GB/s.
        {"UCX_KEEPALIVE_INTERVAL", "1s"},        // A dead peer's GPU memory is held until we know.
        {"UCX_RCACHE_ENABLE", "n"},              // All is registered once, so hook no allocator.
    };
    for (size_t i = 0; i < COUNT_OF(defaults); i++) {
        setenv(defaults[i][0], defaults[i][1], 0);
    }
    ucs_global_opts_set_value("WARN_UNUSED_ENV_VARS", "n");
    ucs_global_opts_set_value("MEMTYPE_CACHE", "n");
    ucs_log_push_handler(forward_log);
}

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>

// UCX leaks 100 bytes when it connects by shared memory to a process that has died.
__attribute__((weak)) const char *__lsan_default_suppressions(void) { // NOLINT: the hook's name
    return "leak:libuct.so";
}
#endif

static enum status allocate_regions(struct fabric *fabric, struct error *error) {
    struct device *device = fabric->config.device;
    ucs_memory_type_t type =
        device->kind == DEVICE_CUDA ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST;
    for (int32_t i = 0; i < fabric->config.pool_count; i++) {
        const struct net_pool *pool = &fabric->config.pools[i];
        fabric->regions[i] =
            (struct region){.base = pool->base, .bytes = pool->bytes, .type = type};
    }
    fabric->regions[REGION_SCRATCH] = (struct region){
        .base = device->alloc(device, SCRATCH_BYTES),
        .bytes = SCRATCH_BYTES,
        .type = type,
    };
    fabric->regions[REGION_STAGING] = (struct region){
        .base = device->alloc_pinned(device, STAGING_BYTES),
        .bytes = STAGING_BYTES,
        .type = UCS_MEMORY_TYPE_HOST,
    };
    if (fabric->regions[REGION_SCRATCH].base == NULL ||
        fabric->regions[REGION_STAGING].base == NULL) {
        return error_set(error, STATUS_RESOURCE_EXHAUSTED,
                         "no memory is left for transfer buffers");
    }
    return device->queue_open(device, NULL, &fabric->queue, error);
}

// For UCX_TLS. Its other shared memories name a queue by a descriptor or an address, so a peer with
// an offer from before fabric_renew would write into whatever has taken that.
static char *list_transports(const struct fabric *fabric) {
    const struct net_config *config = &fabric->config;
    if (config->transport == NET_TCP) {
        return alloc_string("tcp");
    }
    bool use_cuda = config->device->kind == DEVICE_CUDA && !config->always_stage;
    bool within_host = config->transport == NET_AUTO;
    return alloc_printf("self%s%s%s%s", fabric->network.port != NULL ? ",rc" : "",
                        within_host ? ",sysv,cma" : "", use_cuda ? ",cuda_copy" : "",
                        use_cuda && within_host ? ",cuda_ipc" : "");
}

// Over RDMA, UCX 1.13 with keepalives on aborts when an endpoint fails before its peer has
// answered.
static bool keepalive_is_safe(const struct fabric *fabric) {
    unsigned major;
    unsigned minor;
    unsigned release;
    ucp_get_version(&major, &minor, &release);
    return fabric->network.port == NULL || major > 1 || minor > 13;
}

static ucs_status_t open_context(struct fabric *fabric) {
    ucp_config_t *settings;
    ucs_status_t status = ucp_config_read(NULL, NULL, &settings);
    if (status != UCS_OK) {
        return status;
    }
    char *transports = list_transports(fabric);
    status = ucp_config_modify(settings, "TLS", transports);
    free(transports);
    const char *network =
        fabric->network.port != NULL ? fabric->network.port->name : fabric->config.interface;
    if (status == UCS_OK && network != NULL) {
        status = ucp_config_modify(settings, "NET_DEVICES", network);
    }
    if (status == UCS_OK && !keepalive_is_safe(fabric)) {
        status = ucp_config_modify(settings, "KEEPALIVE_INTERVAL", "inf");
    }
    ucp_params_t parameters = {
        .field_mask = UCP_PARAM_FIELD_FEATURES,
        .features = UCP_FEATURE_RMA | UCP_FEATURE_AM | UCP_FEATURE_WAKEUP |
                    (fabric->config.tagged ? UCP_FEATURE_TAG : 0),
    };
    if (status == UCS_OK) {
        status = ucp_init(&parameters, settings, &fabric->context);
    }
    ucp_config_release(settings);
    return status;
}

static void close_worker(struct fabric *fabric) {
    if (fabric->address != NULL) {
        ucp_worker_release_address(fabric->worker, fabric->address);
    }
    if (fabric->worker != NULL) {
        ucp_worker_destroy(fabric->worker);
    }
}

ucs_status_t fabric_renew(struct fabric *fabric) {
    ucp_worker_params_t parameters = {
        .field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
        .thread_mode = UCS_THREAD_MODE_SERIALIZED,
    };
    ucp_worker_h worker;
    ucs_status_t status = ucp_worker_create(fabric->context, &parameters, &worker);
    if (status != UCS_OK) {
        return status;
    }
    ucp_worker_attr_t attributes = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    status = ucp_worker_query(worker, &attributes);
    if (status != UCS_OK) {
        ucp_worker_destroy(worker);
        return status;
    }
    close_worker(fabric);
    fabric->worker = worker;
    fabric->address = attributes.address;
    fabric->self.address = (struct blob){attributes.address, attributes.address_length};
    fabric->self.id++;
    return UCS_OK;
}

// Whether UCX registers GPU memory with the port, by nvidia-peermem or by dma-buf. It tells only
// in print.
static bool port_reaches_gpu(const struct fabric *fabric) {
    char *text = NULL;
    size_t length;
    FILE *stream = open_memstream(&text, &length);
    assert(stream != NULL);
    ucp_mem_print_info("2m,cuda", fabric->context, stream);
    fclose(stream);
    const char *domains = strstr(text, "registered on:");
    bool reaches = domains != NULL && strstr(domains, fabric->network.port->device) != NULL;
    free(text);
    return reaches;
}

static uint64_t find_flags(struct fabric *fabric) {
    if (fabric->config.device->kind != DEVICE_CUDA) {
        return fabric->config.always_stage ? 0 : OFFER_DIRECT;
    }
    ucp_context_attr_t attributes = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    fabric->knows_gpu_memory = ucp_context_query(fabric->context, &attributes) == UCS_OK &&
                               (attributes.memory_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA));
    if (!fabric->knows_gpu_memory || fabric->config.always_stage ||
        fabric->config.transport == NET_TCP) {
        return OFFER_ON_GPU;
    }
    bool gpu_direct = fabric->network.port != NULL && port_reaches_gpu(fabric);
    return OFFER_ON_GPU | OFFER_DIRECT | (gpu_direct ? OFFER_GPU_DIRECT : 0);
}

static ucs_status_t register_region(struct fabric *fabric, struct region *region,
                                    struct blob *key) {
    ucp_mem_map_params_t parameters = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
        .address = region->base,
        .length = region->bytes,
        .memory_type = region->type,
    };
    ucs_status_t status = ucp_mem_map(fabric->context, &parameters, &region->handle);
    if (status != UCS_OK) {
        return status;
    }
    size_t key_bytes = 0;
    status = ucp_rkey_pack(fabric->context, region->handle, &region->key, &key_bytes);
    *key = (struct blob){region->key, key_bytes};
    return status;
}

static enum status register_regions(struct fabric *fabric, struct error *error) {
    for (size_t i = 0; i < COUNT_OF(fabric->regions); i++) {
        struct region *region = &fabric->regions[i];
        struct offer_region offered = {.base = (uintptr_t)region->base, .bytes = region->bytes};
        if (region->bytes > 0 && (i == REGION_STAGING || (fabric->self.flags & OFFER_DIRECT))) {
            ucs_status_t status = register_region(fabric, region, &offered.key);
            if (status != UCS_OK) {
                return error_set(error, STATUS_RESOURCE_EXHAUSTED,
                                 "UCX cannot register %.0f MiB (%s); " MEMLOCK_REMEDY,
                                 (double)region->bytes / (1 << 20), ucs_status_string(status));
            }
        }
        if (i < REGION_COUNT) {
            fabric->self.regions[i] = offered;
        }
    }
    return STATUS_OK;
}

enum status fabric_open(struct fabric *fabric, const struct net_config *config,
                        struct error *error) {
    assert(config->pool_count <= NET_MAX_POOLS);
    fabric->config = *config;
    if (config->device->bind_thread != NULL) {
        config->device->bind_thread(config->device);
    }
    if (getrandom(&fabric->self.id, sizeof(fabric->self.id), 0) < 0) {
        return error_set(error, STATUS_INTERNAL, "getrandom: %s", strerror(errno));
    }
    if (allocate_regions(fabric, error) != STATUS_OK ||
        network_choose(&fabric->network, config, error) != STATUS_OK) {
        return error->status;
    }
    ucs_status_t status = open_context(fabric);
    if (status == UCS_OK) {
        status = fabric_renew(fabric);
    }
    if (status != UCS_OK) {
        return error_set(error, STATUS_FAILED_PRECONDITION, "cannot start UCX: %s",
                         ucs_status_string(status));
    }
    fabric->self.flags = find_flags(fabric);
    return register_regions(fabric, error);
}

void fabric_close(struct fabric *fabric) {
    close_worker(fabric);
    for (size_t i = 0; i < COUNT_OF(fabric->regions); i++) {
        if (fabric->regions[i].key != NULL) {
            ucp_rkey_buffer_release(fabric->regions[i].key);
        }
        if (fabric->regions[i].handle != NULL) {
            ucp_mem_unmap(fabric->context, fabric->regions[i].handle);
        }
    }
    if (fabric->context != NULL) {
        ucp_cleanup(fabric->context);
    }
    struct device *device = fabric->config.device;
    if (fabric->queue != NULL) {
        device->queue_close(fabric->queue);
    }
    if (fabric->regions[REGION_STAGING].base != NULL) {
        device->free_pinned(device, fabric->regions[REGION_STAGING].base);
    }
    if (fabric->regions[REGION_SCRATCH].base != NULL) {
        device->free(device, fabric->regions[REGION_SCRATCH].base);
    }
}

// If the peer dies between two lanes, UCX 1.13 deletes the endpoint without the first lane, which
// we have no handle to. No suppression could single that out: its stack ends at UCX's allocator.
ucs_status_t fabric_connect(struct fabric *fabric, const ucp_ep_params_t *parameters,
                            ucp_ep_h *endpoint) {
#ifdef __SANITIZE_ADDRESS__
    __lsan_disable();
#endif
    ucs_status_t status = ucp_ep_create(fabric->worker, parameters, endpoint);
#ifdef __SANITIZE_ADDRESS__
    __lsan_enable();
#endif
    return status;
}

static void finish_send(void *request, ucs_status_t status, void *copy) {
    (void)status;
    free(copy);
    ucp_request_free(request);
}

void fabric_send(ucp_ep_h endpoint, unsigned id, uint32_t flags, const void *data, size_t bytes) {
    void *copy = alloc_copy(data, bytes, 1);
    ucp_request_param_t parameters = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                        UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_MEMORY_TYPE,
        .flags = flags | UCP_AM_SEND_FLAG_EAGER,
        .cb.send = finish_send,
        .user_data = copy,
        .memory_type = UCS_MEMORY_TYPE_HOST,
    };
    ucs_status_ptr_t request = ucp_am_send_nbx(endpoint, id, NULL, 0, copy, bytes, &parameters);
    if (!UCS_PTR_IS_PTR(request)) {
        free(copy);
    }
}

void fabric_listen(struct fabric *fabric, unsigned id, ucp_am_recv_callback_t handler,
                   void *context) {
    ucp_am_handler_param_t parameters = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                      UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = id,
        .flags = UCP_AM_FLAG_WHOLE_MSG,
        .cb = handler,
        .arg = context,
    };
    ucs_status_t status = ucp_worker_set_am_recv_handler(fabric->worker, &parameters);
    assert(status == UCS_OK);
}
