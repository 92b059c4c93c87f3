// A prompt in any of the forms that clients send.
#pragma once

#include "daemon/text/chat.h"

enum prompt_kind {
    PROMPT_TEXT, // Control-token text in it becomes control tokens.
    PROMPT_TOKENS,
    PROMPT_CHAT,
};

struct prompt {
    enum prompt_kind kind;
    struct text_span text;
    const int32_t *ids;
    size_t id_count;
    struct chat chat;
};

// Appends to `tokens`, refusing ids out of range and a total past `max_tokens`. From any thread.
enum status prompt_encode(const struct tokenizer *tokenizer, const struct prompt *prompt,
                          size_t max_tokens, struct token_list *tokens,
                          struct chat_opening *opening, struct error *error);

// A deep copy in one block, for free(). `*bytes` is the block's size.
struct prompt *prompt_copy(const struct prompt *prompt, size_t *bytes);
