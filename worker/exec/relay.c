#include "worker/exec/relay.h"

static void move(struct relay *relay, struct queue *queue, struct transfer transfer) {
    exchange_start(relay->exchange, queue, &transfer, 1);
    exchange_finish(relay->exchange, queue);
}

void relay_receive(struct relay *relay, struct queue *queue, void *residual, size_t bytes) {
    int32_t before = (relay->rank + relay->stages - 1) % relay->stages;
    move(relay, queue, (struct transfer){before, false, residual, bytes});
}

void relay_send(struct relay *relay, struct queue *queue, void *residual, size_t bytes) {
    move(relay, queue, (struct transfer){(relay->rank + 1) % relay->stages, true, residual, bytes});
    relay->sent_bytes += bytes;
}
