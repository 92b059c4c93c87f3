// Turns one sequence's generated tokens into what a client sees: whole UTF-8 characters, cut at a
// stop string, with tool calls parsed out. Joining the deltas gives the unstreamed answer.
#pragma once

#include "daemon/text/chat.h"

struct answer;

struct answer_options {
    const struct text_span *stops; // Copied. They match in content, never inside a tool call.
    size_t stop_count;
    bool include_stop; // Keeps the stop string in the text.
    bool keep_special; // Shows special tokens as their text.
    size_t min_tokens; // No stop string ends the answer within this many tokens.
    bool single_call;  // Ends the answer with its first tool call; set it for TOOL_CHOICE_NAMED.
    const struct answer *sibling; // If set, a new answer with the same stops, whose copy is used.
    struct chat_opening opening;  // Zero for a raw prompt.
    const int32_t *forced;        // The prompt's last opening.forced_tokens ids.
};

// Spans last until the next call on the answer. A delta has text or a part of a call, or neither.
struct answer_delta {
    struct text_span text;
    int32_t call_index;       // From 0 within this answer, or -1 for no call.
    struct text_span call_id; // These two come once, in a call's first delta.
    struct text_span call_name;
    struct text_span arguments; // The next part.
    bool stopped;               // The answer is over: push nothing more, and cancel the sequence.
    int32_t stop_index;         // The stop string that ended it, or -1.
};

// Refuses stop strings that are too many, too long, empty or not UTF-8.
enum status answer_check_stops(const struct text_span *stops, size_t count, struct error *error);

// The stops must have passed answer_check_stops. The tokenizer must outlive the answer.
struct answer *answer_new(const struct tokenizer *tokenizer, const struct answer_options *options);
void answer_free(struct answer *answer);

// Takes the next token. Do not push a token that ends the sequence (an end token or one of the
// request's stop ids) unless its text should show.
void answer_push(struct answer *answer, int32_t id, struct answer_delta *delta);

// Gives up what was held back, once the sequence has ended for any reason.
void answer_finish(struct answer *answer, struct answer_delta *delta);

// Whether there were tool calls and none was cut short. If so, and the sequence did not run into
// its length limit, the finish reason is "tool_calls".
bool answer_has_whole_calls(const struct answer *answer);
