// The prompt fields that several request messages share.
#pragma once

#include "daemon/api/prompt.h"
#include "daemon/text/binary.h"
#include "proto/deltad/v1/inference.pb-c.h"

struct input_fields {
    ProtobufCBinaryData text;
    const uint32_t *ids;
    size_t id_count;
    Deltad__V1__ChatMessage *const *messages;
    size_t message_count;
    Deltad__V1__Tool *const *tools;
    size_t tool_count;
    const char *tool_choice; // May be NULL.
};

// The prompt borrows from the fields and from the rest of this.
struct input {
    struct prompt prompt;
    struct chat_message *messages;
    struct chat_call *calls;
    struct text_buffer tools_json;
};

// Release `input` even after a failure.
enum status input_read(const struct input_fields *fields, struct input *input, struct error *error);
void input_release(struct input *input);
