// Moves device memory between a group's ranks, in order with a queue's work: through NCCL on GPUs,
// where it can be recorded, and through UCX on the CPU. One thread at a time uses an exchange. A
// failure fails the group.
#pragma once

#include "worker/group/group.h"
#include "worker/net/net.h"

// What one rank sends to another meets that one's receives from it, in order and in equal sizes.
struct transfer {
    int32_t rank; // Not this one.
    bool sends;
    void *memory;
    size_t bytes; // With 0, both ranks skip it.
};

struct exchange;

// Every rank calls it, like group_gather, with the same kind of device. A group may have several,
// which run independently. Of `config`, only the device, the transport and the interface count.
enum status exchange_open(struct group *group, const struct net_config *config,
                          struct exchange **exchange, struct error *error);

// After the recordings that use it, and before its group.
void exchange_close(struct exchange *exchange);

// The transfers run together, after what `queue` holds now and beside what it is given next. Finish
// them before starting others. The first use of each pair of ranks must not be a recorded one.
void exchange_start(struct exchange *exchange, struct queue *queue,
                    const struct transfer *transfers, size_t count);

// What `queue` is given next runs after those transfers. Only on the CPU does this call wait.
void exchange_finish(struct exchange *exchange, struct queue *queue);
