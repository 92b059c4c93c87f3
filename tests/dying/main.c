// Is killed in the middle of a message to the worker whose offer is on standard input: after UCX
// has taken a place in that worker's shared-memory queue, and before it has filled it.
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "worker/net/stage.h"

enum {
    MOST_OFFER_BYTES = 1 << 16,
    MESSAGE_BYTES = 1024,
};

static void die(int number) {
    (void)number;
    raise(SIGKILL);
}

int main(void) {
    static uint8_t data[MOST_OFFER_BYTES];
    static struct fabric fabric;
    struct net_config config = {.transport = NET_AUTO};
    struct offer offer;
    struct error error;
    if (offer_parse(data, fread(data, 1, sizeof data, stdin), &offer, &error) != STATUS_OK ||
        device_open(DEVICE_CPU, 0, &config.device, &error) != STATUS_OK ||
        fabric_open(&fabric, &config, &error) != STATUS_OK) {
        fprintf(stderr, "%s\n", error.message);
        return EXIT_FAILURE;
    }
    ucp_ep_params_t parameters = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                  .address = offer.source.address.data};
    ucp_ep_h endpoint;
    if (fabric_connect(&fabric, &parameters, &endpoint) != UCS_OK) {
        return EXIT_FAILURE;
    }
    void *unreadable = mmap(NULL, MESSAGE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    signal(SIGSEGV, die);
    ucp_am_send_nbx(endpoint, STAGE_ASK, NULL, 0, unreadable, MESSAGE_BYTES,
                    &(ucp_request_param_t){0});
    for (;;) {
        ucp_worker_progress(fabric.worker);
    }
}
