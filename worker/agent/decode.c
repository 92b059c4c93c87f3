#include "worker/agent/decode.h"

#include <math.h>
#include <stdlib.h>

#include "common/alloc.h"
#include "common/arith.h"
#include "common/clock.h"
#include "common/limits.h"

static const uint64_t LONGEST_LIFETIME_MS = UINT64_C(100) * 365 * 24 * 3600 * 1000;

enum status decode_tokens(const int32_t *tokens, size_t count, int32_t vocab, struct error *error) {
    for (size_t i = 0; i < count; i++) {
        if (tokens[i] < 0 || tokens[i] >= vocab) {
            return error_set(error, STATUS_INVALID_ARGUMENT,
                             "token id %d is outside the vocabulary of %d", tokens[i], vocab);
        }
    }
    return STATUS_OK;
}

static enum status decode_key(ProtobufCBinaryData bytes, const char *what, struct prefix_key *key,
                              struct error *error) {
    *key = (struct prefix_key){0};
    if (bytes.len == sizeof key->bytes) {
        memcpy(key->bytes, bytes.data, bytes.len);
    } else if (bytes.len != 0) {
        return error_set(error, STATUS_INVALID_ARGUMENT, "the %s has %zu bytes, not %zu", what,
                         bytes.len, sizeof key->bytes);
    }
    return STATUS_OK;
}

struct run_source decode_source(const Deltad__Worker__Source *source) {
    if (source == NULL || source->tokens <= 0) {
        return (struct run_source){0};
    }
    return (struct run_source){.address = source->address, .tokens = source->tokens};
}

enum status decode_name(const Deltad__Worker__ContextName *context, struct kept_name *name,
                        struct error *error) {
    if (context == NULL || context->name[0] == '\0' || strlen(context->name) > LIMIT_NAME_BYTES) {
        return error_set(error, STATUS_INVALID_ARGUMENT, "a context's name has 1 to %d bytes",
                         LIMIT_NAME_BYTES);
    }
    name->name = context->name;
    return decode_key(context->owner, "owner", &name->owner, error);
}

int64_t decode_lifetime_ns(uint64_t keep_ms) {
    return (int64_t)MIN(keep_ms, LONGEST_LIFETIME_MS) * NS_PER_MS;
}

// Returns the first field that is out of range, or NULL. Each comparison is false for NaN.
static const char *bad_field(const Deltad__Worker__Sampling *given) {
    bool biases_good = true;
    for (size_t i = 0; i < given->n_bias_values; i++) {
        biases_good &= given->bias_values[i] < INFINITY; // Minus infinity bans a token.
    }
    const struct {
        const char *name;
        bool good;
    } fields[] = {
        {"temperature", given->temperature >= 0 && isfinite(given->temperature)},
        {"top_p", given->top_p >= 0 && given->top_p <= 1},
        {"min_p", given->min_p >= 0 && given->min_p <= 1},
        {"top_k", given->top_k >= 0},
        {"repetition_penalty",
         given->repetition_penalty > 0 && isfinite(given->repetition_penalty)},
        {"presence_penalty", isfinite(given->presence_penalty)},
        {"frequency_penalty", isfinite(given->frequency_penalty)},
        {"bias_values", biases_good && given->n_bias_values == given->n_bias_tokens},
        // The coordinator's own biases and stops come on top of a client's.
        {"bias_tokens", given->n_bias_tokens <= (size_t)2 * LIMIT_LOGIT_BIASES},
        {"max_tokens", given->max_tokens >= 0},
        {"min_tokens", given->min_tokens >= 0},
        {"stop_tokens", given->n_stop_tokens <= (size_t)2 * LIMIT_STOP_TOKENS},
        {"top_logprobs", given->top_logprobs >= 0 && given->top_logprobs <= MAX_TOP_LOGPROBS},
        {"prompt_top_logprobs",
         given->prompt_top_logprobs >= 0 && given->prompt_top_logprobs <= MAX_TOP_LOGPROBS},
    };
    for (size_t i = 0; i < COUNT_OF(fields); i++) {
        if (!fields[i].good) {
            return fields[i].name;
        }
    }
    return NULL;
}

static enum status check_sampling(const Deltad__Worker__Sampling *sampling, int32_t vocab,
                                  struct error *error) {
    const char *field = sampling == NULL ? "sampling" : bad_field(sampling);
    if (field != NULL) {
        return error_set(error, STATUS_INVALID_ARGUMENT, "%s is missing or out of range", field);
    }
    if (decode_tokens(sampling->bias_tokens, sampling->n_bias_tokens, vocab, error) != STATUS_OK) {
        return error->status;
    }
    return decode_tokens(sampling->stop_tokens, sampling->n_stop_tokens, vocab, error);
}

static enum status check_sequences(const Deltad__Worker__Run *run,
                                   const Deltad__Worker__Hello *limits, struct error *error) {
    size_t most = run->hold ? 1 : LIMIT_CHOICES;
    if (run->n_prompt == 0 || run->n_sequences == 0 || run->n_sequences > most) {
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "this run needs a prompt and 1 to %zu sequences", most);
    }
    for (size_t i = 0; i < run->n_sequences; i++) {
        const Deltad__Worker__Sequence *sequence = run->sequences[i];
        if (run->n_prompt + sequence->n_output > (size_t)limits->context_tokens) {
            return error_set(error, STATUS_INVALID_ARGUMENT,
                             "%zu tokens are more than this worker's limit of %d (--max-model-len)",
                             run->n_prompt + sequence->n_output, limits->context_tokens);
        }
        if (decode_tokens(sequence->output, sequence->n_output, limits->vocab, error)) {
            return error->status;
        }
    }
    return decode_tokens(run->prompt, run->n_prompt, limits->vocab, error);
}

static enum status decode_keep(const Deltad__Worker__Run *run, struct run_request *request,
                               struct error *error) {
    if (run->keep == NULL) {
        return STATUS_OK;
    }
    if (!run->hold || run->sampling->max_tokens != 0 || run->sequences[0]->n_output != 0) {
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "a context is kept by a held run of a prompt alone");
    }
    request->keep_ns = decode_lifetime_ns(run->keep_ms);
    request->keep_stamp = run->keep_stamp;
    return decode_name(run->keep, &request->keep, error);
}

static void decode_sampling(const Deltad__Worker__Sampling *given,
                            const Deltad__Worker__Hello *limits, struct run_request *request) {
    request->sampling = (struct sampling){
        .temperature = given->temperature,
        .top_p = given->top_p,
        .min_p = given->min_p,
        .top_k = given->top_k,
        .repetition_penalty = given->repetition_penalty,
        .presence_penalty = given->presence_penalty,
        .frequency_penalty = given->frequency_penalty,
    };
    struct token_bias *biases = alloc_array(given->n_bias_tokens, sizeof *biases);
    for (size_t i = 0; i < given->n_bias_tokens; i++) {
        biases[i] = (struct token_bias){given->bias_tokens[i], given->bias_values[i]};
    }
    request->biases = biases;
    request->bias_count = (int32_t)given->n_bias_tokens;
    request->stop_tokens = given->stop_tokens;
    request->stop_count = (int32_t)given->n_stop_tokens;
    request->max_tokens = given->max_tokens;
    request->min_tokens = MIN(given->min_tokens, limits->context_tokens);
    request->top_count = MIN(given->top_logprobs, limits->vocab);
    request->prompt_top_count = MIN(given->prompt_top_logprobs, limits->vocab);
}

enum status decode_run(const Deltad__Worker__Run *run, const Deltad__Worker__Hello *limits,
                       struct run_request *request, struct error *error) {
    *request = (struct run_request){
        .prompt = run->prompt,
        .prompt_tokens = (int32_t)run->n_prompt,
        .sequence_count = (int32_t)run->n_sequences,
        .source = decode_source(run->source),
        .await_resume = run->await_resume,
        .hold = run->hold,
        .score_prompt = run->score_prompt,
        .begun = run->begun,
        .request_id = run->request_id,
    };
    if (check_sequences(run, limits, error) != STATUS_OK ||
        check_sampling(run->sampling, limits->vocab, error) != STATUS_OK ||
        decode_key(run->salt, "salt", &request->salt, error) != STATUS_OK ||
        decode_keep(run, request, error) != STATUS_OK) {
        return error->status;
    }
    decode_sampling(run->sampling, limits, request);
    struct run_sequence *sequences = alloc_array(run->n_sequences, sizeof *sequences);
    for (size_t i = 0; i < run->n_sequences; i++) {
        const Deltad__Worker__Sequence *given = run->sequences[i];
        sequences[i] =
            (struct run_sequence){given->id, given->seed, given->output, (int32_t)given->n_output};
    }
    request->sequences = sequences;
    return STATUS_OK;
}

void decode_run_free(struct run_request *request) {
    free((void *)request->biases);
    free((void *)request->sequences);
}

enum status decode_pin(const Deltad__Worker__Pin *pin, const Deltad__Worker__Hello *limits,
                       struct pin_request *request, struct error *error) {
    if (pin->fingerprint.len != limits->fingerprint.len ||
        memcmp(pin->fingerprint.data, limits->fingerprint.data, pin->fingerprint.len) != 0) {
        return error_set(error, STATUS_FAILED_PRECONDITION,
                         "the two workers have different weights, types or state layouts");
    }
    if (pin->tokens < 0 || pin->tokens > limits->context_tokens || pin->first_page < 0 ||
        pin->first_page > pin->tokens / PAGE_TOKENS ||
        (pin->pages_only && pin->tokens % PAGE_TOKENS != 0)) {
        return error_set(error, STATUS_INVALID_ARGUMENT, "the pin's range is not a valid one");
    }
    *request = (struct pin_request){
        .tokens = pin->tokens,
        .first_page = pin->first_page,
        .pages_only = pin->pages_only,
    };
    return decode_key(pin->key, "key", &request->key, error);
}
