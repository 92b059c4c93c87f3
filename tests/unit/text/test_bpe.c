// Encoding in windows against the definition, on vocabularies made to carry effects across seams.
#include "tests/unit/text/support.h"

#include <openssl/evp.h>
#include <stdlib.h>
#include <string.h>

#include "common/alloc.h"
#include "daemon/text/bpe.h"

enum {
    TEXT_BYTES = 4500,
    LONGEST_TOKEN = 6,
};

struct draft {
    struct text_buffer file;
    int count;
};

static void add_token(struct draft *draft, const char *token, size_t bytes) {
    char line[2 * LONGEST_TOKEN + 2] = "\n";
    int length = EVP_EncodeBlock((uint8_t *)line + 1, (const uint8_t *)token, (int)bytes);
    line[length + 1] = ' ';
    if (!strstr(text_view(&draft->file).data, line)) {
        text_printf(&draft->file, "%s%d", line, draft->count++);
    }
}

static struct draft single_bytes(void) {
    struct draft draft = {0};
    for (int byte = 0; byte < 256; byte++) {
        add_token(&draft, &(char){(char)byte}, 1);
    }
    return draft;
}

static int32_t rank_at(const struct vocabulary *vocabulary, const char *text,
                       const size_t *starts) {
    return vocabulary_find(vocabulary, (struct text_span){text + starts[0], starts[2] - starts[0]});
}

static void check_against_definition(struct draft *draft, const char *text, size_t bytes) {
    struct vocabulary vocabulary;
    struct error error;
    assert_int_equal(vocabulary_parse(text_view(&draft->file), &vocabulary, &error), STATUS_OK);
    size_t *starts = alloc_array(bytes + 1, sizeof *starts);
    for (size_t i = 0; i <= bytes; i++) {
        starts[i] = i;
    }
    size_t count = bytes;
    for (;; count--) {
        size_t best = 0;
        uint32_t least = UINT32_MAX;
        for (size_t i = 0; i + 1 < count; i++) {
            uint32_t rank = rank_at(&vocabulary, text, starts + i);
            best = rank < least ? i : best;
            least = rank < least ? rank : least;
        }
        if (least == UINT32_MAX) {
            break;
        }
        memmove(starts + best + 1, starts + best + 2, (count - best - 1) * sizeof *starts);
    }

    struct bpe bpe = {0};
    struct token_list tokens = {0};
    bpe_encode(&bpe, &vocabulary, (struct text_span){text, bytes}, SIZE_MAX, &tokens);
    assert_int_equal(tokens.count, count);
    for (size_t i = 0; i < count; i++) {
        struct text_span expected = {text + starts[i], starts[i + 1] - starts[i]};
        assert_int_equal(tokens.ids[i], vocabulary_find(&vocabulary, expected));
    }
    token_list_release(&tokens);
    bpe_release(&bpe);
    free(starts);
    vocabulary_release(&vocabulary);
    text_release(&draft->file);
}

static void ranks_in_any_order(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < 3; seed++) {
        uint64_t random = seed;
        char text[TEXT_BYTES];
        for (size_t i = 0; i < sizeof text; i++) {
            text[i] = (char)('a' + support_random(&random, 2 + seed));
        }
        struct draft draft = single_bytes();
        for (int i = 0; i < 100; i++) {
            size_t at = support_random(&random, TEXT_BYTES - LONGEST_TOKEN);
            add_token(&draft, text + at, 2 + support_random(&random, LONGEST_TOKEN - 1));
        }
        check_against_definition(&draft, text, sizeof text);
    }
}

// Later pairs merge first, so one more byte at the end shifts every pair before it.
static void the_last_byte_decides_far_back(void **state) {
    (void)state;
    for (size_t bytes = 2049; bytes <= 2050; bytes++) {
        char text[TEXT_BYTES] = {0};
        struct draft draft = single_bytes();
        for (size_t i = 1; i <= 200; i++) {
            text[bytes - i] = (char)i;
            if (i > 1) {
                add_token(&draft, text + bytes - i, 2);
            }
        }
        check_against_definition(&draft, text, bytes);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ranks_in_any_order),
        cmocka_unit_test(the_last_byte_decides_far_back),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
