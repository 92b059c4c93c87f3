// Kimi's rules for cutting text into the pieces that are then byte-pair encoded.
#pragma once

#include "daemon/text/buffer.h"

// The length of the first piece of `text`, which is valid UTF-8 and not empty.
size_t split_first_piece(struct text_span text);
