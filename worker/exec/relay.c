#include "worker/exec/relay.h"

static void move(struct relay *relay, struct queue *queue, struct transfer transfer) {
    traffic_start(relay->traffic, queue, &transfer, 1);
    traffic_finish(relay->traffic, queue);
}

void relay_receive(struct relay *relay, struct queue *queue, void *residual, size_t bytes) {
    int32_t before = (relay->rank + relay->stages - 1) % relay->stages;
    move(relay, queue, (struct transfer){before, false, residual, bytes});
}

void relay_send(struct relay *relay, struct queue *queue, void *residual, size_t bytes) {
    move(relay, queue, (struct transfer){(relay->rank + 1) % relay->stages, true, residual, bytes});
}
