// What libibverbs says of this host's RDMA ports. UCX moves the bytes.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    VERBS_MAX_PORTS = 64
};

struct verbs_port {
    char device[64];        // "mlx5_0"
    char name[72];          // "mlx5_0:1"
    const char *link_layer; // "InfiniBand" or "Ethernet"
    bool active;
    double gigabits_per_s;
    char gid[48];      // The last in the table, which on RoCE is the routable one. May be empty.
    int32_t closeness; // To the PCI device that was asked about; see verbs_closeness.
};

// Returns how many ports there are. `pci_address` is a GPU's, or empty.
int32_t verbs_find_ports(const char *pci_address, struct verbs_port ports[VERBS_MAX_PORTS]);

// Ranks two sysfs device folders: more for each PCI bridge above both, then for one NUMA node.
int32_t verbs_closeness(const char *first_folder, const char *second_folder);

// The active port that is closest, and then fastest. NULL if none is active.
const struct verbs_port *verbs_best_port(const struct verbs_port *ports, int32_t count);

// Registers and releases so much host memory. Returns 0, or the errno that stopped it.
int verbs_try_register(const struct verbs_port *port, size_t bytes);
