// Tokens with their log-probabilities, gathered for one of vLLM's two messages.
#pragma once

#include "daemon/core/job.h"
#include "daemon/text/buffer.h"
#include "proto/vllm/engine.pb-c.h"

// Zeroed at the start.
struct scores {
    struct token_list ids;
    float *values;
    size_t value_capacity;
    struct token_list top_ids; // Of all tokens, one after another.
    float *top_values;
    size_t top_capacity;
    struct token_list top_counts;
};

// Points into the scores that it was made from.
struct score_messages {
    Vllm__Grpc__Engine__OutputLogProbs output;
    Vllm__Grpc__Engine__InputLogProbs input; // Filled only for a prompt.
    Vllm__Grpc__Engine__TopLogProbs *tops;
    Vllm__Grpc__Engine__InputTokenLogProb *values;
};

// Returns about how many bytes that takes.
size_t scores_add(struct scores *scores, const struct scored_token *token);
void scores_release(struct scores *scores);

void score_messages_build(struct score_messages *messages, const struct scores *scores,
                          bool is_prompt);
void score_messages_release(struct score_messages *messages);
