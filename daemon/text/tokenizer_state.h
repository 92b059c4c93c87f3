// What tokenizer_load.c builds and tokenizer.c uses.
#pragma once

#include "daemon/text/tokenizer.h"
#include "daemon/text/vocabulary.h"

// A token that no merge reaches: every id from the vocabulary's count up to the model's size.
struct added_token {
    char *text;
    size_t bytes;
    int32_t id;
    bool special;
};

struct tokenizer {
    struct vocabulary vocabulary;
    size_t added_count;
    struct added_token *added;  // By id.
    struct added_token *sorted; // The same by text, of which none begins with another.
    bool begins_added[256];
    int32_t controls[CONTROL_COUNT];
    struct token_list end_tokens;
    struct error chat_refusal; // STATUS_OK where chat works.
};

// The added token with which `text` begins, or NULL.
const struct added_token *tokenizer_find_added(const struct tokenizer *tokenizer,
                                               struct text_span text);
