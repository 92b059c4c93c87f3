// A sequence's tokens and keys. The prompt is shared with its siblings; the output is its own.
#include <assert.h>
#include <stdlib.h>

#include "common/alloc.h"
#include "worker/core/state.h"

struct run *run_create(struct scheduler *scheduler, const struct run_request *request) {
    struct run *run = alloc_array(1, sizeof *run);
    *run = (struct run){
        .request = *request,
        .serial = ++scheduler->last_serial,
        .first_id = request->sequences[0].id,
        .awaiting = request->await_resume,
    };
    struct run_request *own = &run->request;
    own->prompt = alloc_copy(request->prompt, request->prompt_tokens, sizeof *own->prompt);
    own->biases = alloc_copy(request->biases, request->bias_count, sizeof *own->biases);
    own->stop_tokens =
        alloc_copy(request->stop_tokens, request->stop_count, sizeof *own->stop_tokens);
    own->keep.name = request->keep.name == NULL ? NULL : alloc_string(request->keep.name);
    own->request_id = alloc_string(request->request_id == NULL ? "" : request->request_id);
    own->sequences = NULL;
    own->source.address = NULL;
    return run;
}

void run_release(struct run *run) {
    if (--run->users > 0) {
        return;
    }
    free((void *)run->request.prompt);
    free((void *)run->request.biases);
    free((void *)run->request.stop_tokens);
    free((void *)run->request.keep.name);
    free((void *)run->request.request_id);
    free(run);
}

struct seq *seq_create(struct run *run, const struct run_sequence *sequence,
                       const struct seq *sibling) {
    const struct run_request *request = &run->request;
    bool scores = request->score_prompt && sibling == NULL;
    struct seq *seq = alloc_array(1, sizeof *seq);
    *seq = (struct seq){
        .run = run,
        .id = sequence->id,
        .seed = sequence->seed,
        .token_count = request->prompt_tokens,
        .scored = scores ? 0 : request->prompt_tokens - 1,
        .key_capacity = request->prompt_tokens / PAGE_TOKENS + 1,
    };
    run->users++;
    if (sibling == NULL) {
        seq->page_keys = prefix_chain(&request->salt, request->prompt, request->prompt_tokens);
    } else {
        seq->page_keys = alloc_copy(sibling->page_keys, seq->key_capacity, sizeof *seq->page_keys);
    }
    for (int32_t i = 0; i < sequence->output_count; i++) {
        seq_append(seq, sequence->output[i]);
    }
    return seq;
}

void seq_destroy(struct seq *seq) {
    run_release(seq->run);
    free((void *)seq->source.address);
    free(seq->pull);
    free(seq->output);
    free(seq->page_keys);
    free(seq->pages);
    free(seq);
}

void seq_read(const struct seq *seq, int32_t position, int32_t count, int32_t *tokens) {
    assert(position >= 0 && position + count <= seq->token_count);
    const struct run_request *request = &seq->run->request;
    int32_t from_prompt = MAX(0, MIN(count, request->prompt_tokens - position));
    if (from_prompt > 0) {
        memcpy(tokens, request->prompt + position, from_prompt * sizeof *tokens);
    }
    if (count > from_prompt) {
        memcpy(tokens + from_prompt,
               seq->output + (position + from_prompt - request->prompt_tokens),
               (count - from_prompt) * sizeof *tokens);
    }
}

static struct prefix_key key_after(const struct seq *seq, int32_t pages, int32_t count) {
    int32_t tokens[PAGE_TOKENS];
    seq_read(seq, pages * PAGE_TOKENS, count, tokens);
    return prefix_extend(&seq->page_keys[pages], tokens, count);
}

struct prefix_key seq_key(const struct seq *seq, int32_t tokens) {
    return key_after(seq, tokens / PAGE_TOKENS, tokens % PAGE_TOKENS);
}

void seq_append(struct seq *seq, int32_t token) {
    size_t count = seq->token_count - seq->run->request.prompt_tokens;
    seq->output = alloc_reserve(seq->output, &seq->output_capacity, count + 1, sizeof *seq->output);
    seq->output[count] = token;
    seq->token_count++;
    if (seq->token_count % PAGE_TOKENS == 0) {
        int32_t pages = seq->token_count / PAGE_TOKENS;
        seq->page_keys =
            alloc_reserve(seq->page_keys, &seq->key_capacity, pages + 1, sizeof *seq->page_keys);
        seq->page_keys[pages] = key_after(seq, pages - 1, PAGE_TOKENS);
    }
}

void seq_set_source(struct seq *seq, struct run_source source) {
    free((void *)seq->source.address);
    seq->source = source;
    seq->source.address = source.tokens > 0 ? alloc_string(source.address) : NULL;
}

int32_t keys_common(const struct prefix_key *a, const struct prefix_key *b, int32_t most) {
    int32_t equal = -1;
    while (equal < most) {
        int32_t middle = equal + (most - equal + 1) / 2;
        if (prefix_equal(&a[middle], &b[middle])) {
            equal = middle;
        } else {
            most = middle - 1;
        }
    }
    return equal;
}

int32_t seq_common(const struct seq *a, const struct seq *b) {
    int32_t most = MIN(a->token_count, b->token_count);
    int32_t pages = keys_common(a->page_keys, b->page_keys, most / PAGE_TOKENS);
    if (pages < 0) {
        return 0;
    }
    int32_t start = pages * PAGE_TOKENS;
    int32_t count = MIN(most - start, PAGE_TOKENS);
    int32_t a_tokens[PAGE_TOKENS] = {0};
    int32_t b_tokens[PAGE_TOKENS] = {0};
    seq_read(a, start, count, a_tokens);
    seq_read(b, start, count, b_tokens);
    int32_t equal = 0;
    while (equal < count && a_tokens[equal] == b_tokens[equal]) {
        equal++;
    }
    return start + equal;
}

int32_t seq_limit(const struct scheduler *scheduler, const struct seq *seq) {
    const struct run_request *request = &seq->run->request;
    return request->prompt_tokens +
           MIN(request->max_tokens, scheduler->config.context_tokens - request->prompt_tokens);
}

// A sequence's last token is never consumed, so that whoever goes on has logits to draw from.
int32_t seq_last_position(const struct scheduler *scheduler, const struct seq *seq) {
    int32_t limit = seq_limit(scheduler, seq);
    if (seq->token_count >= limit) {
        return MAX(seq->token_count - 1, 1);
    }
    return seq->run->request.hold ? seq->token_count : limit - 1;
}

int32_t seq_reusable(const struct scheduler *scheduler, const struct seq *seq) {
    if (seq->scored < seq->run->request.prompt_tokens - 1) {
        return seq->scored;
    }
    bool draws = seq->token_count < seq_limit(scheduler, seq);
    return draws ? seq->token_count - 1 : seq_last_position(scheduler, seq);
}

void seq_report(const struct scheduler *scheduler, const struct seq *seq, struct report report) {
    if (seq->goal != GOAL_END) {
        report.to = (struct seq_name){seq->run->request.session, seq->id};
        report.request_id = seq->run->request.request_id;
        scheduler_report(scheduler, report);
    }
}
