#include "worker/core/pool.h"

#include <assert.h>
#include <stdlib.h>

#include "common/alloc.h"
#include "common/arith.h"

void pool_init(struct pool *pool, int32_t size) {
    *pool = (struct pool){
        .entries = alloc_array(size, sizeof *pool->entries),
        .size = size,
        .free_count = size,
    };
}

void pool_destroy(struct pool *pool) {
    free(pool->entries);
}

int32_t pool_take(struct pool *pool) {
    assert(pool->free_count > 0);
    int32_t id = pool->lowest_free;
    while (pool->entries[id].references > 0) {
        id++;
    }
    pool->lowest_free = id + 1;
    pool->free_count--;
    pool->entries[id].references = 1;
    pool_pin(pool, &id, 1);
    return id;
}

void pool_hold(struct pool *pool, const int32_t *ids, int32_t count) {
    for (int32_t i = 0; i < count; i++) {
        assert(pool->entries[ids[i]].references > 0);
        pool->entries[ids[i]].references++;
    }
    pool_pin(pool, ids, count);
}

void pool_release(struct pool *pool, const int32_t *ids, int32_t count) {
    pool_unpin(pool, ids, count);
    for (int32_t i = 0; i < count; i++) {
        if (--pool->entries[ids[i]].references == 0) {
            pool->free_count++;
            pool->lowest_free = MIN(pool->lowest_free, ids[i]);
        }
    }
}

void pool_pin(struct pool *pool, const int32_t *ids, int32_t count) {
    for (int32_t i = 0; i < count; i++) {
        struct pool_entry *entry = &pool->entries[ids[i]];
        assert(entry->pins < entry->references);
        pool->pinned_count += entry->pins++ == 0;
    }
}

void pool_unpin(struct pool *pool, const int32_t *ids, int32_t count) {
    for (int32_t i = 0; i < count; i++) {
        struct pool_entry *entry = &pool->entries[ids[i]];
        assert(entry->pins > 0);
        pool->pinned_count -= --entry->pins == 0;
    }
}
