#include "tests/fuzz/support.h"

#include <assert.h>

#include "daemon/text/utf8.h"

const struct tokenizer *fuzz_tokenizer(void) {
    static struct tokenizer *tokenizer;
    if (!tokenizer) {
        struct error error;
        enum status status = tokenizer_load("tests/unit/text/fixture", &tokenizer, &error);
        assert(status == STATUS_OK);
    }
    return tokenizer;
}

bool fuzz_is_utf8(struct text_span text) {
    struct error error;
    return utf8_check(text, &error) == STATUS_OK;
}
