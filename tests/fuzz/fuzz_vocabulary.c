// The input is tried as a whole vocabulary, and as the lines that follow the 256 single bytes. One
// that is accepted must find each of its tokens, and encode text without changing it.
#include "tests/fuzz/support.h"

#include <assert.h>
#include <openssl/evp.h>

#include "daemon/text/bpe.h"

static void check(struct text_span file) {
    struct vocabulary vocabulary;
    struct error error;
    if (vocabulary_parse(file, &vocabulary, &error) == STATUS_OK) {
        for (int32_t id = 0; id < vocabulary.count; id++) {
            assert(vocabulary_find(&vocabulary, vocabulary_piece(&vocabulary, id)) == id);
        }
        struct bpe bpe = {0};
        struct token_list tokens = {0};
        struct text_buffer decoded = {0};
        bpe_encode(&bpe, &vocabulary, text_view(&vocabulary.bytes), SIZE_MAX, &tokens);
        for (size_t i = 0; i < tokens.count; i++) {
            text_append(&decoded, vocabulary_piece(&vocabulary, tokens.ids[i]));
        }
        assert(text_equal(text_view(&decoded), text_view(&vocabulary.bytes)));
        text_release(&decoded);
        token_list_release(&tokens);
        bpe_release(&bpe);
    }
    vocabulary_release(&vocabulary);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    static struct text_buffer file;
    static size_t single_bytes;
    for (int byte = 0; single_bytes == 0 && byte <= UINT8_MAX; byte++) {
        uint8_t encoded[sizeof "AA=="];
        EVP_EncodeBlock(encoded, &(uint8_t){byte}, 1);
        text_printf(&file, "%s %d\n", encoded, byte);
    }
    single_bytes = single_bytes > 0 ? single_bytes : file.bytes;

    struct text_span input = {(const char *)data, bytes};
    check(input);
    text_truncate(&file, single_bytes);
    text_append(&file, input);
    check(text_view(&file));
    return 0;
}
