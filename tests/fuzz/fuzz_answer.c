// The first byte sets the options. After it, the bytes 1 to 5 stand for the tool-call markers, 6
// for a special token, and any other for its own token. Whatever the order, the deltas are valid
// UTF-8 and calls are announced once, in order, before their arguments.
#include "tests/fuzz/support.h"

#include <assert.h>

#include "common/arith.h"
#include "daemon/text/answer.h"

enum {
    MARKERS = CONTROL_CALL_END - CONTROL_CALLS_BEGIN + 1
};

static int32_t token_of(uint8_t byte) {
    const struct tokenizer *tokenizer = fuzz_tokenizer();
    if (byte >= 1 && byte <= MARKERS + 1) {
        return tokenizer_control(tokenizer,
                                 byte <= MARKERS ? CONTROL_CALLS_BEGIN + byte - 1 : CONTROL_USER);
    }
    static int32_t ids[UINT8_MAX + 1];
    for (int32_t id = 0; ids[byte] == 0 && id <= UINT8_MAX; id++) {
        ids[(uint8_t)tokenizer_piece(tokenizer, id).data[0]] = id;
    }
    return ids[byte];
}

static void check_delta(const struct answer_delta *delta, int32_t *call_count) {
    assert(fuzz_is_utf8(delta->text) && fuzz_is_utf8(delta->arguments));
    assert(fuzz_is_utf8(delta->call_id) && fuzz_is_utf8(delta->call_name));
    assert((delta->call_id.bytes > 0) == (delta->call_name.bytes > 0));
    *call_count += delta->call_id.bytes > 0;
    bool has_call = delta->call_id.bytes > 0 || delta->arguments.bytes > 0;
    assert(delta->call_index == (has_call ? *call_count - 1 : -1));
    assert(!has_call || (*call_count > 0 && delta->text.bytes == 0));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    if (bytes == 0) {
        return 0;
    }
    struct text_span stops[] = {text_of("END"), text_of("aab"), text_of("삼\xEF\xBF\xBD")};
    struct answer_options options = {
        .stops = stops,
        .stop_count = COUNT_OF(stops),
        .include_stop = data[0] & 1,
        .keep_special = data[0] & 2,
        .single_call = data[0] & 4,
        .min_tokens = data[0] >> 3,
        .opening.has_tools = true,
    };
    struct answer *answer = answer_new(fuzz_tokenizer(), &options);
    struct answer_delta delta = {0};
    int32_t call_count = 0;
    for (size_t i = 1; i < bytes && !delta.stopped; i++) {
        answer_push(answer, token_of(data[i]), &delta);
        check_delta(&delta, &call_count);
    }
    answer_finish(answer, &delta);
    check_delta(&delta, &call_count);
    assert(call_count > 0 || !answer_has_whole_calls(answer));
    assert(!options.single_call || call_count <= 1);
    answer_free(answer);
    return 0;
}
