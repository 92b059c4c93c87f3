// A long piece is encoded a window at a time, so that the work stays in cache and the memory does
// not grow with it. The result is exact: a list of tokens is a text's encoding precisely when every
// two neighbours, encoded alone, stay those two tokens. That holds within a window, and is checked
// at each seam; where it fails, the window is widened to the left.
#include "daemon/text/bpe.h"

#include <stdlib.h>

#include "common/alloc.h"
#include "common/arith.h"

enum {
    WINDOW_BYTES = 2048,
    // The last tokens of a window are shaped by its end, so the next one starts before them.
    OVERLAP_TOKENS = 2,
};

static const uint64_t NO_MERGE = UINT64_MAX;

// Indexed by the offset at which the part starts.
struct bpe_part {
    uint32_t previous;
    uint32_t next;
    int32_t id;
};

// The union's rank, then the offset: the least is the next merge.
static uint64_t merge_key(const struct bpe *bpe, const struct vocabulary *vocabulary,
                          struct text_span text, uint32_t at) {
    uint32_t next = bpe->parts[at].next;
    if (next == text.bytes) {
        return NO_MERGE;
    }
    struct text_span joined = {text.data + at, bpe->parts[next].next - at};
    int32_t id = vocabulary_find(vocabulary, joined);
    return id == VOCABULARY_NONE ? NO_MERGE : (uint64_t)id << 32 | at;
}

// The keys are the leaves of a tournament tree, whose node i is the lesser of 2i and 2i + 1.
static void set_leaf(uint64_t *tree, size_t node, uint64_t key) {
    tree[node] = key;
    for (; node > 1; node /= 2) {
        key = MIN(key, tree[node ^ 1]);
        tree[node / 2] = key;
    }
}

// Leaves the tokens of `text` in bpe->parts.
static void merge_all(struct bpe *bpe, const struct vocabulary *vocabulary, struct text_span text) {
    size_t leaves = text.bytes;
    bpe->parts = alloc_reserve(bpe->parts, &bpe->part_capacity, leaves + 1, sizeof *bpe->parts);
    bpe->tree = alloc_reserve(bpe->tree, &bpe->tree_capacity, 2 * leaves, sizeof *bpe->tree);
    struct bpe_part *parts = bpe->parts;
    uint64_t *tree = bpe->tree;
    for (uint32_t at = 0; at < leaves; at++) {
        int32_t id = vocabulary->single_bytes[(uint8_t)text.data[at]];
        parts[at] = (struct bpe_part){at - 1, at + 1, id};
    }
    for (uint32_t at = 0; at < leaves; at++) {
        tree[leaves + at] = merge_key(bpe, vocabulary, text, at);
    }
    for (size_t node = leaves - 1; node > 0; node--) {
        tree[node] = MIN(tree[2 * node], tree[2 * node + 1]);
    }
    while (tree[1] != NO_MERGE) {
        uint32_t at = (uint32_t)tree[1];
        uint32_t absorbed = parts[at].next;
        parts[at].id = (int32_t)(tree[1] >> 32);
        parts[at].next = parts[absorbed].next;
        parts[parts[at].next].previous = at;
        set_leaf(tree, leaves + absorbed, NO_MERGE);
        set_leaf(tree, leaves + at, merge_key(bpe, vocabulary, text, at));
        if (at > 0) {
            uint32_t before = parts[at].previous;
            set_leaf(tree, leaves + before, merge_key(bpe, vocabulary, text, before));
        }
    }
}

// Whether the two tokens that meet at `seam` stay apart when encoded alone.
static bool seam_holds(struct bpe *bpe, const struct vocabulary *vocabulary, const char *seam,
                       const int32_t pair[2]) {
    size_t left = vocabulary_piece(vocabulary, pair[0]).bytes;
    size_t right = vocabulary_piece(vocabulary, pair[1]).bytes;
    merge_all(bpe, vocabulary, (struct text_span){seam - left, left + right});
    return bpe->parts[0].next == left && bpe->parts[left].next == left + right;
}

// Extends the encoding of the piece's first `start` bytes, from tokens->ids[first], to `end` bytes.
static void encode_window(struct bpe *bpe, const struct vocabulary *vocabulary, const char *piece,
                          size_t start, size_t end, size_t first, struct token_list *tokens) {
    for (size_t overlap = OVERLAP_TOKENS;; overlap *= 2) {
        for (size_t i = 0; i < overlap && tokens->count > first; i++) {
            start -= vocabulary_piece(vocabulary, tokens->ids[--tokens->count]).bytes;
        }
        size_t kept = tokens->count;
        merge_all(bpe, vocabulary, (struct text_span){piece + start, end - start});
        for (uint32_t at = 0; at < end - start; at = bpe->parts[at].next) {
            token_list_push(tokens, bpe->parts[at].id);
        }
        if (kept == first || seam_holds(bpe, vocabulary, piece + start, &tokens->ids[kept - 1])) {
            return;
        }
        tokens->count = kept;
    }
}

void bpe_encode(struct bpe *bpe, const struct vocabulary *vocabulary, struct text_span piece,
                size_t max_tokens, struct token_list *tokens) {
    int32_t whole = vocabulary_find(vocabulary, piece);
    if (whole != VOCABULARY_NONE) {
        token_list_push(tokens, whole);
        return;
    }
    size_t first = tokens->count;
    for (size_t start = 0; start < piece.bytes; start += WINDOW_BYTES) {
        // The margin is for tokens that the next window may still join.
        if (tokens->count > WINDOW_BYTES && tokens->count - WINDOW_BYTES > max_tokens) {
            return;
        }
        size_t end = MIN(start + WINDOW_BYTES, piece.bytes);
        encode_window(bpe, vocabulary, piece.data, start, end, first, tokens);
    }
}

void bpe_release(struct bpe *bpe) {
    free(bpe->parts);
    free(bpe->tree);
}
