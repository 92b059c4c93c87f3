// From what a client asked for to a job that is valid in every field.
#include <ctype.h>
#include <math.h>
#include <openssl/evp.h>
#include <openssl/rand.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/alloc.h"
#include "common/arith.h"
#include "daemon/api/internal.h"
#include "daemon/text/utf8.h"

#define GREEDY_BELOW 1e-5 // Dividing by less could overflow the logits.
#define HOTTEST 1e4
#define LARGEST_BIAS 100.0
#define LARGEST_PENALTY 2.0
#define LEAST_REPETITION_PENALTY 1e-3
#define MOST_REPETITION_PENALTY 1e3

struct request_spec request_defaults(void) {
    return (struct request_spec){
        .choice_count = 1,
        .max_tokens = REQUEST_UNTIL_FULL,
        .temperature = 1,
        .top_p = 1,
        .repetition_penalty = 1,
    };
}

static enum status check_ranges(const struct request_spec *request, struct error *error) {
    bool until_full = request->max_tokens == REQUEST_UNTIL_FULL;
    const struct {
        const char *name;
        double value;
        double least;
        double most;
    } ranges[] = {
        {"n", (double)request->choice_count, 1, LIMIT_CHOICES},
        {"max_tokens", until_full ? 0 : (double)request->max_tokens, 0, INT32_MAX},
        {"min_tokens", (double)request->min_tokens, 0,
         until_full ? INT32_MAX : (double)request->max_tokens},
        {"temperature", request->temperature, 0, HOTTEST},
        {"top_p", request->top_p, 0, 1},
        {"min_p", request->min_p, 0, 1},
        {"top_k", (double)request->top_k, -1, UINT32_MAX},
        {"repetition_penalty", request->repetition_penalty, LEAST_REPETITION_PENALTY,
         MOST_REPETITION_PENALTY},
        {"presence_penalty", request->presence_penalty, -LARGEST_PENALTY, LARGEST_PENALTY},
        {"frequency_penalty", request->frequency_penalty, -LARGEST_PENALTY, LARGEST_PENALTY},
        {"the number of logprobs", (double)request->top_logprobs, 0, LIMIT_TOP_LOGPROBS},
        {"the number of prompt_logprobs", (double)request->prompt_top_logprobs, 0,
         LIMIT_TOP_LOGPROBS},
        {"the number of logit_bias entries", (double)request->bias_count, 0, LIMIT_LOGIT_BIASES},
        {"the number of stop_token_ids", (double)request->stop_id_count, 0, LIMIT_STOP_TOKENS},
        {"the number of messages", (double)request->prompt.chat.message_count, 0,
         LIMIT_CHAT_MESSAGES},
        {"the length of cache_salt", (double)request->cache_salt.bytes, 0, LIMIT_CACHE_SALT_BYTES},
        {"the length of request_id", (double)request->id.bytes, 0, LIMIT_NAME_BYTES},
    };
    for (size_t i = 0; i < COUNT_OF(ranges); i++) {
        if (!(ranges[i].value >= ranges[i].least && ranges[i].value <= ranges[i].most)) {
            return error_set(error, STATUS_INVALID_ARGUMENT,
                             "%s must be from %.10g to %.10g, not %.10g", ranges[i].name,
                             ranges[i].least, ranges[i].most, ranges[i].value);
        }
    }
    return STATUS_OK;
}

static enum status check_id(const char *field, int32_t id, int32_t vocab, struct error *error) {
    if (id < 0 || id >= vocab) {
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "token id %d in %s is out of range: ids run from 0 to %d", id, field,
                         vocab - 1);
    }
    return STATUS_OK;
}

static enum status take_stops(struct job_draft *draft, const struct tokenizer *tokenizer,
                              const struct request_spec *request, struct error *error) {
    for (size_t i = 0; i < request->stop_id_count; i++) {
        int32_t id = request->stop_ids[i];
        if (check_id("stop_token_ids", id, tokenizer_size(tokenizer), error) != STATUS_OK) {
            return error->status;
        }
        token_list_push(&draft->stop_ids, id);
    }
    const struct token_list *ends = tokenizer_end_tokens(tokenizer);
    for (size_t i = 0; !request->ignore_eos && i < ends->count; i++) {
        token_list_push(&draft->stop_ids, ends->ids[i]);
    }
    return answer_check_stops(request->stops, request->stop_count, error);
}

static enum status take_biases(struct job_draft *draft, const struct tokenizer *tokenizer,
                               const struct request_spec *request, struct error *error) {
    const struct prompt *prompt = &request->prompt;
    bool no_calls = prompt->kind == PROMPT_CHAT && prompt->chat.tool_choice == TOOL_CHOICE_NONE;
    int32_t banned = no_calls ? tokenizer_control(tokenizer, CONTROL_CALLS_BEGIN) : -1;
    draft->bias_values = alloc_array(request->bias_count + 1, sizeof *draft->bias_values);
    for (size_t i = 0; i < request->bias_count; i++) {
        int32_t id = request->bias_ids[i];
        float value = request->bias_values[i];
        if (check_id("logit_bias", id, tokenizer_size(tokenizer), error) != STATUS_OK) {
            return error->status;
        }
        if (!(fabsf(value) <= LARGEST_BIAS)) {
            return error_set(error, STATUS_INVALID_ARGUMENT,
                             "logit_bias values must be from %g to %g, not %g", -LARGEST_BIAS,
                             LARGEST_BIAS, value);
        }
        if (id != banned) {
            draft->bias_values[draft->bias_ids.count] = value;
            token_list_push(&draft->bias_ids, id);
        }
    }
    if (banned >= 0) {
        draft->bias_values[draft->bias_ids.count] = -INFINITY;
        token_list_push(&draft->bias_ids, banned);
    }
    return STATUS_OK;
}

static uint64_t random_number(void) {
    uint64_t number;
    if (RAND_bytes((uint8_t *)&number, sizeof number) != 1) {
        abort();
    }
    return number;
}

static enum status take_id(struct job_spec *spec, struct text_span id, struct error *error) {
    for (size_t i = 0; i < id.bytes; i++) {
        if (!isprint((unsigned char)id.data[i])) {
            return error_set(error, STATUS_INVALID_ARGUMENT, "request_id must be printable ASCII");
        }
    }
    if (id.bytes > 0) {
        snprintf(spec->request_id, sizeof spec->request_id, "%.*s", (int)id.bytes, id.data);
    }
    return STATUS_OK;
}

// No tenant can choose a salt that leads to another's cache.
static struct prefix_key derive_salt(const struct request_spec *request) {
    uint8_t input[TENANT_BYTES + LIMIT_CACHE_SALT_BYTES];
    memcpy(input, request->tenant.id, TENANT_BYTES);
    if (request->cache_salt.bytes > 0) {
        memcpy(input + TENANT_BYTES, request->cache_salt.data, request->cache_salt.bytes);
    }
    // Another hash than the chain's, so that no salt is the key of some prefix.
    struct prefix_key salt;
    EVP_Digest(input, TENANT_BYTES + request->cache_salt.bytes, salt.bytes, NULL, EVP_sha512_256(),
               NULL);
    return salt;
}

enum status context_name_make(const struct tenant *tenant, struct text_span text,
                              struct context_name *name, struct error *error) {
    bool valid = text.bytes > 0 && text.bytes <= LIMIT_NAME_BYTES && !text_is(text, ".") &&
                 !text_is(text, "..") && utf8_check(text, error) == STATUS_OK;
    for (size_t i = 0; valid && i < text.bytes; i++) {
        valid = !iscntrl((unsigned char)text.data[i]) && text.data[i] != '/';
    }
    if (!valid) {
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "a context's name must have 1 to %d bytes of UTF-8, with no slash or "
                         "control character, and cannot be . or ..",
                         LIMIT_NAME_BYTES);
    }
    *name = (struct context_name){0};
    memcpy(name->owner, tenant->id, OWNER_BYTES);
    memcpy(name->text, text.data, text.bytes);
    return STATUS_OK;
}

static struct job_sampling sampling_of(const struct job_draft *draft,
                                       const struct request_spec *request, int32_t vocab) {
    bool greedy = request->temperature < GREEDY_BELOW || (float)request->top_p == 0;
    return (struct job_sampling){
        .temperature = greedy ? 0 : (float)request->temperature,
        .top_p = greedy ? 1 : (float)request->top_p,
        .min_p = (float)request->min_p,
        .top_k = request->top_k > 0 && request->top_k < vocab ? (int32_t)request->top_k : 0,
        .repetition_penalty = (float)request->repetition_penalty,
        .presence_penalty = (float)request->presence_penalty,
        .frequency_penalty = (float)request->frequency_penalty,
        .bias_ids = draft->bias_ids.ids,
        .bias_values = draft->bias_values,
        .bias_count = (int32_t)draft->bias_ids.count,
        .stop_ids = draft->stop_ids.ids,
        .stop_count = (int32_t)draft->stop_ids.count,
        .max_tokens = draft->until_full ? 0 : (int32_t)request->max_tokens,
        .min_tokens = (int32_t)request->min_tokens,
        .top_logprobs = (int32_t)request->top_logprobs,
        .prompt_top_logprobs = (int32_t)request->prompt_top_logprobs,
    };
}

enum status draft_begin(struct job_draft *draft, const struct tokenizer *tokenizer,
                        const struct request_spec *request, struct error *error) {
    *draft = (struct job_draft){.until_full = request->max_tokens == REQUEST_UNTIL_FULL};
    struct job_spec *spec = &draft->spec;
    snprintf(spec->request_id, sizeof spec->request_id, "%016llx",
             (unsigned long long)random_number());
    if (take_id(spec, request->id, error) != STATUS_OK ||
        check_ranges(request, error) != STATUS_OK ||
        take_stops(draft, tokenizer, request, error) != STATUS_OK ||
        take_biases(draft, tokenizer, request, error) != STATUS_OK) {
        return error->status;
    }
    spec->salt = derive_salt(request);
    spec->choice_count = (int32_t)request->choice_count;
    spec->seed = request->has_seed ? request->seed : random_number();
    spec->sampling = sampling_of(draft, request, tokenizer_size(tokenizer));
    spec->score_prompt = request->score_prompt;
    spec->keep_ns = request->keep_ns;
    return request->keep.bytes > 0
               ? context_name_make(&request->tenant, request->keep, &spec->keep, error)
               : STATUS_OK;
}

enum status draft_finish(struct job_draft *draft, const struct token_list *prompt,
                         int32_t max_model_len, struct error *error) {
    if (prompt->count == 0) {
        return error_set(error, STATUS_INVALID_ARGUMENT, "the prompt is empty");
    }
    struct job_spec *spec = &draft->spec;
    struct job_sampling *sampling = &spec->sampling;
    spec->prompt = prompt->ids;
    spec->prompt_tokens = (int32_t)prompt->count;
    int32_t room_tokens = max_model_len - spec->prompt_tokens;
    if (draft->until_full) {
        sampling->max_tokens = MAX(room_tokens, MAX(sampling->min_tokens, 1));
    }
    if (sampling->max_tokens > room_tokens) {
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "the prompt's %d tokens and %d more for the answer pass the maximum "
                         "context length of %d; shorten the prompt, or lower max_tokens",
                         spec->prompt_tokens, sampling->max_tokens, max_model_len);
    }
    spec->chain = prefix_chain(&spec->salt, spec->prompt, spec->prompt_tokens);
    return STATUS_OK;
}

void draft_release(struct job_draft *draft) {
    token_list_release(&draft->stop_ids);
    token_list_release(&draft->bias_ids);
    free(draft->bias_values);
    free((void *)draft->spec.chain);
}
