#include "worker/net/report.h"

#include <assert.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/resource.h>

__attribute__((format(printf, 3, 4))) static void add(struct net_report *report, bool is_problem,
                                                      const char *format, ...) {
    assert(report->count < NET_MAX_FINDINGS);
    struct net_finding *finding = &report->findings[report->count++];
    finding->is_problem = is_problem;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(finding->text, sizeof(finding->text), format, arguments);
    va_end(arguments);
}

static void report_ports(struct net_report *report, const struct network *network) {
    for (int32_t i = 0; i < network->port_count; i++) {
        const struct verbs_port *port = &network->ports[i];
        add(report, false, "RDMA port %s: %s, %s, %g Gb/s, GID %s%s", port->name,
            port->active ? "active" : "down", port->link_layer, port->gigabits_per_s,
            port->gid[0] != '\0' ? port->gid : "none", port == network->port ? ", in use" : "");
    }
    if (network->port == NULL) {
        // A host with no device at all is the ordinary single-host case.
        add(report, network->port_count > 0, "state moves within this host only, as %s",
            network->port_trouble.message);
        return;
    }
    struct rlimit limit;
    if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) {
        add(report, false, "locked memory: no limit");
    } else {
        add(report, false, "locked memory: limit of %ju MiB, and the pools were registered",
            (uintmax_t)limit.rlim_cur >> 20);
    }
}

static void report_pools(struct net_report *report, const struct fabric *fabric) {
    uint64_t flags = fabric->self.flags;
    bool on_gpu = flags & OFFER_ON_GPU;
    if (fabric->config.always_stage || (on_gpu && fabric->config.transport == NET_TCP)) {
        add(report, false, "state is staged through pinned host memory, as the flags ask");
    } else if (!on_gpu) {
        add(report, false, "state is in host memory, and is read directly");
    } else if (!fabric->knows_gpu_memory) {
        add(report, true,
            "this UCX has no CUDA support, so state is staged through pinned host memory; put one "
            "built with CUDA (1.22 or later) on LD_LIBRARY_PATH, or use the CUDA image");
    } else if (fabric->network.port == NULL) {
        add(report, false, "GPU memory is read directly within this host, by CUDA IPC");
    } else if (flags & OFFER_GPU_DIRECT) {
        add(report, false, "GPU memory is registered with %s (GPUDirect RDMA)",
            fabric->network.port->name);
    } else {
        add(report, true,
            "GPU memory cannot be registered with %s, so between hosts state is staged through "
            "pinned host memory; load nvidia-peermem, or use NVIDIA's open driver for dma-buf",
            fabric->network.port->name);
    }
}

void report_fill(struct net_report *report, const struct fabric *fabric) {
    add(report, false, "UCX %s", ucp_get_version_string());
    if (fabric->config.transport == NET_TCP) {
        add(report, true,
            "UCX listens for TCP on %s, and whoever reaches that port can read and write this "
            "process's memory; keep that network private, or use RDMA",
            fabric->config.interface);
    } else {
        report_ports(report, &fabric->network);
    }
    report_pools(report, fabric);
}
