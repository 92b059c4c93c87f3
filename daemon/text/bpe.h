// Byte-pair encoding: keep joining the two neighbours whose union has the lowest rank, leftmost
// first.
#pragma once

#include "daemon/text/vocabulary.h"

// One thread's working memory, zeroed at the start.
struct bpe {
    struct bpe_part *parts;
    size_t part_capacity;
    uint64_t *tree;
    size_t tree_capacity;
};

// Appends the ids of a piece of under 4 GiB. May give up once `tokens` is longer than `max_tokens`.
void bpe_encode(struct bpe *bpe, const struct vocabulary *vocabulary, struct text_span piece,
                size_t max_tokens, struct token_list *tokens);
void bpe_release(struct bpe *bpe);
