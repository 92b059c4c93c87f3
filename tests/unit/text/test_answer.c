#include "tests/unit/text/support.h"

#include <string.h>

#include "common/arith.h"
#include "common/limits.h"
#include "daemon/text/answer.h"
#include "daemon/text/utf8.h"

#define SECTION "<|tool_calls_section_begin|>"
#define SECTION_END "<|tool_calls_section_end|>"
#define CALL(id) "<|tool_call_begin|>" id "<|tool_call_argument_begin|>"
#define CALL_END "<|tool_call_end|>"
#define REPLACEMENT "\xEF\xBF\xBD"

enum {
    BYTE_BY_BYTE = 1,
    SPLITS = 12,
};

// Cuts `text` into tokens in any way that the vocabulary allows: with seed 0 the longest ones, with
// BYTE_BY_BYTE the shortest.
static struct token_list cut(const struct tokenizer *tokenizer, const char *text, uint64_t seed) {
    int32_t first_control = tokenizer_control(tokenizer, CONTROL_EOS);
    uint64_t random = seed;
    struct token_list tokens = {0};
    while (*text != '\0') {
        size_t most = seed == 0 ? SIZE_MAX : 1 + support_random(&random, MIN(seed, 4));
        int32_t best = -1;
        for (int32_t id = 0; id < tokenizer_size(tokenizer); id++) {
            struct text_span piece = tokenizer_piece(tokenizer, id);
            if (piece.data[0] == *text && (piece.bytes <= most || id >= first_control) &&
                strnlen(text, piece.bytes) == piece.bytes &&
                memcmp(piece.data, text, piece.bytes) == 0 &&
                piece.bytes > tokenizer_piece(tokenizer, best).bytes) {
                best = id;
            }
        }
        token_list_push(&tokens, best);
        text += tokenizer_piece(tokenizer, best).bytes;
    }
    return tokens;
}

static void record(struct text_buffer *log, const struct answer_delta *delta) {
    struct error error;
    assert_int_equal(utf8_check(delta->text, &error), STATUS_OK);
    assert_int_equal(utf8_check(delta->arguments, &error), STATUS_OK);
    assert_int_equal(delta->call_index >= 0, delta->call_id.bytes + delta->arguments.bytes > 0);
    text_append(log, delta->text);
    if (delta->call_id.bytes > 0) {
        text_printf(log, "(%d %s %s)", delta->call_index, delta->call_id.data,
                    delta->call_name.data);
    }
    text_append(log, delta->arguments);
}

// `expected` has the deltas joined, then "/stop N" if the answer stopped itself and "/calls" if its
// calls were whole. It must not depend on where the tokens are cut.
static void expect(const struct tokenizer *tokenizer, struct answer_options options,
                   const char *generated, const char *expected) {
    for (uint64_t seed = 0; seed < (strlen(generated) > 1000 ? 3 : SPLITS); seed++) {
        struct token_list tokens = cut(tokenizer, generated, seed);
        struct answer *answer = answer_new(tokenizer, &options);
        struct text_buffer log = {0};
        struct answer_delta delta = {0};
        for (size_t i = 0; i < tokens.count && !delta.stopped; i++) {
            answer_push(answer, tokens.ids[i], &delta);
            record(&log, &delta);
        }
        answer_finish(answer, &delta);
        record(&log, &delta);
        if (delta.stopped) {
            text_printf(&log, "/stop %d", delta.stop_index);
        }
        text_append_string(&log, answer_has_whole_calls(answer) ? "/calls" : "");
        support_expect_text(text_view(&log), text_of(expected));
        text_release(&log);
        answer_free(answer);
        token_list_release(&tokens);
    }
}

static void characters_stay_whole(void **state) {
    struct answer_options plain = {0};
    expect(*state, plain, "삼겹살🙂", "삼겹살🙂");
    expect(*state, plain, "삼\xF0\x9F\x99", "삼" REPLACEMENT);
    expect(*state, plain, "\xF0\x9Fz\x80\xED\xA0",
           REPLACEMENT "z" REPLACEMENT REPLACEMENT REPLACEMENT);
}

static void special_tokens_show_on_request(void **state) {
    expect(*state, (struct answer_options){0}, "a<|im_user|>b" SECTION, "ab" SECTION);
    expect(*state, (struct answer_options){.keep_special = true}, "a<|im_user|>", "a<|im_user|>");
}

static void stop_strings_cut_the_text(void **state) {
    struct text_span stops[] = {text_of("END"), text_of("aab"), text_of("ND"), text_of("世界")};
    struct answer_options options = {.stops = stops, .stop_count = COUNT_OF(stops)};
    expect(*state, options, "aENDb", "a/stop 0");
    expect(*state, options, "aEN", "aEN");
    expect(*state, options, "ENENDb", "EN/stop 0");
    expect(*state, options, "aaaaab", "aaa/stop 1");
    expect(*state, options, "世世界", "世/stop 3");
    options.include_stop = true;
    expect(*state, options, "aENDb", "aEND/stop 0");
    options.min_tokens = 3;
    expect(*state, options, "END[EOS][EOS][EOS]xNDy", "ENDxND/stop 2");
}

static void text_is_held_no_longer_than_needed(void **state) {
    struct text_span stop = text_of("END");
    struct answer *answer =
        answer_new(*state, &(struct answer_options){.stops = &stop, .stop_count = 1});
    struct token_list tokens = cut(*state, "aENEx", BYTE_BY_BYTE);
    static const char *const SHOWN[] = {"a", "", "", "EN", "Ex"};
    for (size_t i = 0; i < COUNT_OF(SHOWN); i++) {
        struct answer_delta delta;
        answer_push(answer, tokens.ids[i], &delta);
        support_expect_text(delta.text, text_of(SHOWN[i]));
    }
    token_list_release(&tokens);
    answer_free(answer);
}

static void two_long_calls_survive_any_split(void **state) {
    struct text_buffer arguments = {0};
    text_append_string(&arguments, "{\"text\": \"");
    while (arguments.bytes < 20000) {
        text_append_string(&arguments, "삼겹살🙂 EN  the END <|tool ");
    }
    text_append_string(&arguments, "\"}");
    struct text_buffer generated = {0};
    struct text_buffer expected = {0};
    text_printf(&generated,
                "See EN" SECTION
                "\n" CALL(" functions.get:7 ") " %s\n" CALL_END
                                               " " CALL("a.b-c:8") "%s" CALL_END SECTION_END,
                arguments.data, arguments.data);
    text_printf(&expected, "See EN(0 functions.get:2 get)%s(1 functions.a.b-c:3 a.b-c)%s/calls",
                arguments.data, arguments.data);
    struct text_span stop = text_of("END");
    struct answer_options options = {
        .stops = &stop, .stop_count = 1, .opening = {.has_tools = true, .earlier_calls = 2}};
    expect(*state, options, generated.data, expected.data);
    text_release(&expected);
    text_release(&generated);
    text_release(&arguments);
}

static void broken_calls_are_not_whole_and_leak_no_marker(void **state) {
    struct answer_options options = {.opening.has_tools = true};
    expect(*state, options, SECTION CALL("f2") "{\"a", "(0 functions.f2:0 f2){\"a");
    expect(*state, options, SECTION "<|tool_call_begin|>functions.ge", "");
    expect(*state, options, SECTION CALL("") "{}" CALL_END, "");
    expect(*state, options, CALL("f:0") "{" CALL("g:1") CALL_END,
           "(0 functions.f:0 f){(1 functions.g:1 g){}");
    expect(*state, options, "a" CALL_END "b<|tool_call_argument_begin|>c" SECTION_END, "abc");
}

static void a_forced_call_is_reported_and_can_end_the_answer(void **state) {
    struct token_list forced = cut(*state, SECTION CALL("functions.get:0"), 0);
    struct answer_options options = {
        .single_call = true,
        .opening = {.has_tools = true, .forced_tokens = forced.count},
        .forced = forced.ids,
    };
    expect(*state, options, "[1]" CALL_END CALL("x:1"), "(0 functions.get:0 get)[1]/stop -1/calls");
    expect(*state, options, "", "(0 functions.get:0 get)");
    token_list_release(&forced);
}

static void bad_stop_strings_are_refused(void **state) {
    (void)state;
    static const char LONG[LIMIT_STOP_STRING_BYTES + 1];
    struct text_span stops[LIMIT_STOP_STRINGS + 1] = {text_of("\xFF"), {LONG, sizeof LONG}};
    struct error error;
    support_expect_refusal(answer_check_stops(stops, COUNT_OF(stops), &error), &error, "limit");
    support_expect_refusal(answer_check_stops(stops, 1, &error), &error, "UTF-8");
    support_expect_refusal(answer_check_stops(stops + 1, 1, &error), &error, "1 to 1024 bytes");
    support_expect_refusal(answer_check_stops(stops + 2, 1, &error), &error, "1 to 1024 bytes");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(characters_stay_whole),
        cmocka_unit_test(special_tokens_show_on_request),
        cmocka_unit_test(stop_strings_cut_the_text),
        cmocka_unit_test(text_is_held_no_longer_than_needed),
        cmocka_unit_test(two_long_calls_survive_any_split),
        cmocka_unit_test(broken_calls_are_not_whole_and_leak_no_marker),
        cmocka_unit_test(a_forced_call_is_reported_and_can_end_the_answer),
        cmocka_unit_test(bad_stop_strings_are_refused),
    };
    return cmocka_run_group_tests(tests, support_load_fixture, support_free_fixture);
}
