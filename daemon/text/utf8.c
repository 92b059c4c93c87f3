#include "daemon/text/utf8.h"

static const char REPLACEMENT[] = "\xEF\xBF\xBD";

// 0 for a byte that begins no character.
static size_t character_bytes(uint8_t lead) {
    if (lead < 0x80) {
        return 1;
    }
    if (lead < 0xC2 || lead > 0xF4) {
        return 0;
    }
    return 2 + (lead >= 0xE0) + (lead >= 0xF0);
}

// The second byte also rules out overlong forms, surrogates and anything past U+10FFFF.
static bool continues(uint8_t lead, size_t index, uint8_t byte) {
    uint8_t least = 0x80;
    uint8_t most = 0xBF;
    if (index == 1) {
        least = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : least;
        most = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : most;
    }
    return byte >= least && byte <= most;
}

enum status utf8_check(struct text_span text, struct error *error) {
    for (size_t at = 0; at < text.bytes;) {
        size_t bytes = character_bytes(text.data[at]);
        bool valid = bytes > 0 && bytes <= text.bytes - at;
        for (size_t i = 1; valid && i < bytes; i++) {
            valid = continues(text.data[at], i, text.data[at + i]);
        }
        if (!valid) {
            return error_set(error, STATUS_INVALID_ARGUMENT,
                             "the text is not valid UTF-8 at byte %zu", at);
        }
        at += bytes;
    }
    return STATUS_OK;
}

void utf8_push(struct utf8_stream *stream, struct text_span bytes, struct text_buffer *text) {
    for (size_t at = 0; at < bytes.bytes; at++) {
        if (stream->count > 0 && !continues(stream->pending[0], stream->count, bytes.data[at])) {
            utf8_flush(stream, text);
        }
        stream->pending[stream->count++] = bytes.data[at];
        size_t needed = character_bytes(stream->pending[0]);
        if (needed == 0) {
            utf8_flush(stream, text);
        } else if (needed == stream->count) {
            text_append(text, (struct text_span){stream->pending, needed});
            stream->count = 0;
        }
    }
}

void utf8_flush(struct utf8_stream *stream, struct text_buffer *text) {
    if (stream->count > 0) {
        text_append_string(text, REPLACEMENT);
        stream->count = 0;
    }
}

void utf8_append_repaired(struct text_buffer *text, struct text_span bytes) {
    struct utf8_stream stream = {0};
    utf8_push(&stream, bytes, text);
    utf8_flush(&stream, text);
}
