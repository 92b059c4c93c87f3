#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "common/arith.h"
#include "daemon/ctl/commands.h"
#include "daemon/ctl/input.h"
#include "daemon/ctl/output.h"
#include "daemon/ctl/sampling.h"
#include "daemon/ctl/stream.h"

struct options {
    const char *file;
    const char *token_ids;
    const char *system;
    bool raw;
    bool timings;
    bool json;
    struct sampling sampling;
};

struct prompt {
    struct text_buffer text;
    struct token_list tokens;
};

static enum status parse(struct client *client, struct options *options, int *argc, char **argv,
                         struct error *error) {
    struct flag flags[] = {
        [SAMPLING_FLAG_COUNT] = {"file", "FILE",
                                 "A document to put before PROMPT; - is standard input",
                                 .string = &options->file},
        {"system", "TEXT", "A system message", .string = &options->system},
        {"raw", NULL, "Skip the chat format; control-token text then becomes control tokens",
         .toggle = &options->raw},
        {"token-ids", "LIST", "The prompt as token ids, such as 1,2,3",
         .string = &options->token_ids},
        {"timings", NULL, "Show where the time and the bytes went", .toggle = &options->timings},
        {"json", NULL, "Print the whole answer, its token ids, usage and timings as JSON",
         .toggle = &options->json},
    };
    sampling_init(&options->sampling, flags);
    struct command command = {
        .usage = "deltactl generate [options] [PROMPT]",
        .summary =
            "Streams the answer to PROMPT, sent as a user's message. With no PROMPT, --file or\n"
            "--token-ids, the prompt is read from standard input.",
        .flags = flags,
        .flag_count = COUNT_OF(flags),
        .most_operands = *argc,
    };
    return client_parse(client, command, argc, argv, error);
}

static bool input_is_waiting(void) {
    int bytes = 0;
    return !isatty(STDIN_FILENO) && ioctl(STDIN_FILENO, FIONREAD, &bytes) == 0 && bytes > 0;
}

static enum status read_prompt(const struct options *options, int word_count, char **words,
                               struct prompt *prompt, struct error *error) {
    if (options->system != NULL && (options->raw || options->token_ids != NULL)) {
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "--system needs the chat format, which --raw and --token-ids skip");
    }
    if (options->token_ids != NULL) {
        return word_count > 0 || options->file != NULL
                   ? error_set(error, STATUS_INVALID_ARGUMENT, "give --token-ids or text, not both")
                   : input_numbers("token-ids", options->token_ids, &prompt->tokens, error);
    }
    const char *file = options->file;
    if (word_count == 1 && file == NULL && strcmp(words[0], "-") == 0) {
        word_count = 0;
        file = "-";
    } else if (word_count == 0 && file == NULL) {
        if (isatty(STDIN_FILENO)) {
            return error_set(error, STATUS_INVALID_ARGUMENT, "give a prompt, or --file");
        }
        file = "-";
    } else if (file == NULL && input_is_waiting()) {
        output_line(stderr, "deltactl: standard input is not part of the prompt without --file -");
    }
    if (file != NULL && input_read(file, &prompt->text, error) != STATUS_OK) {
        return error->status;
    }
    for (int i = 0; i < word_count; i++) {
        text_append_string(&prompt->text, i > 0 ? " " : prompt->text.bytes > 0 ? "\n\n" : "");
        text_append_string(&prompt->text, words[i]);
    }
    return prompt->text.bytes > 0
               ? STATUS_OK
               : error_set(error, STATUS_INVALID_ARGUMENT, "the prompt is empty");
}

// The last reply, as if it had carried the whole answer.
static void print_json(const struct stream *stream) {
    Deltad__V1__GenerateResponse whole = *stream->last;
    whole.text = (ProtobufCBinaryData){stream->text.bytes, (uint8_t *)stream->text.data};
    whole.n_token_ids = stream->tokens.count;
    whole.token_ids = (uint32_t *)stream->tokens.ids;
    whole.finish_reason = stream->finish_reason;
    json_t *object = output_message_json(&whole.base);
    output_json(stdout, object);
    json_decref(object);
}

static enum status answer(struct client *client, struct options *options,
                          const struct prompt *prompt, struct error *error) {
    Deltad__V1__GenerateRequest request = DELTAD__V1__GENERATE_REQUEST__INIT;
    sampling_apply(&options->sampling, &request);
    ProtobufCBinaryData text = {prompt->text.bytes, (uint8_t *)prompt->text.data};
    Deltad__V1__ChatMessage system = stream_message("system", text_of(options->system));
    Deltad__V1__ChatMessage user = stream_message("user", text_view(&prompt->text));
    Deltad__V1__ChatMessage *messages[] = {&system, &user};
    if (options->token_ids != NULL) {
        request.n_token_ids = prompt->tokens.count;
        request.token_ids = (uint32_t *)prompt->tokens.ids;
    } else if (options->raw) {
        request.text = text;
    } else {
        request.n_messages = options->system != NULL ? 2 : 1;
        request.messages = messages + COUNT_OF(messages) - request.n_messages;
    }

    struct stream stream = {.prints_text = !options->json, .draws_progress = isatty(STDERR_FILENO)};
    enum status status = stream_run(&stream, client, &request, error);
    if (status == STATUS_OK && options->json) {
        print_json(&stream);
    }
    if (status == STATUS_OK && options->timings) {
        stream_print_timings(&stream);
    }
    stream_release(&stream);
    return status;
}

enum status command_generate(struct client *client, int argc, char **argv, struct error *error) {
    struct options options = {0};
    struct prompt prompt = {0};
    enum status status = parse(client, &options, &argc, argv, error);
    if (status == STATUS_OK) {
        status = read_prompt(&options, argc - 1, argv + 1, &prompt, error);
    }
    if (status == STATUS_OK) {
        status = client_open(client, error);
    }
    if (status == STATUS_OK) {
        status = answer(client, &options, &prompt, error);
    }
    text_release(&prompt.text);
    token_list_release(&prompt.tokens);
    sampling_release(&options.sampling);
    return status;
}
