// Text and token ids that grow. A zeroed struct is an empty one.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// Borrowed bytes, which may hold NUL and need not end with one.
struct text_span {
    const char *data;
    size_t bytes;
};

struct text_buffer {
    char *data; // Ends with NUL, once anything has been appended.
    size_t bytes;
    size_t capacity;
};

struct token_list {
    int32_t *ids;
    size_t count;
    size_t capacity;
};

// NULL gives the empty span.
struct text_span text_of(const char *string);
bool text_equal(struct text_span left, struct text_span right);
bool text_is(struct text_span text, const char *string);
struct text_span text_without_prefix(struct text_span text, const char *prefix);
struct text_span text_without_bom(struct text_span text);
// Without the ASCII white space at either end.
struct text_span text_trimmed(struct text_span text);

struct text_span text_view(const struct text_buffer *buffer);
void text_append(struct text_buffer *buffer, struct text_span text);
void text_append_string(struct text_buffer *buffer, const char *string);
void text_append_integer(struct text_buffer *buffer, int64_t value);
__attribute__((format(printf, 2, 3))) void text_printf(struct text_buffer *buffer,
                                                       const char *format, ...);
// Keeps the first `bytes` bytes, and the memory.
void text_truncate(struct text_buffer *buffer, size_t bytes);
void text_release(struct text_buffer *buffer);

void token_list_push(struct token_list *list, int32_t id);
void token_list_release(struct token_list *list);
