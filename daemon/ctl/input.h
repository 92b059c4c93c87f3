// What the user gives deltactl: documents, and lists of numbers.
#pragma once

#include "common/status.h"
#include "daemon/text/buffer.h"

// Appends a UTF-8 file, or standard input for "-", without a byte-order mark and with CRLF as LF.
enum status input_read_file(const char *path, struct text_buffer *text, struct error *error);

// Appends whole numbers that are separated by commas or spaces, in brackets or not. `flag` names
// them in a refusal.
enum status input_numbers(const char *flag, const char *text, struct token_list *numbers,
                          struct error *error);
