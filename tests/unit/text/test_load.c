// Checkpoint files that are missing, cut, inconsistent, or saved by another editor.
#include "tests/unit/text/support.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/alloc.h"
#include "common/arith.h"
#include "daemon/text/json.h"

enum file {
    CONFIG,
    SETTINGS,
    RANKS,
    TEMPLATE,
    GENERATION,
    FILE_COUNT,
};

static const char *const NAMES[FILE_COUNT] = {"config.json", "tokenizer_config.json",
                                              "tiktoken.model", "chat_template.jinja",
                                              "generation_config.json"};

// A copy of the fixture to alter. A released buffer is a missing file.
struct copy {
    struct text_buffer files[FILE_COUNT];
    struct tokenizer *tokenizer;
    struct error error;
};

static void release_copy(struct copy *copy) {
    for (size_t file = 0; file < FILE_COUNT; file++) {
        text_release(&copy->files[file]);
    }
    tokenizer_free(copy->tokenizer);
    copy->tokenizer = NULL;
}

static void reset(struct copy *copy) {
    release_copy(copy);
    for (size_t file = 0; file < GENERATION; file++) {
        copy->files[file] = support_read(FIXTURE_FOLDER, NAMES[file]);
    }
}

static void replace(struct text_buffer *file, const char *old, const char *new) {
    struct text_buffer result = {0};
    const char *rest = text_view(file).data;
    assert_non_null(strstr(rest, old));
    for (const char *found; (found = strstr(rest, old)); rest = found + strlen(old)) {
        text_printf(&result, "%.*s%s", (int)(found - rest), rest, new);
    }
    text_append_string(&result, rest);
    text_release(file);
    *file = result;
}

static enum status load(struct copy *copy) {
    char folder[] = "/tmp/deltad-text-XXXXXX";
    assert_non_null(mkdtemp(folder));
    char *paths[FILE_COUNT];
    for (size_t file = 0; file < FILE_COUNT; file++) {
        paths[file] = alloc_printf("%s/%s", folder, NAMES[file]);
        if (copy->files[file].data) {
            FILE *out = fopen(paths[file], "wb");
            fwrite(copy->files[file].data, 1, copy->files[file].bytes, out);
            fclose(out);
        }
    }
    enum status status = tokenizer_load(folder, &copy->tokenizer, &copy->error);
    for (size_t file = 0; file < FILE_COUNT; file++) {
        unlink(paths[file]);
        free(paths[file]);
    }
    rmdir(folder);
    return status;
}

static void expect_refusal(struct copy *copy, const char *cause) {
    support_expect_refusal(load(copy), &copy->error, cause);
    reset(copy);
}

static void expect_chat(struct copy *copy, const char *refusal) {
    assert_int_equal(load(copy), STATUS_OK);
    enum status status = tokenizer_check_chat(copy->tokenizer, &copy->error);
    if (refusal) {
        support_expect_refusal(status, &copy->error, refusal);
    } else {
        assert_int_equal(status, STATUS_OK);
    }
    reset(copy);
}

static void a_missing_or_cut_file_is_named(void **state) {
    struct copy *copy = *state;
    for (size_t file = 0; file < TEMPLATE; file++) {
        text_release(&copy->files[file]);
        expect_refusal(copy, NAMES[file]);
        size_t bytes = copy->files[file].bytes;
        for (size_t cut = 2; cut < 30; cut++) { // Some of these end on a whole line.
            text_truncate(&copy->files[file], bytes - cut);
            expect_refusal(copy, NAMES[file]);
        }
        text_truncate(&copy->files[file], 0);
        expect_refusal(copy, NAMES[file]);
    }
}

static void inconsistent_files_are_named(void **state) {
    static const struct {
        enum file file;
        const char *old;
        const char *new;
        const char *cause;
    } CASES[] = {
        {RANKS, " 300\n", " 301\n", "line 301 should end with the rank 300"},
        {RANKS, "YQ== ", "Y!== ", "base64"},
        {RANKS, "YQ== ", "Yg== ", "are the same token"},
        {RANKS, "YQ== ", "enp6 ", "no token is the byte 0x61"},
        {CONFIG, "972", "900", "vocab_size"},
        {CONFIG, "972", "960", "different checkpoints"},
        {CONFIG, "962", "972", "eos_token_id"},
        {SETTINGS, "added_tokens_decoder", "other", "added_tokens_decoder"},
        {SETTINGS, "\"957\"", "\"x\"", "should be a token id"},
        {SETTINGS, "[BOS]", "[EOS]", "begins with the text of token"},
    };
    struct copy *copy = *state;
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        replace(&copy->files[CASES[i].file], CASES[i].old, CASES[i].new);
        expect_refusal(copy, CASES[i].cause);
    }
    text_truncate(&copy->files[RANKS], 0);
    text_append_string(&copy->files[RANKS], "version https://git-lfs.github.com/spec/v1\n");
    expect_refusal(copy, "LFS");
}

static void a_bom_and_crlf_change_nothing(void **state) {
    struct copy *copy = *state;
    for (size_t file = 0; file < GENERATION; file++) {
        struct text_buffer saved = {0};
        text_printf(&saved, "\xEF\xBB\xBF%s\n", copy->files[file].data);
        replace(&saved, "\n", "\r\n");
        text_release(&copy->files[file]);
        copy->files[file] = saved;
    }
    expect_chat(copy, NULL);
}

static void only_a_known_template_allows_chat(void **state) {
    struct copy *copy = *state;
    replace(&copy->files[TEMPLATE], "Return of", "Result of");
    expect_chat(copy, "chat_template.jinja is not Kimi Linear's");
    text_release(&copy->files[TEMPLATE]);
    expect_chat(copy, "has no chat_template.jinja");
    replace(&copy->files[SETTINGS], "<|im_middle|>", "<|other|>");
    expect_chat(copy, "no token <|im_middle|>");

    for (int known = 0; known <= 1; known++) {
        struct text_buffer setting = {0};
        text_append_string(&setting, "\"chat_template\": ");
        json_write_text(&setting, known ? text_view(&copy->files[TEMPLATE]) : text_of("{{ x }}"));
        text_append_string(&setting, ", \"added_tokens_decoder\"");
        replace(&copy->files[SETTINGS], "\"added_tokens_decoder\"", setting.data);
        text_release(&setting);
        text_release(&copy->files[TEMPLATE]);
        expect_chat(copy, known ? NULL : "chat_template in tokenizer_config.json");
    }
}

static void every_end_token_counts_once(void **state) {
    struct copy *copy = *state;
    text_append_string(&copy->files[GENERATION], "{\"eos_token_id\": [962, 5]}");
    assert_int_equal(load(copy), STATUS_OK);
    const struct token_list *ends = tokenizer_end_tokens(copy->tokenizer);
    const int32_t expected[] = {962, 957, 5};
    assert_int_equal(ends->count, COUNT_OF(expected));
    assert_memory_equal(ends->ids, expected, sizeof expected);
    reset(copy);
}

int main(void) {
    struct copy copy = {0};
    reset(&copy);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(a_missing_or_cut_file_is_named, &copy),
        cmocka_unit_test_prestate(inconsistent_files_are_named, &copy),
        cmocka_unit_test_prestate(a_bom_and_crlf_change_nothing, &copy),
        cmocka_unit_test_prestate(only_a_known_template_allows_chat, &copy),
        cmocka_unit_test_prestate(every_end_token_counts_once, &copy),
    };
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    release_copy(&copy);
    return failures;
}
