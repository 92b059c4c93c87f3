#include "daemon/grpc/input.h"

#include <stdlib.h>

#include "common/alloc.h"
#include "common/limits.h"
#include "daemon/text/json.h"

static void read_messages(const struct input_fields *fields, struct input *input) {
    size_t call_count = 0;
    for (size_t i = 0; i < fields->message_count; i++) {
        call_count += fields->messages[i]->n_tool_calls;
    }
    input->messages = alloc_array(fields->message_count, sizeof *input->messages);
    input->calls = alloc_array(call_count, sizeof *input->calls);
    struct chat_call *next_call = input->calls;
    for (size_t i = 0; i < fields->message_count; i++) {
        const Deltad__V1__ChatMessage *message = fields->messages[i];
        input->messages[i] = (struct chat_message){
            .role = text_of(message->role),
            .name = text_of(message->name),
            .content = span_of(message->content),
            .call_id = text_of(message->tool_call_id),
            .calls = next_call,
            .call_count = message->n_tool_calls,
        };
        for (size_t c = 0; c < message->n_tool_calls; c++) {
            const Deltad__V1__ToolCall *call = message->tool_calls[c];
            *next_call++ = (struct chat_call){text_of(call->id), text_of(call->name),
                                              span_of(call->arguments)};
        }
    }
    input->prompt.chat.messages = input->messages;
    input->prompt.chat.message_count = fields->message_count;
}

// As OpenAI's `tools` array, which is parsed and checked with the rest of the chat.
static enum status write_tools(const struct input_fields *fields, struct text_buffer *json,
                               struct error *error) {
    for (size_t i = 0; i < fields->tool_count; i++) {
        const Deltad__V1__Tool *tool = fields->tools[i];
        text_append_string(json, i == 0 ? "[" : ",");
        text_append_string(json, "{\"type\":\"function\",\"function\":{\"name\":");
        json_write_text(json, text_of(tool->name));
        if (tool->description.len > 0) {
            text_append_string(json, ",\"description\":");
            json_write_text(json, span_of(tool->description));
        }
        struct text_span schema = text_trimmed(text_without_bom(text_of(tool->parameters)));
        if (schema.bytes > 0) {
            if (!json_is_enclosed(schema)) {
                return error_set(error, STATUS_INVALID_ARGUMENT,
                                 "tools[%zu].parameters must be one JSON object", i);
            }
            text_append_string(json, ",\"parameters\":");
            text_append(json, schema);
        }
        text_append_string(json, i + 1 == fields->tool_count ? "}}]" : "}}");
    }
    return STATUS_OK;
}

static void read_tool_choice(struct text_span choice, struct chat *chat) {
    if (text_is(choice, "none")) {
        chat->tool_choice = TOOL_CHOICE_NONE;
    } else if (text_is(choice, "required")) {
        chat->tool_choice = TOOL_CHOICE_REQUIRED;
    } else if (choice.bytes > 0 && !text_is(choice, "auto")) {
        chat->tool_choice = TOOL_CHOICE_NAMED;
        chat->tool_name = choice;
    }
}

enum status input_read(const struct input_fields *fields, struct input *input,
                       struct error *error) {
    *input = (struct input){0};
    if ((fields->text.len > 0) + (fields->id_count > 0) + (fields->message_count > 0) > 1) {
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "give only one of text, token_ids and messages");
    }
    if (fields->message_count > LIMIT_CHAT_MESSAGES || fields->tool_count > LIMIT_TOOLS) {
        return error_set(error, STATUS_INVALID_ARGUMENT, "the limits are %d messages and %d tools",
                         LIMIT_CHAT_MESSAGES, LIMIT_TOOLS);
    }
    struct prompt *prompt = &input->prompt;
    read_tool_choice(text_of(fields->tool_choice), &prompt->chat);
    if (fields->message_count > 0) {
        prompt->kind = PROMPT_CHAT;
        read_messages(fields, input);
        if (write_tools(fields, &input->tools_json, error) != STATUS_OK) {
            return error->status;
        }
        prompt->chat.tools_json = text_view(&input->tools_json);
    } else if (fields->tool_count > 0 || prompt->chat.tool_choice != TOOL_CHOICE_AUTO) {
        return error_set(error, STATUS_INVALID_ARGUMENT, "tools and tool_choice need messages");
    } else if (fields->id_count > 0) {
        prompt->kind = PROMPT_TOKENS;
        prompt->ids = (const int32_t *)fields->ids;
        prompt->id_count = fields->id_count;
    } else {
        prompt->text = span_of(fields->text);
    }
    return STATUS_OK;
}

void input_release(struct input *input) {
    free(input->messages);
    free(input->calls);
    text_release(&input->tools_json);
}
