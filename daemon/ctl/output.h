// How deltactl shows things.
#pragma once

#include <jansson.h>
#include <protobuf-c/protobuf-c.h>
#include <stdio.h>

#include "daemon/text/buffer.h"

// A model's text: exact in a file or pipe, and with no control codes for a terminal to obey.
void output_text(FILE *stream, struct text_span text);

// Ends the line itself. Nothing in the arguments can start another, or move a terminal's cursor.
__attribute__((format(printf, 2, 3))) void output_line(FILE *stream, const char *format, ...);

// Every field under its .proto name, zeros included. Bytes are shown as text.
json_t *output_message_json(const ProtobufCMessage *message);

void output_json(FILE *stream, const json_t *value);

// One field of a message, as JSON on standard output.
void output_field(const ProtobufCMessage *message, const char *name);
