// Times the tokenizer on ordinary text and on the inputs that make simple encoders quadratic.
//
//     bench_tokenizer MODEL_DIR
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "common/arith.h"
#include "daemon/text/tokenizer.h"
#include "daemon/text/utf8.h"

enum {
    MEGABYTE = 1000000
};

struct input {
    const char *name;
    size_t megabytes;
    void (*extend)(const struct tokenizer *tokenizer, const char *unit, struct text_buffer *text);
    const char *unit;
};

static void repeat(const struct tokenizer *tokenizer, const char *unit, struct text_buffer *text) {
    (void)tokenizer;
    text_append_string(text, unit);
}

static void any_of(const struct tokenizer *tokenizer, const char *unit, struct text_buffer *text) {
    (void)tokenizer;
    text_append(text, (struct text_span){unit + random() % text_of(unit).bytes, 1});
}

// Harder than prose: rare words are as likely as common ones, and many run into each other.
static void any_token(const struct tokenizer *tokenizer, const char *unit,
                      struct text_buffer *text) {
    (void)unit;
    struct error error;
    struct text_span piece = tokenizer_piece(tokenizer, random() % tokenizer_size(tokenizer));
    if (utf8_check(piece, &error) == STATUS_OK) {
        text_append(text, piece);
    }
}

static const struct input INPUTS[] = {
    {"a sentence, repeated", 4, repeat, "It's the state that moves, in 0.17 s; tokens are truth. "},
    {"random tokens", 4, any_token, NULL},
    {"one letter", 1, repeat, "a"},
    {"one capital", 1, repeat, "A"},
    {"spaces", 1, repeat, " "},
    {"line breaks", 1, repeat, "\n"},
    {"dashes", 1, repeat, "-"},
    {"digits", 1, repeat, "7"},
    {"one Han character", 1, repeat, "的"},
    {"combining marks", 1, repeat, "\xCC\x81"},
    {"unfinished control tokens", 1, repeat, "<|reserved_token_"},
    {"random letters", 1, any_of, "abcdefghijklmnopqrstuvwxyz"},
    {"random white space", 1, any_of, "      \t\n"},
};

int main(int argc, char **argv) {
    struct tokenizer *tokenizer = NULL;
    struct error error = {.message = "usage: bench_tokenizer MODEL_DIR"};
    if (argc != 2 || tokenizer_load(argv[1], &tokenizer, &error) != STATUS_OK) {
        fprintf(stderr, "%s\n", error.message);
        return EXIT_FAILURE;
    }
    printf("%-26s %3s %9s %7s\n", "input", "MB", "tokens", "CPU ms");
    enum status status = STATUS_OK;
    for (size_t i = 0; i < COUNT_OF(INPUTS) && status == STATUS_OK; i++) {
        const struct input *input = &INPUTS[i];
        struct text_buffer text = {0};
        while (text.bytes < input->megabytes * MEGABYTE) {
            input->extend(tokenizer, input->unit, &text);
        }
        struct token_list tokens = {0};
        clock_t start = clock();
        status = tokenizer_encode(tokenizer, text_view(&text), ENCODE_CONTROLS, SIZE_MAX, &tokens,
                                  &error);
        printf("%-26s %3zu %9zu %7.0f\n", input->name, input->megabytes, tokens.count,
               1e3 * (double)(clock() - start) / CLOCKS_PER_SEC);
        token_list_release(&tokens);
        text_release(&text);
    }
    tokenizer_free(tokenizer);
    return status == STATUS_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}
