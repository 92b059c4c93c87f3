// Kimi's chat format, rendered straight to token ids. Nothing that a client wrote ever becomes a
// control token.
#pragma once

#include "daemon/text/json.h"
#include "daemon/text/tokenizer.h"

#define CHAT_CALL_PREFIX "functions."

struct chat_call {
    struct text_span id; // Any; calls and their results are renumbered as functions.NAME:N.
    struct text_span name;
    struct text_span arguments;
};

struct chat_message {
    struct text_span role; // system, developer, user, assistant or tool.
    struct text_span name; // Stands in for the role in the prompt, unless empty.
    struct text_span content;
    struct text_span call_id; // The call that a tool message answers.
    const struct chat_call *calls;
    size_t call_count;
};

enum tool_choice {
    TOOL_CHOICE_AUTO,
    TOOL_CHOICE_NONE, // Tools are declared, and the caller bans CONTROL_CALLS_BEGIN in sampling.
    TOOL_CHOICE_REQUIRED, // The prompt ends inside a call that the model has to finish,
    TOOL_CHOICE_NAMED,    // and here that call is to `tool_name`.
};

enum chat_ending {
    CHAT_OPEN_ANSWER,   // Opens the assistant's turn.
    CHAT_CLOSED,        // Ends after the last message.
    CHAT_CONTINUE_LAST, // Leaves the last message open.
};

struct chat {
    const struct chat_message *messages;
    size_t message_count;
    struct text_span tools_json; // OpenAI's `tools` array in any layout, or empty.
    enum tool_choice tool_choice;
    struct text_span tool_name;
    enum chat_ending ending;
};

// What the reader of an answer has to know of its prompt.
struct chat_opening {
    bool has_tools;       // The answer may hold calls.
    size_t earlier_calls; // In the history; the answer's own are numbered from here.
    size_t forced_tokens; // The prompt's last tokens, which begin a call in the model's name.
};

// Appends the prompt to `tokens`, refusing one that passes `max_tokens`. What is there already is
// the conversation so far: its tools and calls count.
enum status chat_render(const struct tokenizer *tokenizer, const struct chat *chat,
                        size_t max_tokens, struct token_list *tokens, struct chat_opening *opening,
                        struct error *error);

// A new object whose keys are the tools' names, for a chat that chat_render has accepted.
json_t *chat_tool_names(const struct chat *chat);

// The id that the model knows a call by; it is also the only place where the name appears.
void chat_write_call_id(struct text_buffer *out, struct text_span name, size_t number);
