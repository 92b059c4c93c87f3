#include "daemon/text/buffer.h"

#include <assert.h>
#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/alloc.h"

struct text_span text_of(const char *string) {
    return string ? (struct text_span){string, strlen(string)} : (struct text_span){"", 0};
}

bool text_equal(struct text_span left, struct text_span right) {
    return left.bytes == right.bytes &&
           (left.bytes == 0 || memcmp(left.data, right.data, left.bytes) == 0);
}

bool text_is(struct text_span text, const char *string) {
    return text_equal(text, text_of(string));
}

struct text_span text_without_prefix(struct text_span text, const char *prefix) {
    size_t bytes = strlen(prefix);
    if (text.bytes < bytes || !text_is((struct text_span){text.data, bytes}, prefix)) {
        return text;
    }
    return (struct text_span){text.data + bytes, text.bytes - bytes};
}

struct text_span text_without_bom(struct text_span text) {
    return text_without_prefix(text, "\xEF\xBB\xBF");
}

struct text_span text_trimmed(struct text_span text) {
    while (text.bytes > 0 && isspace((uint8_t)text.data[0])) {
        text.data++;
        text.bytes--;
    }
    while (text.bytes > 0 && isspace((uint8_t)text.data[text.bytes - 1])) {
        text.bytes--;
    }
    return text;
}

struct text_span text_view(const struct text_buffer *buffer) {
    return (struct text_span){buffer->data ? buffer->data : "", buffer->bytes};
}

// Returns where the `bytes` new bytes go.
static char *extend(struct text_buffer *buffer, size_t bytes) {
    buffer->data = alloc_reserve(buffer->data, &buffer->capacity, buffer->bytes + bytes + 1, 1);
    buffer->bytes += bytes;
    buffer->data[buffer->bytes] = '\0';
    return buffer->data + buffer->bytes - bytes;
}

void text_append(struct text_buffer *buffer, struct text_span text) {
    char *target = extend(buffer, text.bytes);
    if (text.bytes > 0) {
        memcpy(target, text.data, text.bytes);
    }
}

void text_append_string(struct text_buffer *buffer, const char *string) {
    text_append(buffer, text_of(string));
}

void text_append_integer(struct text_buffer *buffer, int64_t value) {
    char digits[sizeof "-9223372036854775808"];
    char *start = digits + sizeof digits;
    uint64_t rest = value < 0 ? -(uint64_t)value : (uint64_t)value;
    do {
        *--start = (char)('0' + rest % 10);
        rest /= 10;
    } while (rest > 0);
    if (value < 0) {
        *--start = '-';
    }
    text_append(buffer, (struct text_span){start, digits + sizeof digits - start});
}

void text_printf(struct text_buffer *buffer, const char *format, ...) {
    char *text = NULL;
    va_list arguments;
    va_start(arguments, format);
    int bytes = vasprintf(&text, format, arguments);
    va_end(arguments);
    assert(bytes >= 0);
    text_append(buffer, (struct text_span){text, bytes});
    free(text);
}

void text_truncate(struct text_buffer *buffer, size_t bytes) {
    if (bytes < buffer->bytes) {
        buffer->bytes = bytes;
        buffer->data[bytes] = '\0';
    }
}

void text_release(struct text_buffer *buffer) {
    free(buffer->data);
    *buffer = (struct text_buffer){0};
}

void token_list_push(struct token_list *list, int32_t id) {
    list->ids = alloc_reserve(list->ids, &list->capacity, list->count + 1, sizeof *list->ids);
    list->ids[list->count++] = id;
}

void token_list_release(struct token_list *list) {
    free(list->ids);
    *list = (struct token_list){0};
}
