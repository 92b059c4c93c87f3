// The model writes its calls as
//
//   content CALLS_BEGIN (CALL_BEGIN id CALL_ARGUMENTS arguments CALL_END)* CALLS_END
//
// The markers are told by their ids, so text that only spells one is just text. A marker out of
// place is never shown.
#include "daemon/text/answer.h"

#include <ctype.h>
#include <stdlib.h>

#include "common/alloc.h"
#include "common/limits.h"
#include "daemon/text/stops.h"
#include "daemon/text/utf8.h"

enum place {
    IN_CONTENT,
    BETWEEN_CALLS,
    IN_CALL_ID,
    IN_ARGUMENTS,
    IN_NAMELESS_CALL,
};

struct answer {
    const struct tokenizer *tokenizer;
    struct answer_options options; // Without its pointers.
    struct utf8_stream stream;
    struct stops stops;
    enum place place;
    size_t token_count;
    int32_t call_count;
    bool call_was_cut;
    bool has_arguments;
    struct text_buffer decoded; // Whole characters that have not been sorted out yet.
    struct text_buffer held;    // The call's id so far, or white space that may end its arguments.

    // The next delta.
    bool delivered;
    bool stopped;
    int32_t stop_index;
    struct text_buffer text;
    struct text_buffer call_id;
    struct text_buffer call_name;
    struct text_buffer arguments;
};

enum status answer_check_stops(const struct text_span *stops, size_t count, struct error *error) {
    if (count > LIMIT_STOP_STRINGS) {
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "stop has %zu strings, and the limit is %d", count, LIMIT_STOP_STRINGS);
    }
    for (size_t i = 0; i < count; i++) {
        if (stops[i].bytes == 0 || stops[i].bytes > LIMIT_STOP_STRING_BYTES) {
            return error_set(error, STATUS_INVALID_ARGUMENT, "stop[%zu] must have 1 to %d bytes", i,
                             LIMIT_STOP_STRING_BYTES);
        }
        if (utf8_check(stops[i], error) != STATUS_OK) {
            return error_prefix(error, "stop[%zu]", i);
        }
    }
    return STATUS_OK;
}

static void take_arguments(struct answer *answer, struct text_span text) {
    struct text_span core = text_trimmed(text);
    if (core.bytes > 0) {
        size_t end = core.data + core.bytes - text.data;
        if (answer->has_arguments) {
            text_append(&answer->arguments, text_view(&answer->held));
            core = (struct text_span){text.data, end};
        }
        text_append(&answer->arguments, core);
        answer->has_arguments = true;
        text_truncate(&answer->held, 0);
        text = (struct text_span){text.data + end, text.bytes - end};
    }
    text_append(&answer->held, text);
}

static void take_decoded(struct answer *answer) {
    struct text_span text = text_view(&answer->decoded);
    if (answer->place == BETWEEN_CALLS && text_trimmed(text).bytes > 0) {
        answer->place = IN_CONTENT;
    }
    if (answer->place == IN_CONTENT) {
        bool armed = answer->token_count > answer->options.min_tokens;
        answer->stop_index = stops_push(&answer->stops, text, armed, &answer->text);
        answer->stopped = answer->stop_index >= 0;
    } else if (answer->place == IN_CALL_ID) {
        text_append(&answer->held, text);
    } else if (answer->place == IN_ARGUMENTS) {
        take_arguments(answer, text);
    }
    text_truncate(&answer->decoded, 0);
}

// No character and no stop string reaches across a marker or the end.
static void end_text(struct answer *answer) {
    utf8_flush(&answer->stream, &answer->decoded);
    take_decoded(answer);
    stops_flush(&answer->stops, &answer->text);
}

// NAME, out of functions.NAME:NUMBER or any part of that.
static struct text_span name_in_id(struct text_span id) {
    struct text_span name = text_without_prefix(text_trimmed(id), CHAT_CALL_PREFIX);
    size_t end = name.bytes;
    while (end > 0 && isdigit((uint8_t)name.data[end - 1])) {
        end--;
    }
    if (end > 0 && name.data[end - 1] == ':') {
        name.bytes = end - 1;
    }
    return name;
}

static void begin_arguments(struct answer *answer) {
    struct text_span name = name_in_id(text_view(&answer->held));
    if (name.bytes == 0) {
        answer->place = IN_NAMELESS_CALL;
        return;
    }
    size_t number = answer->options.opening.earlier_calls + answer->call_count++;
    text_append(&answer->call_name, name);
    chat_write_call_id(&answer->call_id, name, number);
    answer->has_arguments = false;
    answer->place = IN_ARGUMENTS;
}

static void leave_call(struct answer *answer, bool closed, enum place next) {
    if (answer->place == IN_ARGUMENTS && closed && !answer->has_arguments) {
        text_append_string(&answer->arguments, "{}"); // Clients parse the arguments as JSON.
    }
    if (answer->place >= IN_CALL_ID) {
        answer->call_was_cut |= answer->place != IN_ARGUMENTS || !closed;
        answer->stopped = answer->options.single_call && answer->call_count > 0;
    }
    answer->place = next;
}

static void take_marker(struct answer *answer, enum control_token marker) {
    end_text(answer);
    if (answer->stopped || (marker == CONTROL_CALL_ARGUMENTS && answer->place != IN_CALL_ID)) {
        return;
    }
    if (marker == CONTROL_CALL_ARGUMENTS) {
        begin_arguments(answer);
    } else {
        leave_call(answer, marker == CONTROL_CALL_END,
                   marker == CONTROL_CALL_BEGIN ? IN_CALL_ID : BETWEEN_CALLS);
    }
    text_truncate(&answer->held, 0);
}

static void take_token(struct answer *answer, int32_t id) {
    const struct tokenizer *tokenizer = answer->tokenizer;
    if (answer->options.opening.has_tools) {
        for (int marker = CONTROL_CALLS_BEGIN; marker <= CONTROL_CALL_END; marker++) {
            if (id == tokenizer_control(tokenizer, marker)) {
                take_marker(answer, marker);
                return;
            }
        }
    }
    if (answer->options.keep_special || !tokenizer_is_special(tokenizer, id)) {
        utf8_push(&answer->stream, tokenizer_piece(tokenizer, id), &answer->decoded);
        take_decoded(answer);
    }
}

static void begin_delta(struct answer *answer) {
    if (answer->delivered) {
        text_truncate(&answer->text, 0);
        text_truncate(&answer->call_id, 0);
        text_truncate(&answer->call_name, 0);
        text_truncate(&answer->arguments, 0);
    }
}

static void deliver_delta(struct answer *answer, struct answer_delta *delta) {
    bool has_call = answer->call_id.bytes > 0 || answer->arguments.bytes > 0;
    *delta = (struct answer_delta){
        .text = text_view(&answer->text),
        .call_index = has_call ? answer->call_count - 1 : -1,
        .call_id = text_view(&answer->call_id),
        .call_name = text_view(&answer->call_name),
        .arguments = text_view(&answer->arguments),
        .stopped = answer->stopped,
        .stop_index = answer->stop_index,
    };
    answer->delivered = true;
}

struct answer *answer_new(const struct tokenizer *tokenizer, const struct answer_options *options) {
    struct answer *answer = alloc_array(1, sizeof *answer);
    answer->tokenizer = tokenizer;
    answer->options = *options;
    answer->options.stops = NULL;
    answer->options.forced = NULL;
    answer->stop_index = -1;
    if (options->sibling) {
        stops_share(&answer->stops, &options->sibling->stops);
    } else {
        stops_init(&answer->stops, options->stops, options->stop_count, options->include_stop);
    }
    for (size_t i = 0; i < options->opening.forced_tokens; i++) {
        take_token(answer, options->forced[i]);
    }
    return answer;
}

void answer_free(struct answer *answer) {
    if (!answer) {
        return;
    }
    stops_release(&answer->stops);
    text_release(&answer->decoded);
    text_release(&answer->held);
    text_release(&answer->text);
    text_release(&answer->call_id);
    text_release(&answer->call_name);
    text_release(&answer->arguments);
    free(answer);
}

void answer_push(struct answer *answer, int32_t id, struct answer_delta *delta) {
    begin_delta(answer);
    answer->token_count++;
    if (!answer->stopped) {
        take_token(answer, id);
    }
    deliver_delta(answer, delta);
}

void answer_finish(struct answer *answer, struct answer_delta *delta) {
    begin_delta(answer);
    if (!answer->stopped) {
        end_text(answer);
        answer->call_was_cut |= answer->place >= IN_CALL_ID;
    }
    deliver_delta(answer, delta);
}

bool answer_has_whole_calls(const struct answer *answer) {
    return answer->call_count > 0 && !answer->call_was_cut;
}
