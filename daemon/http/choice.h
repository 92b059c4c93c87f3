// One entry of a reply's `choices`. Outputs gather here until they are written: after each one in a
// stream, and otherwise once at the end, so the two cannot differ.
#pragma once

#include "daemon/http/logprobs.h"
#include "daemon/http/parse.h"

// Zeroed at the start.
struct choice {
    bool begun;   // It has had an output,
    bool written; // and some of it has been written.
    struct text_buffer text;
    struct text_buffer ids;
    struct logprobs logprobs;
    struct text_buffer calls; // JSON, up to where the last call's arguments go.
    struct text_buffer arguments;
    enum finish_reason finish;
    struct text_buffer stop_reason; // JSON, or empty.
};

// What the choices of one reply share.
struct choice_rules {
    struct reply_form form;
    const struct tokenizer *tokenizer;
    bool keep_special;
    json_t *stops; // The request's stop strings.
};

void choice_add(struct choice *choice, const struct choice_rules *rules,
                const struct request_output *output);

// Writes what has gathered, and forgets it. `prompt_ids` is a JSON list's contents, or empty.
void choice_flush(struct choice *choice, const struct reply_form *form, size_t index,
                  struct text_span prompt_ids, struct text_buffer *out);

size_t choice_bytes(const struct choice *choice);
void choice_release(struct choice *choice);

// With commas between them.
void choice_write_ids(struct text_buffer *out, const int32_t *ids, size_t count);
