// The routes that have a file of their own.
#pragma once

#include "daemon/http/task.h"

void route_completions(const struct visit *visit);
void route_chat_completions(const struct visit *visit);
void route_tokenize(const struct visit *visit);
void route_detokenize(const struct visit *visit);
void route_tokenizer_info(const struct visit *visit);
void route_create_context(const struct visit *visit);
void route_list_contexts(const struct visit *visit);
void route_save_context(const struct visit *visit);
void route_restore_context(const struct visit *visit);
void route_unload_context(const struct visit *visit);
void route_delete_context(const struct visit *visit);

// 200, with a body that is taken over.
void route_reply_json(struct exchange *exchange, struct text_buffer *body);
