#include "daemon/api/prompt.h"

#include <stdalign.h>
#include <string.h>

#include "common/alloc.h"
#include "common/arith.h"

static enum status append_ids(const struct tokenizer *tokenizer, const struct prompt *prompt,
                              size_t max_tokens, struct token_list *tokens, struct error *error) {
    if (tokens->count + prompt->id_count > max_tokens) {
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "the prompt has %zu tokens, more than the maximum context length of %zu",
                         tokens->count + prompt->id_count, max_tokens);
    }
    int32_t vocab = tokenizer_size(tokenizer);
    for (size_t i = 0; i < prompt->id_count; i++) {
        int32_t id = prompt->ids[i];
        if (id < 0 || id >= vocab) {
            return error_set(error, STATUS_INVALID_ARGUMENT,
                             "token id %d, at position %zu, is out of range: ids run from 0 to %d",
                             id, i, vocab - 1);
        }
        token_list_push(tokens, id);
    }
    return STATUS_OK;
}

enum status prompt_encode(const struct tokenizer *tokenizer, const struct prompt *prompt,
                          size_t max_tokens, struct token_list *tokens,
                          struct chat_opening *opening, struct error *error) {
    *opening = (struct chat_opening){0};
    if (prompt->kind == PROMPT_CHAT) {
        return chat_render(tokenizer, &prompt->chat, max_tokens, tokens, opening, error);
    }
    if (prompt->kind == PROMPT_TEXT) {
        return tokenizer_encode(tokenizer, prompt->text, ENCODE_CONTROLS, max_tokens, tokens,
                                error);
    }
    return append_ids(tokenizer, prompt, max_tokens, tokens, error);
}

// With no memory, it only measures.
struct block {
    char *memory;
    size_t bytes;
};

// Gives the copy, or the original while measuring.
static void *put(struct block *block, const void *items, size_t bytes) {
    size_t offset = block->bytes;
    block->bytes += ROUND_UP(bytes, alignof(void *));
    if (block->memory == NULL || bytes == 0) {
        return (void *)items;
    }
    return memcpy(block->memory + offset, items, bytes);
}

static void put_span(struct block *block, struct text_span *span) {
    const char *data = put(block, span->data, span->bytes);
    if (block->memory != NULL) {
        span->data = span->bytes > 0 ? data : "";
    }
}

static void put_message(struct block *block, struct chat_message *message) {
    put_span(block, &message->role);
    put_span(block, &message->name);
    put_span(block, &message->content);
    put_span(block, &message->call_id);
    struct chat_call *calls = put(block, message->calls, message->call_count * sizeof *calls);
    for (size_t i = 0; i < message->call_count; i++) {
        put_span(block, &calls[i].id);
        put_span(block, &calls[i].name);
        put_span(block, &calls[i].arguments);
    }
    if (block->memory != NULL) {
        message->calls = calls;
    }
}

static struct prompt put_parts(struct block *block, struct prompt prompt) {
    block->bytes = sizeof prompt;
    put_span(block, &prompt.text);
    prompt.ids = put(block, prompt.ids, prompt.id_count * sizeof *prompt.ids);
    struct chat *chat = &prompt.chat;
    put_span(block, &chat->tools_json);
    put_span(block, &chat->tool_name);
    struct chat_message *messages =
        put(block, chat->messages, chat->message_count * sizeof *messages);
    for (size_t i = 0; i < chat->message_count; i++) {
        put_message(block, &messages[i]);
    }
    chat->messages = messages;
    return prompt;
}

struct prompt *prompt_copy(const struct prompt *prompt, size_t *bytes) {
    struct block block = {0};
    put_parts(&block, *prompt);
    struct prompt *copy = alloc_resize(NULL, block.bytes, 1);
    block.memory = (char *)copy;
    *copy = put_parts(&block, *prompt);
    *bytes = block.bytes;
    return copy;
}
