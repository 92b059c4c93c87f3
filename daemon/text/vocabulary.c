#include "daemon/text/vocabulary.h"

#include <ctype.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/alloc.h"
#include "common/arith.h"

enum {
    MAX_BASE64_BYTES = CEIL_DIV(VOCABULARY_MAX_TOKEN_BYTES, 3) * 4
};

// Most tokens fit in `head`, so a look-up touches one cache line.
struct vocabulary_slot {
    uint64_t head;
    int32_t id;
    uint32_t bytes; // 0 in a free slot.
};

static uint64_t word_at(struct text_span text, size_t at) {
    uint64_t word = 0;
    if (text.bytes - at >= sizeof word) {
        memcpy(&word, text.data + at, sizeof word);
        return word;
    }
    for (; at < text.bytes; at++) {
        word = word << 8 | (uint8_t)text.data[at];
    }
    return word;
}

// The slot that holds `text`, or the free one where it belongs.
static struct vocabulary_slot *find_slot(const struct vocabulary *vocabulary,
                                         struct text_span text) {
    static const uint64_t GOLDEN_RATIO = 0x9E3779B97F4A7C15;
    uint64_t head = word_at(text, 0);
    uint64_t hash = (head + text.bytes) * GOLDEN_RATIO;
    for (size_t at = sizeof head; at < text.bytes; at += sizeof head) {
        hash = (hash ^ hash >> 32 ^ word_at(text, at)) * GOLDEN_RATIO;
    }
    size_t mask = ((size_t)1 << vocabulary->slot_bits) - 1;
    for (size_t index = hash >> (64 - vocabulary->slot_bits);; index = (index + 1) & mask) {
        struct vocabulary_slot *slot = &vocabulary->slots[index];
        if (slot->bytes == 0) {
            return slot;
        }
        if (slot->head == head && slot->bytes == text.bytes &&
            (text.bytes <= sizeof head ||
             text_equal(text, vocabulary_piece(vocabulary, slot->id)))) {
            return slot;
        }
    }
}

int32_t vocabulary_find(const struct vocabulary *vocabulary, struct text_span bytes) {
    if (bytes.bytes > VOCABULARY_MAX_TOKEN_BYTES) {
        return VOCABULARY_NONE;
    }
    const struct vocabulary_slot *slot = find_slot(vocabulary, bytes);
    return slot->bytes > 0 ? slot->id : VOCABULARY_NONE;
}

struct text_span vocabulary_piece(const struct vocabulary *vocabulary, int32_t id) {
    const size_t *offset = &vocabulary->offsets[id];
    return (struct text_span){vocabulary->bytes.data + offset[0], offset[1] - offset[0]};
}

// Takes the next word, and counts the line breaks before it.
static struct text_span take_word(struct text_span *rest, size_t *line) {
    size_t start = 0;
    for (; start < rest->bytes && isspace((uint8_t)rest->data[start]); start++) {
        *line += rest->data[start] == '\n';
    }
    size_t end = start;
    while (end < rest->bytes && !isspace((uint8_t)rest->data[end])) {
        end++;
    }
    struct text_span word = {rest->data + start, end - start};
    *rest = (struct text_span){rest->data + end, rest->bytes - end};
    return word;
}

static bool append_base64(struct text_buffer *bytes, struct text_span word) {
    if (word.bytes > MAX_BASE64_BYTES || word.bytes % 4 != 0) {
        return false;
    }
    uint8_t decoded[MAX_BASE64_BYTES];
    int count = EVP_DecodeBlock(decoded, (const uint8_t *)word.data, (int)word.bytes);
    count -= (word.data[word.bytes - 1] == '=') + (word.data[word.bytes - 2] == '=');
    if (count <= 0 || count > VOCABULARY_MAX_TOKEN_BYTES) {
        return false;
    }
    text_append(bytes, (struct text_span){(const char *)decoded, count});
    return true;
}

static enum status read_lines(struct text_span rest, struct vocabulary *vocabulary,
                              struct error *error) {
    size_t capacity = 0;
    size_t line = 1;
    for (;; vocabulary->count++) {
        vocabulary->offsets = alloc_reserve(vocabulary->offsets, &capacity, vocabulary->count + 1,
                                            sizeof *vocabulary->offsets);
        vocabulary->offsets[vocabulary->count] = vocabulary->bytes.bytes;
        struct text_span token = take_word(&rest, &line);
        if (token.bytes == 0) {
            return STATUS_OK;
        }
        if (vocabulary->count == VOCABULARY_MAX_TOKENS) {
            return error_set(error, STATUS_INVALID_ARGUMENT, "more than %d tokens",
                             VOCABULARY_MAX_TOKENS);
        }
        if (!append_base64(&vocabulary->bytes, token)) {
            return error_set(error, STATUS_INVALID_ARGUMENT,
                             "line %zu does not begin with the base64 of 1 to %d bytes; the file "
                             "is cut, damaged or no tiktoken vocabulary",
                             line, VOCABULARY_MAX_TOKEN_BYTES);
        }
        char rank[sizeof "-2147483648"];
        snprintf(rank, sizeof rank, "%d", vocabulary->count);
        size_t rank_line = line;
        if (!text_is(take_word(&rest, &rank_line), rank) || rank_line != line) {
            return error_set(error, STATUS_INVALID_ARGUMENT,
                             "line %zu should end with the rank %s; the file is cut or out of "
                             "order",
                             line, rank);
        }
    }
}

static enum status index_tokens(struct vocabulary *vocabulary, struct error *error) {
    vocabulary->slot_bits = 1;
    while (1 << vocabulary->slot_bits < 2 * vocabulary->count) {
        vocabulary->slot_bits++;
    }
    vocabulary->slots = alloc_array((size_t)1 << vocabulary->slot_bits, sizeof *vocabulary->slots);
    for (int32_t id = 0; id < vocabulary->count; id++) {
        struct text_span piece = vocabulary_piece(vocabulary, id);
        struct vocabulary_slot *slot = find_slot(vocabulary, piece);
        if (slot->bytes > 0) {
            return error_set(error, STATUS_INVALID_ARGUMENT, "ranks %d and %d are the same token",
                             slot->id, id);
        }
        *slot = (struct vocabulary_slot){word_at(piece, 0), id, piece.bytes};
    }
    for (size_t value = 0; value < COUNT_OF(vocabulary->single_bytes); value++) {
        char byte = (char)value;
        vocabulary->single_bytes[value] = vocabulary_find(vocabulary, (struct text_span){&byte, 1});
        if (vocabulary->single_bytes[value] == VOCABULARY_NONE) {
            return error_set(error, STATUS_INVALID_ARGUMENT,
                             "no token is the byte 0x%02zx; the file is cut or incomplete", value);
        }
    }
    return STATUS_OK;
}

enum status vocabulary_parse(struct text_span file, struct vocabulary *vocabulary,
                             struct error *error) {
    *vocabulary = (struct vocabulary){0};
    enum status status = read_lines(text_without_bom(file), vocabulary, error);
    return status == STATUS_OK ? index_tokens(vocabulary, error) : status;
}

void vocabulary_release(struct vocabulary *vocabulary) {
    text_release(&vocabulary->bytes);
    free(vocabulary->offsets);
    free(vocabulary->slots);
}
