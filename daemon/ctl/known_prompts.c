#include "daemon/ctl/known_prompts.h"

#include <string.h>

#include "common/arith.h"
#include "daemon/ctl/load.h"
#include "daemon/ctl/output.h"
#include "daemon/ctl/prompt.h"
#include "daemon/ctl/stream.h"

static const struct known_prompt {
    bool is_chat;
    const char *text;
    const char *token_ids;
    const char *reply_start;
} known_prompts[] = {
    {
        // The reply is the one that the transformers test suite expects.
        .is_chat = true,
        .text = "Tell me about the french revolution.",
        .token_ids = "163587 2482 163601 69211 1019 1215 276 64782 25317 13 163586 163588 69702 "
                     "163601",
        .reply_start = "The French Revolution (1789–1799) was a period of radical political and "
                       "social upheaval in France",
    },
    {
        .text = "The capital of France is",
        .token_ids = "1008 10484 318 15383 387",
        .reply_start = " Paris",
    },
};

// Returns 1 for a mismatch.
static int compare(const char *what, const char *expected, struct text_span found) {
    if (text_is(found, expected)) {
        output_line(stdout, "  ok       %s \"%s\"", what, expected);
        return 0;
    }
    output_line(stdout, "  MISMATCH %s", what);
    output_line(stdout, "    expected \"%s\"", expected);
    output_line(stdout, "    found    \"%.*s\"", (int)found.bytes, found.data);
    return 1;
}

static enum status check_tokens(struct client *client, const struct known_prompt *known,
                                const Deltad__V1__GenerateRequest *prompt, int *mismatches,
                                struct error *error) {
    Deltad__V1__TokenizeRequest request = DELTAD__V1__TOKENIZE_REQUEST__INIT;
    request.text = prompt->text;
    request.n_messages = prompt->n_messages;
    request.messages = prompt->messages;
    ProtobufCMessage *reply;
    if (client_call(client, "Tokenizer/Tokenize", &request.base,
                    &deltad__v1__tokenize_response__descriptor, &reply, error) != STATUS_OK) {
        return error->status;
    }
    const Deltad__V1__TokenizeResponse *tokens = (const Deltad__V1__TokenizeResponse *)reply;
    struct text_buffer found = {0};
    for (size_t i = 0; i < tokens->n_token_ids; i++) {
        text_printf(&found, "%s%u", i > 0 ? " " : "", tokens->token_ids[i]);
    }
    *mismatches += compare("tokens", known->token_ids, text_view(&found));
    text_release(&found);
    client_release(reply);
    return STATUS_OK;
}

static enum status check_reply(struct client *client, const struct known_prompt *known,
                               Deltad__V1__GenerateRequest request, int *mismatches,
                               struct error *error) {
    request.has_temperature_case = DELTAD__V1__GENERATE_REQUEST__HAS_TEMPERATURE_TEMPERATURE;
    request.temperature = 0;
    request.has_max_tokens_case = DELTAD__V1__GENERATE_REQUEST__HAS_MAX_TOKENS_MAX_TOKENS;
    size_t bytes = strlen(known->reply_start);
    request.max_tokens = (uint32_t)bytes; // Enough however it is split into tokens.
    struct stream stream = {0};
    enum status status = stream_run(&stream, client, &request, error);
    if (status == STATUS_OK) {
        struct text_span found = text_view(&stream.text);
        if (found.bytes > bytes && memcmp(found.data, known->reply_start, bytes) == 0) {
            found.bytes = bytes;
        }
        *mismatches += compare("reply", known->reply_start, found);
    }
    stream_release(&stream);
    return status;
}

static enum status check_prompt(struct client *client, const struct known_prompt *known,
                                int *mismatches, struct error *error) {
    output_line(stdout, "%s \"%s\"", known->is_chat ? "chat message" : "raw prompt", known->text);
    Deltad__V1__ChatMessage message = prompt_message("user", text_of(known->text));
    Deltad__V1__ChatMessage *messages[] = {&message};
    Deltad__V1__GenerateRequest prompt = DELTAD__V1__GENERATE_REQUEST__INIT;
    if (known->is_chat) {
        prompt.n_messages = COUNT_OF(messages);
        prompt.messages = messages;
    } else {
        prompt.text = message.content;
    }
    if (check_tokens(client, known, &prompt, mismatches, error) != STATUS_OK) {
        return error->status;
    }
    return check_reply(client, known, prompt, mismatches, error);
}

enum status known_prompts_check(struct client *client, struct error *error) {
    Deltad__V1__ModelInfo *model;
    if (load_get_model(client, &model, error) != STATUS_OK) {
        return error->status;
    }
    output_line(stdout, "model %s%s", model->name,
                model->synthetic_weights ? ", with synthetic weights, whose replies mean nothing"
                                         : "");
    client_release(&model->base);
    int mismatches = 0;
    for (size_t i = 0; i < COUNT_OF(known_prompts); i++) {
        if (check_prompt(client, &known_prompts[i], &mismatches, error) != STATUS_OK) {
            return error->status;
        }
    }
    if (mismatches > 0) {
        return error_set(error, STATUS_FAILED_PRECONDITION,
                         "found %d mismatch%s with the published Kimi-Linear-48B-A3B-Instruct",
                         mismatches, mismatches > 1 ? "es" : "");
    }
    return STATUS_OK;
}
