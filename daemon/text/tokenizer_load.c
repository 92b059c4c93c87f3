#include "daemon/text/tokenizer_state.h"

#include <stdlib.h>
#include <string.h>

#include "common/alloc.h"
#include "common/model_folder.h"
#include "daemon/text/file.h"
#include "daemon/text/json.h"
#include "daemon/text/template.h"

static const char *const CONTROL_TEXTS[CONTROL_COUNT] = {
    [CONTROL_BOS] = "[BOS]",
    [CONTROL_PAD] = "[PAD]",
    [CONTROL_EOS] = "[EOS]",
    [CONTROL_TURN_END] = "<|im_end|>",
    [CONTROL_TURN_MIDDLE] = "<|im_middle|>",
    [CONTROL_USER] = "<|im_user|>",
    [CONTROL_ASSISTANT] = "<|im_assistant|>",
    [CONTROL_SYSTEM] = "<|im_system|>",
    [CONTROL_CALLS_BEGIN] = "<|tool_calls_section_begin|>",
    [CONTROL_CALLS_END] = "<|tool_calls_section_end|>",
    [CONTROL_CALL_BEGIN] = "<|tool_call_begin|>",
    [CONTROL_CALL_ARGUMENTS] = "<|tool_call_argument_begin|>",
    [CONTROL_CALL_END] = "<|tool_call_end|>",
};

static enum status read_file(const char *path, struct text_buffer *content, struct error *error) {
    if (file_read(path, content, error) != STATUS_OK) {
        return error->status;
    }
    return model_folder_refuse_pointer(path, text_view(content).data, content->bytes, error);
}

static enum status load_vocabulary(struct tokenizer *tokenizer, const char *folder,
                                   struct error *error) {
    char *path = alloc_printf("%s/tiktoken.model", folder);
    struct text_buffer content = {0};
    enum status status = read_file(path, &content, error);
    if (status == STATUS_OK &&
        vocabulary_parse(text_view(&content), &tokenizer->vocabulary, error) != STATUS_OK) {
        status = error_prefix(error, "%s", path);
    }
    text_release(&content);
    free(path);
    return status;
}

static enum status name_added_token(struct tokenizer *tokenizer, const char *key,
                                    const json_t *entry, struct error *error) {
    char *end = NULL;
    long id = strtol(key, &end, 10);
    struct text_span text = json_text(json_object_get(entry, "content"));
    if (end == key || *end != '\0' || text.bytes == 0 || strlen(text.data) != text.bytes) {
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "tokenizer_config.json: added_tokens_decoder[\"%.40s\"] should be a "
                         "token id with its content",
                         key);
    }
    if (id < tokenizer->vocabulary.count || id >= tokenizer_size(tokenizer)) {
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "tokenizer_config.json adds token %ld, but tiktoken.model has %d tokens "
                         "and config.json's vocab_size is %d; the files are from different "
                         "checkpoints",
                         id, tokenizer->vocabulary.count, tokenizer_size(tokenizer));
    }
    struct added_token *added = &tokenizer->added[id - tokenizer->vocabulary.count];
    free(added->text);
    added->text = alloc_string(text.data);
    added->special = !json_is_false(json_object_get(entry, "special"));
    return STATUS_OK;
}

static enum status load_added_tokens(struct tokenizer *tokenizer, const json_t *config,
                                     const json_t *settings, struct error *error) {
    int32_t count = tokenizer->vocabulary.count;
    int64_t size = 0;
    if (!json_whole_number(json_object_get(config, "vocab_size"), count + 1, VOCABULARY_MAX_TOKENS,
                           &size)) {
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "config.json: vocab_size should be more than the %d tokens of "
                         "tiktoken.model, and at most %d",
                         count, VOCABULARY_MAX_TOKENS);
    }
    tokenizer->added_count = size - count;
    tokenizer->added = alloc_array(tokenizer->added_count, sizeof *tokenizer->added);
    json_t *entries = json_object_get(settings, "added_tokens_decoder");
    if (json_object_size(entries) == 0) {
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "tokenizer_config.json has no added_tokens_decoder");
    }
    const char *key;
    json_t *entry;
    json_object_foreach(entries, key, entry) {
        if (name_added_token(tokenizer, key, entry, error) != STATUS_OK) {
            return error->status;
        }
    }
    // Nothing else shows that the vocabulary was cut at the end of a line.
    if (!tokenizer->added[0].text) {
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "tiktoken.model ends after %d tokens, but tokenizer_config.json's added "
                         "tokens do not begin there; it is cut or from another checkpoint",
                         count);
    }
    return STATUS_OK;
}

static int compare_added(const void *left, const void *right) {
    return strcmp(((const struct added_token *)left)->text,
                  ((const struct added_token *)right)->text);
}

static enum status index_added_tokens(struct tokenizer *tokenizer, struct error *error) {
    size_t count = tokenizer->added_count;
    for (size_t i = 0; i < count; i++) {
        struct added_token *added = &tokenizer->added[i];
        added->id = tokenizer->vocabulary.count + (int32_t)i;
        if (!added->text) {
            added->text = alloc_printf("<|reserved_token_%d|>", added->id);
            added->special = true;
        }
        added->bytes = strlen(added->text);
        tokenizer->begins_added[(uint8_t)added->text[0]] = true;
    }
    struct added_token *sorted = alloc_copy(tokenizer->added, count, sizeof *sorted);
    qsort(sorted, count, sizeof *sorted, compare_added);
    tokenizer->sorted = sorted;
    for (size_t i = 1; i < count; i++) {
        if (strncmp(sorted[i - 1].text, sorted[i].text, sorted[i - 1].bytes) == 0) {
            return error_set(error, STATUS_INVALID_ARGUMENT,
                             "tokenizer_config.json: token %d begins with the text of token %d",
                             sorted[i].id, sorted[i - 1].id);
        }
    }
    for (size_t control = 0; control < CONTROL_COUNT; control++) {
        struct text_span text = text_of(CONTROL_TEXTS[control]);
        const struct added_token *added = tokenizer_find_added(tokenizer, text);
        tokenizer->controls[control] = added && added->bytes == text.bytes ? added->id : -1;
    }
    return STATUS_OK;
}

static void add_end_token(struct tokenizer *tokenizer, int32_t id) {
    bool wanted = id >= 0;
    for (size_t i = 0; i < tokenizer->end_tokens.count; i++) {
        wanted &= tokenizer->end_tokens.ids[i] != id;
    }
    if (wanted) {
        token_list_push(&tokenizer->end_tokens, id);
    }
}

static enum status read_end_tokens(struct tokenizer *tokenizer, const json_t *config,
                                   const char *file, struct error *error) {
    json_t *ids = json_given(config, "eos_token_id");
    size_t count = json_is_array(ids) ? json_array_size(ids) : ids != NULL;
    for (size_t i = 0; i < count; i++) {
        int64_t id = 0;
        if (!json_whole_number(json_is_array(ids) ? json_array_get(ids, i) : ids, 0,
                               tokenizer_size(tokenizer) - 1, &id)) {
            return error_set(error, STATUS_INVALID_ARGUMENT,
                             "%s: eos_token_id should be token ids below %d", file,
                             tokenizer_size(tokenizer));
        }
        add_end_token(tokenizer, (int32_t)id);
    }
    return STATUS_OK;
}

static enum status load_end_tokens(struct tokenizer *tokenizer, const char *folder,
                                   const json_t *config, struct error *error) {
    if (read_end_tokens(tokenizer, config, "config.json", error) != STATUS_OK) {
        return error->status;
    }
    add_end_token(tokenizer, tokenizer->controls[CONTROL_TURN_END]);
    add_end_token(tokenizer, tokenizer->controls[CONTROL_EOS]);
    json_t *generation = NULL;
    enum status status =
        model_folder_read_json(folder, "generation_config.json", &generation, error);
    if (status != STATUS_OK) {
        return status == STATUS_NOT_FOUND ? STATUS_OK : status;
    }
    status = read_end_tokens(tokenizer, generation, "generation_config.json", error);
    json_decref(generation);
    return status;
}

// The setting is one template, or a list of named ones.
static struct text_span template_in_settings(const json_t *settings) {
    json_t *setting = json_object_get(settings, "chat_template");
    for (size_t i = 0; i < json_array_size(setting); i++) {
        json_t *named = json_array_get(setting, i);
        if (text_is(json_text(json_object_get(named, "name")), "default")) {
            return json_text(json_object_get(named, "template"));
        }
    }
    return json_text(setting);
}

static void judge_chat(struct tokenizer *tokenizer, struct text_span source, const char *origin) {
    struct error *refusal = &tokenizer->chat_refusal;
    if (!template_is_known(source)) {
        error_set(refusal, STATUS_FAILED_PRECONDITION,
                  "chat is unavailable: %s; format the prompt yourself and send it as a completion",
                  origin);
        return;
    }
    for (size_t control = CONTROL_TURN_END; control < CONTROL_COUNT; control++) {
        if (tokenizer->controls[control] < 0) {
            error_set(refusal, STATUS_FAILED_PRECONDITION,
                      "chat is unavailable: tokenizer_config.json has no token %s",
                      CONTROL_TEXTS[control]);
            return;
        }
    }
}

// As in transformers, the file wins over the setting.
static enum status load_template(struct tokenizer *tokenizer, const char *folder,
                                 const json_t *settings, struct error *error) {
    char *path = alloc_printf("%s/chat_template.jinja", folder);
    struct text_buffer content = {0};
    enum status status = read_file(path, &content, error);
    if (status == STATUS_OK) {
        judge_chat(tokenizer, text_view(&content),
                   "chat_template.jinja is not Kimi Linear's template, the only one that deltad "
                   "renders");
    } else if (status == STATUS_NOT_FOUND) {
        struct text_span source = template_in_settings(settings);
        judge_chat(tokenizer, source,
                   source.bytes == 0 ? "the checkpoint has no chat_template.jinja"
                                     : "the chat_template in tokenizer_config.json is not Kimi "
                                       "Linear's, the only one that deltad renders");
        status = STATUS_OK;
    }
    text_release(&content);
    free(path);
    return status;
}

enum status tokenizer_load(const char *model_dir, struct tokenizer **tokenizer,
                           struct error *error) {
    struct tokenizer *loaded = alloc_array(1, sizeof *loaded);
    json_t *config = NULL;
    json_t *settings = NULL;
    bool failed = model_folder_read_json(model_dir, "config.json", &config, error) ||
                  model_folder_read_json(model_dir, "tokenizer_config.json", &settings, error) ||
                  load_vocabulary(loaded, model_dir, error) ||
                  load_added_tokens(loaded, config, settings, error) ||
                  index_added_tokens(loaded, error) ||
                  load_end_tokens(loaded, model_dir, config, error) ||
                  load_template(loaded, model_dir, settings, error);
    json_decref(settings);
    json_decref(config);
    if (failed) {
        tokenizer_free(loaded);
        return error->status;
    }
    *tokenizer = loaded;
    return STATUS_OK;
}

void tokenizer_free(struct tokenizer *tokenizer) {
    if (!tokenizer) {
        return;
    }
    for (size_t i = 0; i < tokenizer->added_count; i++) {
        free(tokenizer->added[i].text);
    }
    free(tokenizer->added);
    free(tokenizer->sorted);
    token_list_release(&tokenizer->end_tokens);
    vocabulary_release(&tokenizer->vocabulary);
    free(tokenizer);
}
