#include "daemon/vllm/scores.h"

#include <stdlib.h>

#include "common/alloc.h"

size_t scores_add(struct scores *scores, const struct scored_token *token) {
    scores->values = alloc_reserve(scores->values, &scores->value_capacity, scores->ids.count + 1,
                                   sizeof *scores->values);
    scores->values[scores->ids.count] = token->logprob;
    token_list_push(&scores->ids, token->id);
    token_list_push(&scores->top_counts, token->top_count);
    scores->top_values =
        alloc_reserve(scores->top_values, &scores->top_capacity,
                      scores->top_ids.count + token->top_count, sizeof *scores->top_values);
    for (int32_t i = 0; i < token->top_count; i++) {
        scores->top_values[scores->top_ids.count] = token->top_logprobs[i];
        token_list_push(&scores->top_ids, token->top_ids[i]);
    }
    return (2 + token->top_count) * (sizeof token->id + sizeof token->logprob);
}

void scores_release(struct scores *scores) {
    token_list_release(&scores->ids);
    token_list_release(&scores->top_ids);
    token_list_release(&scores->top_counts);
    free(scores->values);
    free(scores->top_values);
    *scores = (struct scores){0};
}

static void build_tops(struct score_messages *messages, const struct scores *scores) {
    size_t count = scores->ids.count;
    messages->tops = alloc_array(count, sizeof *messages->tops);
    messages->output.top_logprobs = alloc_array(count, sizeof(void *));
    messages->output.n_top_logprobs = count;
    for (size_t i = 0, first = 0; i < count; first += scores->top_counts.ids[i++]) {
        Vllm__Grpc__Engine__TopLogProbs *top = &messages->tops[i];
        vllm__grpc__engine__top_log_probs__init(top);
        top->n_values = top->n_token_ids = scores->top_counts.ids[i];
        top->values = scores->top_values + first;
        top->token_ids = (uint32_t *)scores->top_ids.ids + first;
        messages->output.top_logprobs[i] = top;
    }
}

static void build_input(struct score_messages *messages, const struct scores *scores) {
    size_t count = scores->ids.count;
    Vllm__Grpc__Engine__InputLogProbs *input = &messages->input;
    input->n_token_ids = input->n_token_logprobs = count;
    input->token_ids = messages->output.token_ids;
    input->n_top_logprobs = messages->output.n_top_logprobs;
    input->top_logprobs = messages->output.top_logprobs;
    input->token_logprobs = alloc_array(count, sizeof(void *));
    messages->values = alloc_array(count, sizeof *messages->values);
    for (size_t i = 0; i < count; i++) {
        Vllm__Grpc__Engine__InputTokenLogProb *value = &messages->values[i];
        vllm__grpc__engine__input_token_log_prob__init(value);
        if (i > 0) {
            value->has_value_case = VLLM__GRPC__ENGINE__INPUT_TOKEN_LOG_PROB__HAS_VALUE_VALUE;
            value->value = scores->values[i];
        }
        input->token_logprobs[i] = value;
    }
}

void score_messages_build(struct score_messages *messages, const struct scores *scores,
                          bool is_prompt) {
    *messages = (struct score_messages){.output = VLLM__GRPC__ENGINE__OUTPUT_LOG_PROBS__INIT,
                                        .input = VLLM__GRPC__ENGINE__INPUT_LOG_PROBS__INIT};
    messages->output.n_token_ids = messages->output.n_token_logprobs = scores->ids.count;
    messages->output.token_ids = (uint32_t *)scores->ids.ids;
    messages->output.token_logprobs = scores->values;
    if (scores->top_ids.count > 0) {
        build_tops(messages, scores);
    }
    if (is_prompt) {
        build_input(messages, scores);
    }
}

void score_messages_release(struct score_messages *messages) {
    free(messages->output.top_logprobs);
    free(messages->input.token_logprobs);
    free(messages->tops);
    free(messages->values);
}
