// Finds stop strings in a stream of text, holding back only what could still become one.
#pragma once

#include "daemon/text/buffer.h"

struct stop_string;

struct stops {
    struct stop_string *strings;
    size_t count;
    bool include_stop;
    bool is_shared;
    struct text_buffer held;
};

// Copies the strings, which are not empty and are shorter than 64 KiB.
void stops_init(struct stops *stops, const struct text_span *strings, size_t count,
                bool include_stop);

// Uses the strings and tables of `first`, which has seen no text yet, for as long as that lasts.
void stops_share(struct stops *stops, const struct stops *first);

void stops_release(struct stops *stops);

// Appends to `out` what is safe to show, and returns the index of the string that ends first (of
// two that end together, the longer), or -1. Nothing counts as a match unless `armed`.
int32_t stops_push(struct stops *stops, struct text_span text, bool armed, struct text_buffer *out);

// Appends what was held back, and starts afresh.
void stops_flush(struct stops *stops, struct text_buffer *out);
