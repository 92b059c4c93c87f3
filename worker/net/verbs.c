#include "worker/net/verbs.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/alloc.h"

// The codes are those of the InfiniBand specification's PortInfo.
static double port_gigabits_per_s(const struct ibv_port_attr *port) {
    static const double lanes[UINT8_MAX + 1] = {[1] = 1, [2] = 4, [4] = 8, [8] = 12, [16] = 2};
    static const double lane_rate[UINT8_MAX + 1] = {
        [1] = 2.5, [2] = 5, [4] = 10, [8] = 10, [16] = 14, [32] = 25, [64] = 50, [128] = 100,
    };
    return lanes[port->active_width] * lane_rate[port->active_speed];
}

static long numa_node_of(const char *folder) {
    char *path = alloc_printf("%s/numa_node", folder);
    FILE *file = fopen(path, "re");
    free(path);
    if (file == NULL) {
        return -1;
    }
    char line[16];
    long node = fgets(line, sizeof(line), file) != NULL ? strtol(line, NULL, 10) : -1;
    fclose(file);
    return node;
}

int32_t verbs_closeness(const char *first_folder, const char *second_folder) {
    char first[PATH_MAX];
    char second[PATH_MAX];
    if (realpath(first_folder, first) == NULL || realpath(second_folder, second) == NULL) {
        return 0;
    }
    int32_t shared_folders = 0;
    for (size_t i = 0; first[i] != '\0' && first[i] == second[i]; i++) {
        shared_folders += first[i] == '/';
    }
    long node = numa_node_of(first);
    return 2 * shared_folders + (node >= 0 && node == numa_node_of(second));
}

static int32_t device_closeness(const struct ibv_device *device, const char *pci_address) {
    if (pci_address[0] == '\0') {
        return 0;
    }
    char *gpu = alloc_printf("/sys/bus/pci/devices/%s", pci_address);
    for (char *letter = gpu; *letter != '\0'; letter++) {
        *letter = (char)tolower((unsigned char)*letter);
    }
    char *card = alloc_printf("%s/device", device->ibdev_path);
    int32_t closeness = verbs_closeness(gpu, card);
    free(card);
    free(gpu);
    return closeness;
}

static bool describe_port(struct ibv_context *context, uint8_t number, struct verbs_port *port) {
    struct ibv_port_attr attributes;
    if (ibv_query_port(context, number, &attributes) != 0) {
        return false;
    }
    *port = (struct verbs_port){
        .link_layer = attributes.link_layer == IBV_LINK_LAYER_ETHERNET ? "Ethernet" : "InfiniBand",
        .active = attributes.state == IBV_PORT_ACTIVE,
        .gigabits_per_s = port_gigabits_per_s(&attributes),
    };
    snprintf(port->device, sizeof(port->device), "%s", context->device->name);
    snprintf(port->name, sizeof(port->name), "%s:%u", context->device->name, number);
    for (int index = 0; index < attributes.gid_tbl_len; index++) {
        union ibv_gid gid;
        if (ibv_query_gid(context, number, index, &gid) == 0 && gid.global.interface_id != 0) {
            inet_ntop(AF_INET6, gid.raw, port->gid, sizeof(port->gid));
        }
    }
    return true;
}

int32_t verbs_find_ports(const char *pci_address, struct verbs_port ports[VERBS_MAX_PORTS]) {
    struct ibv_device **devices = ibv_get_device_list(NULL);
    if (devices == NULL) {
        return 0;
    }
    int32_t count = 0;
    for (struct ibv_device **device = devices; *device != NULL; device++) {
        // A container sees the host's devices in sysfs, but can open only those it was given.
        struct ibv_context *context = ibv_open_device(*device);
        if (context == NULL) {
            continue;
        }
        struct ibv_device_attr attributes;
        int port_count = ibv_query_device(context, &attributes) == 0 ? attributes.phys_port_cnt : 0;
        for (int number = 1; number <= port_count && count < VERBS_MAX_PORTS; number++) {
            if (describe_port(context, (uint8_t)number, &ports[count])) {
                ports[count++].closeness = device_closeness(*device, pci_address);
            }
        }
        ibv_close_device(context);
    }
    ibv_free_device_list(devices);
    return count;
}

const struct verbs_port *verbs_best_port(const struct verbs_port *ports, int32_t count) {
    const struct verbs_port *best = NULL;
    for (const struct verbs_port *port = ports; port < ports + count; port++) {
        if (port->active &&
            (best == NULL || port->closeness > best->closeness ||
             (port->closeness == best->closeness && port->gigabits_per_s > best->gigabits_per_s))) {
            best = port;
        }
    }
    return best;
}

static int try_register_on(struct ibv_device *device, size_t bytes) {
    struct ibv_context *context = ibv_open_device(device);
    if (context == NULL) {
        return errno;
    }
    void *memory = alloc_array(bytes, 1);
    struct ibv_pd *domain = ibv_alloc_pd(context);
    struct ibv_mr *region =
        domain != NULL ? ibv_reg_mr(domain, memory, bytes, IBV_ACCESS_LOCAL_WRITE) : NULL;
    int failure = region == NULL ? errno : 0;
    if (region != NULL) {
        ibv_dereg_mr(region);
    }
    if (domain != NULL) {
        ibv_dealloc_pd(domain);
    }
    free(memory);
    ibv_close_device(context);
    return failure;
}

int verbs_try_register(const struct verbs_port *port, size_t bytes) {
    struct ibv_device **devices = ibv_get_device_list(NULL);
    if (devices == NULL) {
        return errno;
    }
    int failure = ENODEV;
    for (struct ibv_device **device = devices; *device != NULL; device++) {
        if (strcmp((*device)->name, port->device) == 0) {
            failure = try_register_on(*device, bytes);
        }
    }
    ibv_free_device_list(devices);
    return failure;
}
