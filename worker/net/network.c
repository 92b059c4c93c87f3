#include "worker/net/network.h"

#include <net/if.h>
#include <string.h>

static enum status choose_port(struct network *network, const struct net_config *config,
                               struct error *error) {
    const char *wanted = config->interface;
    network->port_count = verbs_find_ports(config->device->pci_address, network->ports);
    if (network->port_count == 0) {
        return error_set(error, STATUS_FAILED_PRECONDITION,
                         "there is no RDMA device; check ibv_devinfo, and that a container is "
                         "given /dev/infiniband");
    }
    const struct verbs_port *port = NULL;
    for (int32_t i = 0; wanted != NULL && port == NULL && i < network->port_count; i++) {
        const struct verbs_port *each = &network->ports[i];
        if (strcmp(each->name, wanted) == 0 || strcmp(each->device, wanted) == 0) {
            port = each;
        }
    }
    if (wanted == NULL) {
        port = verbs_best_port(network->ports, network->port_count);
    } else if (port == NULL) {
        return error_set(error, STATUS_NOT_FOUND, "there is no RDMA port '%s'; the first is %s",
                         wanted, network->ports[0].name);
    }
    if (port == NULL || !port->active) {
        return error_set(error, STATUS_FAILED_PRECONDITION,
                         "RDMA port %s is down; check its cable and the subnet manager",
                         port != NULL ? port->name : network->ports[0].name);
    }
    int failure = verbs_try_register(port, LEAST_LOCKED_BYTES);
    if (failure != 0) {
        return error_set(error, STATUS_FAILED_PRECONDITION,
                         "cannot register %d MiB with %s (%s); " MEMLOCK_REMEDY,
                         LEAST_LOCKED_BYTES >> 20, port->name, strerror(failure));
    }
    network->port = port;
    return STATUS_OK;
}

enum status network_choose(struct network *network, const struct net_config *config,
                           struct error *error) {
    if (config->transport != NET_TCP) {
        bool required = config->transport == NET_RDMA || config->interface != NULL;
        if (choose_port(network, config, &network->port_trouble) != STATUS_OK && required) {
            *error = network->port_trouble;
            return error->status;
        }
        return STATUS_OK;
    }
    if (config->interface == NULL) {
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "--transport tcp needs --transport-interface, naming a trusted network: "
                         "whoever reaches that port can read and write this process's memory");
    }
    if (if_nametoindex(config->interface) == 0) {
        return error_set(error, STATUS_NOT_FOUND, "there is no network interface '%s'",
                         config->interface);
    }
    return STATUS_OK;
}
