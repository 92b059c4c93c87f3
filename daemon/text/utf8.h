// UTF-8: checking it, and making it out of tokens that may end inside a character.
#pragma once

#include "common/status.h"
#include "daemon/text/buffer.h"

enum {
    UTF8_MAX_BYTES = 4
};

// The beginning of a character whose end has not come yet. Zeroed at the start.
struct utf8_stream {
    char pending[UTF8_MAX_BYTES];
    uint8_t count;
};

enum status utf8_check(struct text_span text, struct error *error);

// Appends whole characters to `text`. As in Python and in browsers, each longest run of bytes that
// begins a character but does not end one becomes a single U+FFFD.
void utf8_push(struct utf8_stream *stream, struct text_span bytes, struct text_buffer *text);
void utf8_flush(struct utf8_stream *stream, struct text_buffer *text);

// The two together, for bytes that are complete.
void utf8_append_repaired(struct text_buffer *text, struct text_span bytes);
