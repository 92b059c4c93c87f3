#include "daemon/http/choice.h"

void choice_write_ids(struct text_buffer *out, const int32_t *ids, size_t count) {
    for (size_t i = 0; i < count; i++) {
        text_append_string(out, i > 0 ? "," : "");
        text_append_integer(out, ids[i]);
    }
}

static void close_call(struct choice *choice) {
    json_write_text(&choice->calls, text_view(&choice->arguments));
    text_append_string(&choice->calls, "}}");
    text_truncate(&choice->arguments, 0);
}

static void open_call(struct choice *choice, bool stream, const struct answer_delta *delta) {
    struct text_buffer *calls = &choice->calls;
    if (calls->bytes > 0) {
        close_call(choice);
        text_append_string(calls, ",");
    }
    text_append_string(calls, "{");
    if (stream) {
        text_printf(calls, "\"index\":%d,", delta->call_index);
    }
    if (delta->call_id.bytes == 0) {
        text_append_string(calls, "\"function\":{\"arguments\":");
        return;
    }
    text_append_string(calls, "\"id\":");
    json_write_text(calls, delta->call_id);
    text_append_string(calls, ",\"type\":\"function\",\"function\":{\"name\":");
    json_write_text(calls, delta->call_name);
    text_append_string(calls, ",\"arguments\":");
}

static void add_token(struct choice *choice, const struct choice_rules *rules,
                      const struct scored_token *token) {
    if (rules->form.token_ids) {
        text_append_string(&choice->ids, choice->ids.bytes > 0 ? "," : "");
        text_append_integer(&choice->ids, token->id);
    }
    if (rules->form.logprobs && rules->form.chat) {
        logprobs_add_chat(&choice->logprobs, rules->tokenizer, token);
    } else if (rules->form.logprobs) {
        bool shown = rules->keep_special || !tokenizer_is_special(rules->tokenizer, token->id);
        logprobs_add_completion(&choice->logprobs, rules->tokenizer, token, shown);
    }
}

// As in vLLM: the stop string or the stop token, unless it is one of the model's own.
static void note_stop(struct choice *choice, const struct choice_rules *rules,
                      const struct request_output *output) {
    const struct token_list *ends = tokenizer_end_tokens(rules->tokenizer);
    bool requested = output->stop_id >= 0;
    for (size_t i = 0; i < ends->count; i++) {
        requested &= ends->ids[i] != output->stop_id;
    }
    if (output->stop_index >= 0) {
        json_t *stop = json_array_get(rules->stops, output->stop_index);
        json_write_text(&choice->stop_reason, json_text(stop));
    } else if (requested) {
        text_append_integer(&choice->stop_reason, output->stop_id);
    }
}

void choice_add(struct choice *choice, const struct choice_rules *rules,
                const struct request_output *output) {
    const struct answer_delta *delta = &output->delta;
    choice->begun = true;
    text_append(&choice->text, delta->text);
    if (delta->call_id.bytes > 0 || (delta->arguments.bytes > 0 && choice->calls.bytes == 0)) {
        open_call(choice, rules->form.stream, delta);
    }
    if (delta->arguments.bytes > 0) {
        text_append(&choice->arguments, delta->arguments);
    }
    if (output->token) {
        add_token(choice, rules, output->token);
    }
    choice->finish = output->finish;
    if (output->finish == FINISH_STOP) {
        note_stop(choice, rules, output);
    }
}

static void flush_message(struct choice *choice, bool stream, struct text_buffer *out) {
    text_append_string(out, stream ? ",\"delta\":{" : ",\"message\":{");
    text_append_string(out, choice->written ? "" : "\"role\":\"assistant\",");
    text_append_string(out, "\"content\":");
    if (choice->text.bytes == 0 && choice->calls.bytes > 0) {
        text_append_string(out, "null");
    } else {
        json_write_text(out, text_view(&choice->text));
    }
    if (choice->calls.bytes > 0) {
        close_call(choice);
        text_append_string(out, ",\"tool_calls\":[");
        text_append(out, text_view(&choice->calls));
        text_append_string(out, "]");
        text_truncate(&choice->calls, 0);
    }
    text_append_string(out, "}");
}

static void write_list(struct text_buffer *out, const char *opening, struct text_span items) {
    text_append_string(out, opening);
    text_append(out, items);
    text_append_string(out, "]");
}

void choice_flush(struct choice *choice, const struct reply_form *form, size_t index,
                  struct text_span prompt_ids, struct text_buffer *out) {
    static const char *const FINISHES[] = {
        [FINISH_NOT_YET] = "null",
        [FINISH_STOP] = "\"stop\"",
        [FINISH_LENGTH] = "\"length\"",
        [FINISH_TOOL_CALLS] = "\"tool_calls\"",
    };
    text_append_string(out, "{\"index\":");
    text_append_integer(out, (int64_t)index);
    if (form->chat) {
        flush_message(choice, form->stream, out);
    } else {
        text_append_string(out, ",\"text\":");
        json_write_text(out, text_view(&choice->text));
    }
    text_append_string(out, ",\"logprobs\":");
    if (form->logprobs) {
        logprobs_flush(&choice->logprobs, form->chat, out);
    } else {
        text_append_string(out, "null");
    }
    text_append_string(out, ",\"finish_reason\":");
    text_append_string(out, FINISHES[choice->finish]);
    if (choice->stop_reason.bytes > 0) {
        text_append_string(out, ",\"stop_reason\":");
        text_append(out, text_view(&choice->stop_reason));
    }
    if (form->token_ids) {
        write_list(out, ",\"token_ids\":[", text_view(&choice->ids));
    }
    if (prompt_ids.bytes > 0 && !choice->written) {
        write_list(out, ",\"prompt_token_ids\":[", prompt_ids);
    }
    text_append_string(out, "}");
    text_truncate(&choice->text, 0);
    text_truncate(&choice->ids, 0);
    choice->written = true;
}

size_t choice_bytes(const struct choice *choice) {
    return choice->text.bytes + choice->ids.bytes + choice->calls.bytes + choice->arguments.bytes +
           logprobs_bytes(&choice->logprobs);
}

void choice_release(struct choice *choice) {
    text_release(&choice->text);
    text_release(&choice->ids);
    logprobs_release(&choice->logprobs);
    text_release(&choice->calls);
    text_release(&choice->arguments);
    text_release(&choice->stop_reason);
}
