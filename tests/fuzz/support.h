#pragma once

#include "daemon/text/tokenizer.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes);

// The text tests' small one.
const struct tokenizer *fuzz_tokenizer(void);

bool fuzz_is_utf8(struct text_span text);
