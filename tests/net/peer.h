// The two ends of a transfer test: a source in a child process, and a receiver in this one.
#pragma once

#include <semaphore.h>
#include <stdatomic.h>
#include <sys/types.h>

#include "worker/net/net.h"

enum {
    PEER_POOLS = 2
};

struct peer_config {
    enum device_kind device;
    enum net_transport transport;
    bool always_stage;
    int64_t stall_ns;
    uint64_t pool_bytes[PEER_POOLS];
    uint64_t filled_bytes; // How much of the end of each pool is given contents. 0 means all.
};

// A net and its pools. Each 8 bytes of a pool start as a hash of `seed` and their place.
struct peer {
    struct device *device;
    struct queue *queue;
    struct net_config config;
    struct net *net;
    atomic_int renewals;
};

struct source {
    pid_t pid;
    int socket;
};

struct outcome {
    sem_t ended;
    atomic_int completions;
    struct net_result result;
};

enum {
    SOURCE_SEED = 1,
    RECEIVER_SEED = 2,
};

// Call first in main: in a child made by source_start it serves, and does not return.
void source_main(int argc, char **argv);

struct source source_start(const struct peer_config *config);
uint8_t *source_offer(const struct source *source, const struct net_range *ranges,
                      size_t range_count, size_t *offer_bytes);
// Turns the tables: it pulls all of `range` from the offer many times over.
// Returns how the first pull ended.
enum status source_start_pulling(const struct source *source, const uint8_t *offer,
                                 size_t offer_bytes, struct net_range range);
void source_freeze(const struct source *source);
void source_kill(struct source *source);
// Returns whether it closed its net and exited cleanly. True after source_kill.
bool source_stop(struct source *source);

void peer_open(struct peer *peer, const struct peer_config *config, uint64_t seed);
void peer_close(struct peer *peer);

// Whether `range` of the peer's pools holds what a peer with `seed` started with at `origin`.
bool peer_holds(const struct peer *peer, struct net_range range, uint64_t seed,
                struct net_range origin);

void outcome_start(struct outcome *outcome, const struct peer *peer, uint64_t pull_id,
                   const uint8_t *offer, size_t offer_bytes, const struct net_piece *pieces,
                   size_t piece_count);
enum status outcome_wait(struct outcome *outcome);
