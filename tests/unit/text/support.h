// What the text tests share. They run in the repository's root.
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "daemon/text/tokenizer.h"

#define FIXTURE_FOLDER "tests/unit/text/fixture"

// A group's set-up and tear-down; the state is the fixture's tokenizer.
int support_load_fixture(void **state);
int support_free_fixture(void **state);

struct text_buffer support_read(const char *folder, const char *name);
void support_expect_text(struct text_span actual, struct text_span expected);
void support_expect_refusal(enum status status, const struct error *error, const char *cause);
uint32_t support_random(uint64_t *state, uint32_t bound);
