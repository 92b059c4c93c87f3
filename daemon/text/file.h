#pragma once

#include "common/status.h"
#include "daemon/text/buffer.h"

// Appends a whole file. A missing one is STATUS_NOT_FOUND, and every message names it.
enum status file_read(const char *path, struct text_buffer *content, struct error *error);
