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
    network->port = port;
    return STATUS_OK;
}

static enum status try_locking(const struct verbs_port *port, struct error *error) {
    int failure = verbs_try_register(port, LEAST_LOCKED_BYTES);
    if (failure != 0) {
        return error_set(error, STATUS_FAILED_PRECONDITION,
                         "cannot register %d MiB with %s (%s); " MEMLOCK_REMEDY,
                         LEAST_LOCKED_BYTES >> 20, port->name, strerror(failure));
    }
    return STATUS_OK;
}

static enum status check_interface(const struct net_config *config, struct error *error) {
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

static bool is_required(const struct net_config *config) {
    return config->transport != NET_AUTO || config->interface != NULL;
}

enum status network_choose(struct network *network, const struct net_config *config,
                           struct error *error) {
    if (config->transport == NET_TCP) {
        return check_interface(config, error);
    }
    if (is_required(config)) {
        return choose_port(network, config, error);
    }
    if (choose_port(network, config, &network->port_trouble) == STATUS_OK &&
        try_locking(network->port, &network->port_trouble) != STATUS_OK) {
        network->port = NULL;
    }
    return STATUS_OK;
}

enum status net_check(const struct net_config *config, struct error *error) {
    struct network network = {0};
    if (is_required(config) && network_choose(&network, config, error) != STATUS_OK) {
        return error->status;
    }
    return network.port != NULL ? try_locking(network.port, error) : STATUS_OK;
}
