// Which workers hold which prefixes. It only steers: workers check whole keys themselves, so the
// first 64 bits of one are enough here.
#include <stdlib.h>

#include "common/alloc.h"
#include "daemon/core/state.h"

struct holding {
    struct member *member;
    uint64_t key;
    uint64_t page_key;
    int32_t tail_tokens;
    struct holding *next; // With the same key.
    LIST_ENTRY(holding) link;
};

struct lengths {
    size_t count;
    struct {
        int32_t tail_tokens;
        int32_t holdings;
    } items[];
};

static uint64_t shorten(const struct prefix_key *key) {
    uint64_t id;
    memcpy(&id, key->bytes, sizeof id);
    return id;
}

static void count_length(struct cache_index *index, const struct holding *holding, int32_t change) {
    struct lengths *lengths = id_map_get(&index->lengths, holding->page_key);
    size_t count = lengths != NULL ? lengths->count : 0;
    size_t at = 0;
    while (at < count && lengths->items[at].tail_tokens != holding->tail_tokens) {
        at++;
    }
    if (at == count) {
        lengths = alloc_resize(lengths, 1, sizeof *lengths + (count + 1) * sizeof *lengths->items);
        lengths->count = count + 1;
        lengths->items[at].tail_tokens = holding->tail_tokens;
        lengths->items[at].holdings = 0;
        id_map_put(&index->lengths, holding->page_key, lengths);
    }
    lengths->items[at].holdings += change;
    if (lengths->items[at].holdings == 0) {
        lengths->items[at] = lengths->items[--lengths->count];
    }
    if (lengths->count == 0) {
        id_map_remove(&index->lengths, holding->page_key);
        free(lengths);
    }
}

static struct holding *find(const struct cache_index *index, const struct member *member,
                            uint64_t key) {
    struct holding *holding = id_map_get(&index->holdings, key);
    while (holding != NULL && holding->member != member) {
        holding = holding->next;
    }
    return holding;
}

void cache_index_add(struct cache_index *index, struct member *member,
                     const struct cache_entry *entry) {
    uint64_t key = shorten(&entry->key);
    if (find(index, member, key) != NULL) {
        return;
    }
    struct holding *holding = alloc_array(1, sizeof *holding);
    *holding = (struct holding){
        .member = member,
        .key = key,
        .page_key = shorten(&entry->page_key),
        .tail_tokens = entry->tokens % PREFIX_PAGE_TOKENS,
        .next = id_map_get(&index->holdings, key),
    };
    id_map_put(&index->holdings, key, holding);
    LIST_INSERT_HEAD(&member->holdings, holding, link);
    count_length(index, holding, 1);
}

static void remove_holding(struct cache_index *index, struct holding *holding) {
    struct holding *first = id_map_get(&index->holdings, holding->key);
    struct holding **place = &first;
    while (*place != holding) {
        place = &(*place)->next;
    }
    *place = holding->next;
    if (first != NULL) {
        id_map_put(&index->holdings, holding->key, first);
    } else {
        id_map_remove(&index->holdings, holding->key);
    }
    count_length(index, holding, -1);
    LIST_REMOVE(holding, link);
    free(holding);
}

void cache_index_remove(struct cache_index *index, struct member *member,
                        const struct cache_entry *entry) {
    struct holding *holding = find(index, member, shorten(&entry->key));
    if (holding != NULL) {
        remove_holding(index, holding);
    }
}

void cache_index_forget(struct cache_index *index, struct member *member) {
    struct holding *next;
    for (struct holding *each = LIST_FIRST(&member->holdings); each != NULL; each = next) {
        next = LIST_NEXT(each, link);
        remove_holding(index, each);
    }
}

void cache_index_match(const struct cache_index *index, const struct job_spec *spec,
                       int32_t most_tokens) {
    for (int32_t page = 0; page <= most_tokens / PREFIX_PAGE_TOKENS; page++) {
        int32_t start = page * PREFIX_PAGE_TOKENS;
        const struct lengths *lengths = id_map_get(&index->lengths, shorten(&spec->chain[page]));
        for (size_t i = 0; lengths != NULL && i < lengths->count; i++) {
            int32_t tokens = start + lengths->items[i].tail_tokens;
            if (tokens > most_tokens) {
                continue;
            }
            struct prefix_key key =
                prefix_extend(&spec->chain[page], spec->prompt + start, tokens - start);
            const struct holding *holding = id_map_get(&index->holdings, shorten(&key));
            for (; holding != NULL; holding = holding->next) {
                if (holding->member->cached_tokens < tokens) {
                    holding->member->cached_tokens = tokens;
                }
            }
        }
    }
}
