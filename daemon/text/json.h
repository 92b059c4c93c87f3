// What jansson lacks: limits on what a client may send, integers past 64 bits, and writing that
// matches Python's byte for byte, as the text of a prompt has to.
#pragma once

#include <jansson.h>

#include "common/status.h"
#include "daemon/text/buffer.h"

enum {
    JSON_MAX_DEPTH = 128,
    JSON_MAX_VALUES = 2500000,
    JSON_MAX_CONTAINERS = 250000, // Objects and arrays, which cost far more memory than numbers.
};

enum json_style {
    JSON_STYLE_SCHEMA,    // No spaces, and keys sorted at every depth.
    JSON_STYLE_ARGUMENTS, // ", " and ": ", and keys in their own order.
};

// An integer past 64 bits becomes an object that json_write turns back into its digits.
enum status json_parse(struct text_span text, json_t **value, struct error *error);

// Whether the text opens an object and closes it with its last byte, so that in a larger text it
// can stand for one value only. Far cheaper than parsing, which has still to check the inside.
bool json_is_enclosed(struct text_span text);

void json_write(struct text_buffer *out, json_t *value, enum json_style style);

// Writes valid UTF-8 as a quoted string.
void json_write_text(struct text_buffer *out, struct text_span text);

// A member, or NULL where it is absent or null.
json_t *json_given(const json_t *object, const char *key);

// Empty for anything but a string.
struct text_span json_text(const json_t *value);

// Whether the value is an integer within the bounds. 1.0 counts as 1.
bool json_whole_number(const json_t *value, int64_t least, int64_t most, int64_t *number);
