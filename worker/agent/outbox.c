#include "worker/agent/outbox.h"

#include <stdlib.h>

#include "common/alloc.h"
#include "common/arith.h"
#include "common/clock.h"

void outbox_add(struct outbox *outbox, Deltad__Worker__Event event) {
    size_t bytes = deltad__worker__event__get_packed_size(&event);
    uint8_t *packed = alloc_resize(NULL, bytes, 1);
    deltad__worker__event__pack(&event, packed);
    outbox->events =
        alloc_reserve(outbox->events, &outbox->capacity, outbox->count + 1, sizeof *outbox->events);
    outbox->events[outbox->count++] = (ProtobufCBinaryData){bytes, packed};
    outbox->bytes += bytes;
}

void outbox_clear(struct outbox *outbox) {
    for (size_t i = 0; i < outbox->count; i++) {
        free(outbox->events[i].data);
    }
    free(outbox->events);
    *outbox = (struct outbox){0};
}

static ProtobufCBinaryData key_bytes(const struct prefix_key *key) {
    return (ProtobufCBinaryData){sizeof key->bytes, (uint8_t *)key->bytes};
}

static Deltad__Worker__Token encode_token(const struct sample_result *result, int32_t top_count) {
    Deltad__Worker__Token token = DELTAD__WORKER__TOKEN__INIT;
    token.token = result->token;
    token.logprob = result->logprob;
    token.n_top_tokens = top_count;
    token.top_tokens = (int32_t *)result->top_tokens;
    token.n_top_logprobs = top_count;
    token.top_logprobs = (float *)result->top_logprobs;
    return token;
}

static void add_token(struct outbox *outbox, const struct report *report) {
    Deltad__Worker__Token token = encode_token(report->results, report->top_count);
    token.prefill_ns = report->prefill_ns;
    OUTBOX_ADD(outbox, report->to.id, TOKEN, token, &token);
}

static void add_scores(struct outbox *outbox, const struct report *report) {
    Deltad__Worker__Scores scores = DELTAD__WORKER__SCORES__INIT;
    Deltad__Worker__Token *tokens = alloc_array(report->result_count, sizeof *tokens);
    scores.position = report->tokens;
    scores.n_tokens = report->result_count;
    scores.tokens = alloc_array(report->result_count, sizeof(Deltad__Worker__Token *));
    for (int32_t i = 0; i < report->result_count; i++) {
        tokens[i] = encode_token(&report->results[i], report->top_count);
        scores.tokens[i] = &tokens[i];
    }
    OUTBOX_ADD(outbox, report->to.id, SCORES, scores, &scores);
    free(scores.tokens);
    free(tokens);
}

static void add_started(struct outbox *outbox, const struct report *report) {
    Deltad__Worker__Started started = DELTAD__WORKER__STARTED__INIT;
    started.reused_tokens = report->tokens;
    OUTBOX_ADD(outbox, report->to.id, STARTED, started, &started);
}

static void add_progress(struct outbox *outbox, const struct report *report) {
    Deltad__Worker__Progress progress = DELTAD__WORKER__PROGRESS__INIT;
    progress.consumed_tokens = report->tokens;
    OUTBOX_ADD(outbox, report->to.id, PROGRESS, progress, &progress);
}

static void add_held(struct outbox *outbox, const struct report *report) {
    Deltad__Worker__Held held = DELTAD__WORKER__HELD__INIT;
    held.tokens = report->tokens;
    held.prefill_ns = report->prefill_ns;
    OUTBOX_ADD(outbox, report->to.id, HELD, held, &held);
}

static void add_transferred(struct outbox *outbox, const struct report *report) {
    const struct transfer_report *transfer = report->transfer;
    Deltad__Worker__Transferred transferred = DELTAD__WORKER__TRANSFERRED__INIT;
    transferred.status = transfer->status;
    transferred.bytes = transfer->bytes;
    transferred.duration_ns = transfer->duration_ns;
    transferred.transport = (char *)transfer->transport;
    transferred.prefetch = transfer->prefetch;
    OUTBOX_ADD(outbox, report->to.id, TRANSFERRED, transferred, &transferred);
}

static void add_ended(struct outbox *outbox, const struct report *report) {
    static const Deltad__Worker__Finish finishes[] = {
        [SEQ_UNFINISHED] = DELTAD__WORKER__FINISH__FINISH_NONE,
        [SEQ_STOPPED] = DELTAD__WORKER__FINISH__FINISH_STOP,
        [SEQ_LENGTH] = DELTAD__WORKER__FINISH__FINISH_LENGTH,
    };
    Deltad__Worker__Ended ended = DELTAD__WORKER__ENDED__INIT;
    ended.finish = finishes[report->finish];
    if (report->error != NULL) {
        ended.status = report->error->status;
        ended.message = (char *)report->error->message;
    }
    OUTBOX_ADD(outbox, report->to.id, ENDED, ended, &ended);
}

static void add_cached(struct outbox *outbox, const struct report *report) {
    Deltad__Worker__Cached cached = DELTAD__WORKER__CACHED__INIT;
    cached.tokens = report->cached->tokens;
    cached.page_key = key_bytes(&report->cached->page_key);
    cached.key = key_bytes(&report->cached->key);
    if (report->kind == REPORT_CACHED) {
        OUTBOX_ADD(outbox, 0, CACHED, cached, &cached);
    } else {
        OUTBOX_ADD(outbox, 0, EVICTED, evicted, &cached);
    }
}

static void add_kept(struct outbox *outbox, const struct report *report,
                     const Deltad__Worker__Hello *hello) {
    const struct kept_report *given = report->kept;
    Deltad__Worker__ContextName name = DELTAD__WORKER__CONTEXT_NAME__INIT;
    name.owner = key_bytes(&given->name.owner);
    name.name = (char *)given->name.name;
    if (report->kind == REPORT_DROPPED) {
        OUTBOX_ADD(outbox, 0, CONTEXT_DROPPED, context_dropped, &name);
        return;
    }
    if (report->kind == REPORT_DISPLACED) {
        OUTBOX_ADD(outbox, 0, CONTEXT_DISPLACED, context_displaced, &name);
        return;
    }
    Deltad__Worker__ContextKept kept = DELTAD__WORKER__CONTEXT_KEPT__INIT;
    kept.context = &name;
    kept.n_tokens = given->token_count;
    kept.tokens = (int32_t *)given->tokens;
    kept.salt = key_bytes(&given->salt);
    kept.remaining_ms = CEIL_DIV(given->remaining_ns, NS_PER_MS);
    kept.stamp = given->stamp;
    kept.bytes = hello->slot_bytes + hello->page_bytes / PAGE_TOKENS * given->snapshot_tokens;
    OUTBOX_ADD(outbox, 0, CONTEXT_KEPT, context_kept, &kept);
}

static void add_buried(struct outbox *outbox, const struct tombstones *list) {
    Deltad__Worker__Tombstones buried = DELTAD__WORKER__TOMBSTONES__INIT;
    buried.n_keys = list->count;
    buried.keys = list->keys;
    buried.n_stamps = list->count;
    buried.stamps = list->stamps;
    OUTBOX_ADD(outbox, 0, BURIED, buried, &buried);
}

void outbox_add_report(struct outbox *outbox, const struct report *report,
                       const Deltad__Worker__Hello *hello) {
    Deltad__Worker__Booked booked = DELTAD__WORKER__BOOKED__INIT;
    switch (report->kind) {
    case REPORT_BOOKED:
        OUTBOX_ADD(outbox, report->to.id, BOOKED, booked, &booked);
        break;
    case REPORT_STARTED:
        add_started(outbox, report);
        break;
    case REPORT_PROGRESS:
        add_progress(outbox, report);
        break;
    case REPORT_SCORES:
        add_scores(outbox, report);
        break;
    case REPORT_TOKEN:
        add_token(outbox, report);
        break;
    case REPORT_HELD:
        add_held(outbox, report);
        break;
    case REPORT_TRANSFERRED:
        add_transferred(outbox, report);
        break;
    case REPORT_ENDED:
        add_ended(outbox, report);
        break;
    case REPORT_CACHED:
    case REPORT_EVICTED:
        add_cached(outbox, report);
        break;
    case REPORT_KEPT:
    case REPORT_DROPPED:
    case REPORT_DISPLACED:
        add_kept(outbox, report, hello);
        break;
    case REPORT_BURIED:
        add_buried(outbox, report->tombstones);
        break;
    }
}
