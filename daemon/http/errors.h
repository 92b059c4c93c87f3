// Our errors, as OpenAI words them.
#pragma once

#include "common/status.h"
#include "daemon/text/buffer.h"

unsigned http_error_code(const struct error *error);
void http_error_write(struct text_buffer *body, unsigned code, const struct error *error);
