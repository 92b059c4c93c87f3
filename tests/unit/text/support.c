#include "tests/unit/text/support.h"

#include <stdlib.h>
#include <string.h>

#include "common/alloc.h"
#include "daemon/text/file.h"

int support_load_fixture(void **state) {
    struct tokenizer *tokenizer = NULL;
    struct error error;
    if (tokenizer_load(FIXTURE_FOLDER, &tokenizer, &error) != STATUS_OK) {
        fail_msg("%s", error.message);
    }
    *state = tokenizer;
    return 0;
}

int support_free_fixture(void **state) {
    tokenizer_free(*state);
    return 0;
}

struct text_buffer support_read(const char *folder, const char *name) {
    char *path = alloc_printf("%s/%s", folder, name);
    struct text_buffer content = {0};
    struct error error;
    assert_int_equal(file_read(path, &content, &error), STATUS_OK);
    free(path);
    return content;
}

void support_expect_text(struct text_span actual, struct text_span expected) {
    if (!text_equal(actual, expected)) {
        fail_msg("got \"%.*s\", not \"%.*s\"", (int)actual.bytes, actual.data, (int)expected.bytes,
                 expected.data);
    }
}

void support_expect_refusal(enum status status, const struct error *error, const char *cause) {
    if (status == STATUS_OK || !strstr(error->message, cause)) {
        fail_msg("expected a refusal naming \"%s\", got \"%s\"", cause,
                 status == STATUS_OK ? "none" : error->message);
    }
}

uint32_t support_random(uint64_t *state, uint32_t bound) {
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(*state >> 32) % bound;
}
