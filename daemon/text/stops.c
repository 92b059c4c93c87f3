// Knuth-Morris-Pratt for each string, so the cost of a byte does not depend on their lengths.
#include "daemon/text/stops.h"

#include <stdlib.h>
#include <string.h>

#include "common/alloc.h"
#include "common/arith.h"

struct stop_string {
    char *text;
    size_t bytes;
    uint16_t *borders; // [n]: the longest proper prefix of the first n bytes that also ends them.
    size_t matched;
};

static size_t advance(const struct stop_string *string, size_t matched, char byte) {
    while (matched > 0 && (matched == string->bytes || string->text[matched] != byte)) {
        matched = string->borders[matched];
    }
    return matched + (string->text[matched] == byte);
}

void stops_init(struct stops *stops, const struct text_span *strings, size_t count,
                bool include_stop) {
    *stops = (struct stops){.count = count, .include_stop = include_stop};
    stops->strings = alloc_array(count, sizeof *stops->strings);
    for (size_t i = 0; i < count; i++) {
        struct stop_string *string = &stops->strings[i];
        string->bytes = strings[i].bytes;
        string->text = alloc_copy(strings[i].data, string->bytes, 1);
        string->borders = alloc_array(string->bytes + 1, sizeof *string->borders);
        for (size_t n = 1; n < string->bytes; n++) {
            string->borders[n + 1] = advance(string, string->borders[n], string->text[n]);
        }
    }
}

void stops_share(struct stops *stops, const struct stops *first) {
    *stops = (struct stops){
        .strings = alloc_copy(first->strings, first->count, sizeof *first->strings),
        .count = first->count,
        .include_stop = first->include_stop,
        .is_shared = true,
    };
}

void stops_release(struct stops *stops) {
    for (size_t i = 0; !stops->is_shared && i < stops->count; i++) {
        free(stops->strings[i].text);
        free(stops->strings[i].borders);
    }
    free(stops->strings);
    text_release(&stops->held);
}

// Returns the longest string that `byte` completes, or NULL.
static const struct stop_string *push_byte(struct stops *stops, char byte) {
    const struct stop_string *found = NULL;
    for (size_t i = 0; i < stops->count; i++) {
        struct stop_string *string = &stops->strings[i];
        string->matched = advance(string, string->matched, byte);
        if (string->matched == string->bytes && (!found || string->bytes > found->bytes)) {
            found = string;
        }
    }
    return found;
}

int32_t stops_push(struct stops *stops, struct text_span text, bool armed,
                   struct text_buffer *out) {
    struct text_buffer *held = &stops->held;
    size_t earlier = held->bytes;
    text_append(held, text);
    for (size_t at = earlier; at < held->bytes; at++) {
        const struct stop_string *found = push_byte(stops, held->data[at]);
        if (found && armed) {
            text_truncate(held, at + 1 - (stops->include_stop ? 0 : found->bytes));
            stops_flush(stops, out);
            return (int32_t)(found - stops->strings);
        }
    }
    size_t kept = 0;
    for (size_t i = 0; i < stops->count; i++) {
        kept = MAX(kept, stops->strings[i].matched);
    }
    size_t safe = held->bytes - kept;
    text_append(out, (struct text_span){held->data, safe});
    memmove(held->data, held->data + safe, kept);
    text_truncate(held, kept);
    return -1;
}

void stops_flush(struct stops *stops, struct text_buffer *out) {
    text_append(out, text_view(&stops->held));
    text_truncate(&stops->held, 0);
    for (size_t i = 0; i < stops->count; i++) {
        stops->strings[i].matched = 0;
    }
}
