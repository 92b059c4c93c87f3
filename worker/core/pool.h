// Counted ids for slots or pages. An id is free with no references, and evictable with references
// but no pins.
#pragma once

#include <stdint.h>

struct pool_entry {
    int32_t references;
    int32_t pins;
};

struct pool {
    struct pool_entry *entries;
    int32_t size;
    int32_t free_count;
    int32_t pinned_count;
    int32_t lowest_free; // No id below it is free.
};

void pool_init(struct pool *pool, int32_t size);
void pool_destroy(struct pool *pool);

// The lowest free id, held. Ascending ids make long runs, which move faster.
int32_t pool_take(struct pool *pool);

// A hold is a reference and a pin.
void pool_hold(struct pool *pool, const int32_t *ids, int32_t count);
void pool_release(struct pool *pool, const int32_t *ids, int32_t count);

void pool_pin(struct pool *pool, const int32_t *ids, int32_t count);
void pool_unpin(struct pool *pool, const int32_t *ids, int32_t count);

// Free or evictable.
static inline int32_t pool_available(const struct pool *pool) {
    return pool->size - pool->pinned_count;
}
