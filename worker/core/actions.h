// What the scheduler asks of the world around it.
#pragma once

#include "common/prefix.h"
#include "common/status.h"
#include "common/tombstones.h"
#include "worker/exec/plan.h"

// A sequence, as the coordinator that sent it knows it.
struct seq_name {
    uint64_t session;
    uint64_t id;
};

struct kept_name {
    struct prefix_key owner;
    const char *name;
};

enum tier {
    TIER_DEVICE,
    TIER_HOST,
    TIER_COUNT,
};

// Some of a sequence's state: its slot, then its tokens' lines from `first_page` on.
struct place {
    enum tier tier;
    int32_t slot;         // NO_SLOT for pages alone.
    const int32_t *pages; // From page 0.
    int32_t first_page;
    int32_t tokens;
};

enum seq_finish {
    SEQ_UNFINISHED,
    SEQ_STOPPED,
    SEQ_LENGTH,
};

struct transfer_report {
    enum status status;
    uint64_t bytes;
    int64_t duration_ns;
    const char *transport;
    bool prefetch;
};

struct cached_report {
    int32_t tokens;
    struct prefix_key page_key;
    struct prefix_key key;
};

struct kept_report {
    struct kept_name name;
    const int32_t *tokens;
    int32_t token_count;
    struct prefix_key salt;
    int32_t snapshot_tokens;
    int64_t remaining_ns; // 0 is for ever.
    uint64_t stamp;
};

// These mirror the events of proto/worker.proto.
enum report_kind {
    REPORT_BOOKED,
    REPORT_STARTED,
    REPORT_PROGRESS,
    REPORT_SCORES,
    REPORT_TOKEN,
    REPORT_HELD,
    REPORT_TRANSFERRED,
    REPORT_ENDED,
    REPORT_CACHED,
    REPORT_EVICTED,
    REPORT_KEPT,
    REPORT_DROPPED,
    REPORT_DISPLACED,
    REPORT_BURIED,
};

struct report {
    enum report_kind kind;
    struct seq_name to; // Session 0 stands for all of them.
    const char *request_id;
    int32_t tokens;     // Reused, consumed or held; for scores, the first one's position.
    int64_t prefill_ns; // With a first token, and when held.
    const struct sample_result *results;
    int32_t result_count;
    int32_t top_count;
    enum seq_finish finish;
    const struct error *error; // Why a sequence ended unfinished.
    const struct transfer_report *transfer;
    const struct cached_report *cached;
    const struct kept_report *kept;
    const struct tombstones *tombstones;
};

struct pin_request {
    struct prefix_key key;
    int32_t tokens;
    int32_t first_page;
    bool pages_only;
};

// Each action that starts work names the one call that must answer it. `job` ties the two.
enum action_kind {
    ACTION_REPORT,
    ACTION_LAUNCH, // scheduler_step_done, in order. The receiver owns `plan`: see plan_free.
    ACTION_DIGEST, // Of `place`: scheduler_digested.
    ACTION_COPY,   // From `from` to `place`: scheduler_copied.
    ACTION_SAVE,   // `place` and `kept` to a file: scheduler_saved.

    // The receiver's side of a pull. After ACTION_CLOSE only a get and a digest are still answered.
    ACTION_PIN,     // At `address`: scheduler_pinned.
    ACTION_GET,     // What was pinned, into `place`: scheduler_got.
    ACTION_READ,    // The file at `address`, into `place`: scheduler_got.
    ACTION_CONFIRM, // scheduler_confirmed.
    ACTION_CLOSE,   // Ends the call to the source, and starts no further get.

    // The source's side. Either of the last two ends the loan.
    ACTION_OFFER, // Send the manifest of `place`.
    ACTION_VOUCH, // Send the confirmation, with `digest`.
    ACTION_REFUSE,
};

// Pointers, other than `plan`, are valid only until the callback returns.
struct action {
    enum action_kind kind;
    uint64_t job;
    const struct report *report;
    struct plan *plan;
    struct place place;
    struct place from;
    const char *address;
    struct pin_request pin;
    const struct kept_report *kept;
    uint64_t digest;
    const struct error *error;
};

// From any thread.
void plan_free(struct plan *plan);
