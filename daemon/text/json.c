#include "daemon/text/json.h"

#include <ctype.h>
#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/alloc.h"

#define HUGE_INTEGER_KEY "\001integer"
#define HUGE_INTEGER_OPENING "{\"\\u0001integer\":\""

struct scan {
    struct text_span text;
    size_t at;
    size_t depth;
    size_t values;
    size_t containers;
    struct text_buffer rewritten; // text[0, copied), with its huge integers wrapped.
    size_t copied;
};

// Whether `text` is an integer in JSON's syntax that is outside int64_t.
static bool is_huge_integer(struct text_span text) {
    struct text_span digits = text_without_prefix(text, "-");
    const char *largest = digits.bytes < text.bytes ? "9223372036854775808" : "9223372036854775807";
    if (digits.bytes < strlen(largest) || digits.data[0] == '0') {
        return false;
    }
    for (size_t i = 0; i < digits.bytes; i++) {
        if (!isdigit((uint8_t)digits.data[i])) {
            return false;
        }
    }
    return digits.bytes > strlen(largest) || memcmp(digits.data, largest, digits.bytes) > 0;
}

static void scan_number(struct scan *scan) {
    static const char NUMBER_BYTES[] = "0123456789+-.eE";
    struct text_span number = {scan->text.data + scan->at, 0};
    while (scan->at + number.bytes < scan->text.bytes &&
           memchr(NUMBER_BYTES, number.data[number.bytes], sizeof NUMBER_BYTES - 1)) {
        number.bytes++;
    }
    if (is_huge_integer(number)) {
        struct text_span before = {scan->text.data + scan->copied, scan->at - scan->copied};
        text_append(&scan->rewritten, before);
        text_append_string(&scan->rewritten, HUGE_INTEGER_OPENING);
        text_append(&scan->rewritten, number);
        text_append_string(&scan->rewritten, "\"}");
        scan->copied = scan->at + number.bytes;
        scan->containers++;
    }
    scan->at += number.bytes;
}

static void scan_token(struct scan *scan) {
    const char *data = scan->text.data;
    char byte = data[scan->at];
    if (byte == '-' || isdigit((uint8_t)byte)) {
        scan_number(scan);
        return;
    }
    scan->at++;
    if (byte == '"') {
        while (scan->at < scan->text.bytes && data[scan->at] != '"') {
            scan->at += 1 + (data[scan->at] == '\\');
        }
        scan->at++;
    } else if (byte == '[' || byte == '{') {
        scan->depth++;
        scan->containers++;
    } else if ((byte == ']' || byte == '}') && scan->depth > 0) {
        scan->depth--;
    } else if (byte == ',' || byte == ':') {
        scan->values++;
    }
}

// Runs before the parser, which would otherwise spend a hundred times the text's size on a tree.
static enum status scan_text(struct scan *scan, struct error *error) {
    while (scan->at < scan->text.bytes) {
        scan_token(scan);
        if (scan->depth > JSON_MAX_DEPTH) {
            return error_set(error, STATUS_INVALID_ARGUMENT,
                             "the JSON is nested deeper than the limit of %d", JSON_MAX_DEPTH);
        }
        if (scan->values > JSON_MAX_VALUES || scan->containers > JSON_MAX_CONTAINERS) {
            return error_set(error, STATUS_INVALID_ARGUMENT,
                             "the JSON is past the limit of %d keys and values, or of %d objects "
                             "and arrays",
                             JSON_MAX_VALUES, JSON_MAX_CONTAINERS);
        }
    }
    return STATUS_OK;
}

enum status json_parse(struct text_span text, json_t **value, struct error *error) {
    text = text_without_bom(text);
    struct scan scan = {.text = text};
    enum status status = scan_text(&scan, error);
    if (status == STATUS_OK) {
        if (scan.copied > 0) {
            struct text_span rest = {text.data + scan.copied, text.bytes - scan.copied};
            text_append(&scan.rewritten, rest);
            text = text_view(&scan.rewritten);
        }
        json_error_t cause;
        *value = json_loadb(text.bytes > 0 ? text.data : "", text.bytes,
                            JSON_DECODE_ANY | JSON_ALLOW_NUL, &cause);
        if (!*value) {
            bool encoding = json_error_code(&cause) == json_error_invalid_utf8;
            status =
                error_set(error, STATUS_INVALID_ARGUMENT, "not valid %s at line %d, column %d: %s",
                          encoding ? "UTF-8" : "JSON", cause.line, cause.column, cause.text);
        }
    }
    text_release(&scan.rewritten);
    return status;
}

bool json_is_enclosed(struct text_span text) {
    if (text.bytes == 0 || text.data[0] != '{') {
        return false;
    }
    struct scan scan = {.text = text};
    do {
        scan_token(&scan);
    } while (scan.depth > 0 && scan.at < text.bytes);
    text_release(&scan.rewritten);
    return scan.depth == 0 && scan.at == text.bytes;
}

void json_write_text(struct text_buffer *out, struct text_span text) {
    static const char NAMED[] = "\"\\\b\f\n\r\t";
    static const char NAMES[] = "\"\\bfnrt";
    text_append_string(out, "\"");
    size_t start = 0;
    for (size_t at = 0; at < text.bytes; at++) {
        uint8_t byte = text.data[at];
        if (byte >= ' ' && byte != '"' && byte != '\\') {
            continue;
        }
        text_append(out, (struct text_span){text.data + start, at - start});
        start = at + 1;
        const char *named = memchr(NAMED, byte, sizeof NAMED - 1);
        if (named) {
            text_append(out, (struct text_span){(char[]){'\\', NAMES[named - NAMED]}, 2});
        } else {
            text_printf(out, "\\u%04x", byte);
        }
    }
    if (start < text.bytes) {
        text_append(out, (struct text_span){text.data + start, text.bytes - start});
    }
    text_append_string(out, "\"");
}

// The fewest digits that read back the same, with an exponent only where Python writes one.
static void write_real(struct text_buffer *out, double value) {
    enum {
        LEAST_PLAIN_EXPONENT = -4,
        MOST_PLAIN_EXPONENT = 15
    };
    char scientific[sizeof "-1.2345678901234567e-308"];
    int decimals = -1;
    do {
        snprintf(scientific, sizeof scientific, "%.*e", ++decimals, value);
    } while (decimals < DBL_DECIMAL_DIG - 1 && strtod(scientific, NULL) != value);
    int exponent = (int)strtol(strchr(scientific, 'e') + 1, NULL, 10);
    if (exponent < LEAST_PLAIN_EXPONENT || exponent > MOST_PLAIN_EXPONENT) {
        text_append_string(out, scientific);
    } else {
        text_printf(out, "%.*f", decimals > exponent ? decimals - exponent : 1, value);
    }
}

static int compare_keys(const void *left, const void *right) {
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

static void write_object(struct text_buffer *out, json_t *object, enum json_style style) {
    struct text_span digits = json_text(json_object_get(object, HUGE_INTEGER_KEY));
    size_t count = json_object_size(object);
    if (count == 1 && is_huge_integer(digits)) {
        text_append(out, digits);
        return;
    }
    const char **keys = alloc_array(count + 1, sizeof *keys);
    void *member = json_object_iter(object);
    for (size_t i = 0; i < count; i++, member = json_object_iter_next(object, member)) {
        keys[i] = json_object_iter_key(member);
    }
    bool compact = style == JSON_STYLE_SCHEMA;
    if (compact) {
        qsort(keys, count, sizeof *keys, compare_keys);
    }
    text_append_string(out, "{");
    for (size_t i = 0; i < count; i++) {
        text_append_string(out, i == 0 ? "" : compact ? "," : ", ");
        json_write_text(out, text_of(keys[i]));
        text_append_string(out, compact ? ":" : ": ");
        json_write(out, json_object_get(object, keys[i]), style);
    }
    text_append_string(out, "}");
    free(keys);
}

void json_write(struct text_buffer *out, json_t *value, enum json_style style) {
    switch (json_typeof(value)) {
    case JSON_OBJECT:
        write_object(out, value, style);
        break;
    case JSON_ARRAY:
        text_append_string(out, "[");
        for (size_t i = 0; i < json_array_size(value); i++) {
            text_append_string(out, i == 0 ? "" : style == JSON_STYLE_SCHEMA ? "," : ", ");
            json_write(out, json_array_get(value, i), style);
        }
        text_append_string(out, "]");
        break;
    case JSON_STRING:
        json_write_text(out, json_text(value));
        break;
    case JSON_INTEGER:
        text_append_integer(out, json_integer_value(value));
        break;
    case JSON_REAL:
        write_real(out, json_real_value(value));
        break;
    case JSON_TRUE:
    case JSON_FALSE:
        text_append_string(out, json_is_true(value) ? "true" : "false");
        break;
    case JSON_NULL:
        text_append_string(out, "null");
        break;
    }
}

json_t *json_given(const json_t *object, const char *key) {
    json_t *member = json_object_get(object, key);
    return json_is_null(member) ? NULL : member;
}

struct text_span json_text(const json_t *value) {
    if (!json_is_string(value)) {
        return text_of("");
    }
    return (struct text_span){json_string_value(value), json_string_length(value)};
}

bool json_whole_number(const json_t *value, int64_t least, int64_t most, int64_t *number) {
    double real = json_real_value(value);
    if (json_is_integer(value)) {
        *number = json_integer_value(value);
    } else if (json_is_real(value) && real == trunc(real) && fabs(real) < (double)INT64_MAX) {
        *number = (int64_t)real;
    } else {
        return false;
    }
    return *number >= least && *number <= most;
}
