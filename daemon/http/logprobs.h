// Log-probabilities in OpenAI's two layouts, gathered as JSON a token at a time.
#pragma once

#include "daemon/core/job.h"
#include "daemon/text/tokenizer.h"
#include "daemon/text/utf8.h"

enum {
    LOGPROBS_COLUMNS = 4
};

// Zeroed at the start. A chat has one list of entries, and a completion four parallel ones.
struct logprobs {
    struct text_buffer columns[LOGPROBS_COLUMNS];
    struct utf8_stream stream;
    size_t characters; // Of the text so far.
};

void logprobs_add_chat(struct logprobs *logprobs, const struct tokenizer *tokenizer,
                       const struct scored_token *token);

// A prompt's first token has a NaN, and is written as null. A token that is not `shown` takes up
// none of the text.
void logprobs_add_completion(struct logprobs *logprobs, const struct tokenizer *tokenizer,
                             const struct scored_token *token, bool shown);

// Into an empty `target`.
void logprobs_copy(struct logprobs *target, const struct logprobs *source);
size_t logprobs_bytes(const struct logprobs *logprobs);

// Writes the entries, and forgets them.
void logprobs_flush(struct logprobs *logprobs, bool chat, struct text_buffer *out);
void logprobs_release(struct logprobs *logprobs);
