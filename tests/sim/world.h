// The simulator's clock, chance and order of events. A seed fixes all three.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "common/clock.h"
#include "common/id_map.h"
#include "common/status.h"

// A process. A frozen one's events wait, in order; a dead one's are dropped.
struct actor {
    bool dead;
    int64_t thaw_ns;
};

// Chances in a thousand.
struct faults {
    int lost_message; // Between workers.
    int slow_get;
    int64_t slow_get_ns; // A slow get takes from a quarter of this to all of it.
    int altered_get;
    int failed_copy;
    // Not a fault but a bug, to show that the simulator notices: receivers take a pull on trust.
    bool skip_confirmation;
};

struct world {
    uint64_t seed;
    uint64_t random;
    int64_t now_ns;
    struct faults faults;
    bool tracing;
    char violation[ERROR_MESSAGE_BYTES]; // The first thing that went wrong.
    struct id_map nodes;                 // By number: the last to be started with it.

    struct appointment *agenda; // A heap.
    size_t agenda_count;
    size_t agenda_capacity;
    uint64_t appointments;
    void **blocks;
    size_t block_count;
    size_t block_capacity;
};

struct world *world_create(uint64_t seed);
void world_destroy(struct world *world);

// Zeroed or copied memory that lasts as long as the world, so that dropped events leak nothing.
void *world_alloc(struct world *world, size_t count, size_t item_bytes);
void *world_copy(struct world *world, const void *items, size_t count, size_t item_bytes);

uint64_t world_mix(uint64_t a, uint64_t b);
int64_t world_between(struct world *world, int64_t least, int64_t most);
bool world_chance(struct world *world, int per_thousand);
int64_t world_latency_ns(struct world *world);

// `actor` is NULL for what happens outside any process.
void world_after(struct world *world, int64_t delay_ns, struct actor *actor,
                 void (*happen)(void *argument), void *argument);

// Stops early at a violation.
void world_run(struct world *world, int64_t duration_ns);

__attribute__((format(printf, 2, 3))) void world_violate(struct world *world, const char *format,
                                                         ...);
__attribute__((format(printf, 2, 3))) void world_trace(const struct world *world,
                                                       const char *format, ...);
