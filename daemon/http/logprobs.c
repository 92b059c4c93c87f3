#include "daemon/http/logprobs.h"

#include <math.h>

#include "daemon/text/json.h"

enum column {
    COLUMN_TOKENS,
    COLUMN_VALUES,
    COLUMN_TOP,
    COLUMN_OFFSETS,
};

static const float IMPOSSIBLE = -9999; // OpenAI's word for minus infinity, which JSON lacks.

static struct text_buffer *next_entry(struct logprobs *logprobs, enum column column) {
    struct text_buffer *out = &logprobs->columns[column];
    text_append_string(out, out->bytes > 0 ? "," : "");
    return out;
}

static void write_value(struct text_buffer *out, float logprob) {
    text_printf(out, "%#.9g", fmaxf(logprob, IMPOSSIBLE));
}

// A token that is not whole characters is spelt as OpenAI does, which keeps tokens distinct.
static void write_token(struct text_buffer *out, struct text_span piece) {
    struct error error;
    if (utf8_check(piece, &error) == STATUS_OK) {
        json_write_text(out, piece);
        return;
    }
    text_append_string(out, "\"bytes:");
    for (size_t i = 0; i < piece.bytes; i++) {
        text_printf(out, "\\\\x%02x", (uint8_t)piece.data[i]);
    }
    text_append_string(out, "\"");
}

static void open_chat_entry(struct text_buffer *out, struct text_span piece, float logprob) {
    text_append_string(out, "{\"token\":");
    write_token(out, piece);
    text_append_string(out, ",\"logprob\":");
    write_value(out, logprob);
    text_append_string(out, ",\"bytes\":[");
    for (size_t i = 0; i < piece.bytes; i++) {
        text_append_string(out, i > 0 ? "," : "");
        text_append_integer(out, (uint8_t)piece.data[i]);
    }
    text_append_string(out, "]");
}

void logprobs_add_chat(struct logprobs *logprobs, const struct tokenizer *tokenizer,
                       const struct scored_token *token) {
    struct text_buffer *out = next_entry(logprobs, COLUMN_TOKENS);
    open_chat_entry(out, tokenizer_piece(tokenizer, token->id), token->logprob);
    text_append_string(out, ",\"top_logprobs\":[");
    for (int32_t i = 0; i < token->top_count; i++) {
        text_append_string(out, i > 0 ? "," : "");
        open_chat_entry(out, tokenizer_piece(tokenizer, token->top_ids[i]), token->top_logprobs[i]);
        text_append_string(out, "}");
    }
    text_append_string(out, "]}");
}

static void write_member(struct text_buffer *out, struct text_span piece, float logprob) {
    write_token(out, piece);
    text_append_string(out, ":");
    write_value(out, logprob);
}

// The likeliest tokens, and the chosen one too.
static void write_top(struct text_buffer *out, const struct tokenizer *tokenizer,
                      const struct scored_token *token) {
    bool listed = false;
    text_append_string(out, "{");
    for (int32_t i = 0; i < token->top_count; i++) {
        bool chosen = token->top_ids[i] == token->id;
        text_append_string(out, i > 0 ? "," : "");
        write_member(out, tokenizer_piece(tokenizer, token->top_ids[i]),
                     chosen ? token->logprob : token->top_logprobs[i]);
        listed |= chosen;
    }
    if (!listed) {
        text_append_string(out, token->top_count > 0 ? "," : "");
        write_member(out, tokenizer_piece(tokenizer, token->id), token->logprob);
    }
    text_append_string(out, "}");
}

static void count_characters(struct logprobs *logprobs, struct text_span piece) {
    struct text_buffer whole = {0};
    utf8_push(&logprobs->stream, piece, &whole);
    for (size_t i = 0; i < whole.bytes; i++) {
        logprobs->characters += (whole.data[i] & 0xC0) != 0x80;
    }
    text_release(&whole);
}

void logprobs_add_completion(struct logprobs *logprobs, const struct tokenizer *tokenizer,
                             const struct scored_token *token, bool shown) {
    struct text_span piece = tokenizer_piece(tokenizer, token->id);
    write_token(next_entry(logprobs, COLUMN_TOKENS), piece);
    if (isnan(token->logprob)) {
        text_append_string(next_entry(logprobs, COLUMN_VALUES), "null");
        text_append_string(next_entry(logprobs, COLUMN_TOP), "null");
    } else {
        write_value(next_entry(logprobs, COLUMN_VALUES), token->logprob);
        write_top(next_entry(logprobs, COLUMN_TOP), tokenizer, token);
    }
    text_append_integer(next_entry(logprobs, COLUMN_OFFSETS), (int64_t)logprobs->characters);
    if (shown) {
        count_characters(logprobs, piece);
    }
}

void logprobs_copy(struct logprobs *target, const struct logprobs *source) {
    for (size_t i = 0; i < LOGPROBS_COLUMNS; i++) {
        text_append(&target->columns[i], text_view(&source->columns[i]));
    }
    target->characters = source->characters + (source->stream.count > 0);
}

size_t logprobs_bytes(const struct logprobs *logprobs) {
    size_t bytes = 0;
    for (size_t i = 0; i < LOGPROBS_COLUMNS; i++) {
        bytes += logprobs->columns[i].bytes;
    }
    return bytes;
}

void logprobs_flush(struct logprobs *logprobs, bool chat, struct text_buffer *out) {
    static const char *const OPENINGS[LOGPROBS_COLUMNS] = {
        "{\"tokens\":[", "],\"token_logprobs\":[", "],\"top_logprobs\":[", "],\"text_offset\":["};
    for (size_t i = 0; i < (chat ? 1 : LOGPROBS_COLUMNS); i++) {
        text_append_string(out, chat ? "{\"content\":[" : OPENINGS[i]);
        text_append(out, text_view(&logprobs->columns[i]));
    }
    text_append_string(out, "]}");
    logprobs_release(logprobs);
}

void logprobs_release(struct logprobs *logprobs) {
    for (size_t i = 0; i < LOGPROBS_COLUMNS; i++) {
        text_release(&logprobs->columns[i]);
    }
}
