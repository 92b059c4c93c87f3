// The options of OpenAI, vLLM, SGLang and llama.cpp that deltad does not implement. Clients often
// send an option at the value that turns it off, and that is accepted.
#include "daemon/http/parse.h"

#include "common/arith.h"

struct option {
    const char *key;
    const char *off; // JSON, if there is such a value besides null, false and the empty ones.
};

static const struct option UNSUPPORTED[] = {
    // Constraints on the answer.
    {"response_format", "{\"type\":\"text\"}"},
    {"structured_outputs", NULL},
    {"guided_json", NULL},
    {"guided_regex", NULL},
    {"guided_choice", NULL},
    {"guided_grammar", NULL},
    {"structural_tag", NULL},
    {"json_schema", NULL},
    {"regex", NULL},
    {"ebnf", NULL},
    {"grammar", NULL},
    {"allowed_token_ids", NULL},
    {"bad_words", NULL},
    {"stop_regex", NULL},
    // Other ways to sample.
    {"use_beam_search", NULL},
    {"length_penalty", "1"},
    {"logits_processors", NULL},
    {"custom_logit_processor", NULL},
    {"do_sample", "true"},
    {"typical_p", "1"},
    {"tfs_z", "1"},
    {"top_a", "0"},
    {"mirostat", "0"},
    {"repeat_penalty", "1"},
    {"dry_multiplier", "0"},
    {"xtc_probability", "0"},
    {"no_repeat_ngram_size", "0"},
    {"top_n_sigma", "-1"},
    {"dynatemp_range", "0"},
    {"repetition_detection", NULL},
    // Other names for limits and stops.
    {"max_new_tokens", NULL},
    {"max_output_tokens", NULL},
    {"min_new_tokens", "0"},
    {"stop_sequences", NULL},
    {"n_predict", "-1"},
    // Other prompts.
    {"suffix", NULL},
    {"system", NULL},
    {"images", NULL},
    {"truncate_prompt_tokens", NULL},
    {"prompt_embeds", NULL},
    {"chat_template", NULL},
    {"documents", NULL},
    {"functions", NULL},
    {"function_call", "\"none\""},
    {"web_search_options", NULL},
    {"lora_path", NULL},
    {"kv_transfer_params", NULL},
    // Other answers.
    {"modalities", "[\"text\"]"},
    {"audio", NULL},
    {"reasoning_effort", "\"none\""},
    {"verbosity", "\"medium\""},
    {"prompt_logprobs", NULL},
    {"return_tokens_as_token_ids", NULL},
    {"no_stop_trim", NULL},
};

// These change nothing here. Kimi's template has no variables, and no token is ever added.
static const char *const HARMLESS[] = {
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prediction",
    "priority",
    "add_special_tokens",
    "chat_template_kwargs",
    "spaces_between_special_tokens",
};

static bool is_off(const json_t *value, const struct option *option) {
    json_t *off = option->off ? json_loads(option->off, JSON_DECODE_ANY, NULL) : NULL;
    bool same = json_is_number(off) && json_is_number(value)
                    ? json_number_value(off) == json_number_value(value)
                    : json_equal(off, value);
    bool empty = (json_is_false(value) && !json_is_true(off)) ||
                 (json_is_string(value) && json_string_length(value) == 0) ||
                 (json_is_array(value) && json_array_size(value) == 0);
    json_decref(off);
    return same || empty;
}

void parse_refuse_unsupported(struct fields *fields) {
    for (size_t i = 0; i < COUNT_OF(UNSUPPORTED) && fields_ok(fields); i++) {
        const struct option *option = &UNSUPPORTED[i];
        json_t *value = fields_get(fields, option->key);
        if (value && !is_off(value, option)) {
            error_set(&fields->error, STATUS_UNIMPLEMENTED, "%s is not supported; leave it out%s%s",
                      option->key, option->off ? ", or set it to " : "",
                      option->off ? option->off : "");
        }
    }
    for (size_t i = 0; i < COUNT_OF(HARMLESS); i++) {
        fields_get(fields, HARMLESS[i]);
    }
}
