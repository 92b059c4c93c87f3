// The byte strings of tiktoken.model. A string's rank is both its id and its turn to be merged.
#pragma once

#include "common/status.h"
#include "daemon/text/buffer.h"

enum {
    VOCABULARY_MAX_TOKENS = 1 << 22,
    VOCABULARY_MAX_TOKEN_BYTES = 1024,
    VOCABULARY_NONE = -1,
};

struct vocabulary_slot;

struct vocabulary {
    int32_t count;
    struct text_buffer bytes; // Every token, in order.
    size_t *offsets;          // [count + 1]
    struct vocabulary_slot *slots;
    int slot_bits;
    int32_t single_bytes[256];
};

// `file` has lines of "BASE64 RANK". Release the vocabulary whether or not this succeeds.
enum status vocabulary_parse(struct text_span file, struct vocabulary *vocabulary,
                             struct error *error);
void vocabulary_release(struct vocabulary *vocabulary);

// The id, or VOCABULARY_NONE.
int32_t vocabulary_find(const struct vocabulary *vocabulary, struct text_span bytes);
struct text_span vocabulary_piece(const struct vocabulary *vocabulary, int32_t id);
