#include "worker/exec/traffic.h"

void traffic_start(struct traffic *traffic, struct queue *queue, const struct transfer *transfers,
                   size_t count) {
    for (size_t i = 0; i < count; i++) {
        traffic->sent_bytes += transfers[i].sends ? transfers[i].bytes : 0;
    }
    exchange_start(traffic->exchange, queue, transfers, count);
}

void traffic_finish(struct traffic *traffic, struct queue *queue) {
    traffic->ops->stopwatch(queue, &(struct stopwatch_args){traffic->stopwatch, .stops = false});
    exchange_finish(traffic->exchange, queue);
    traffic->ops->stopwatch(queue, &(struct stopwatch_args){traffic->stopwatch, .stops = true});
}
