// A worker's decisions, as a pure state machine: no clock, thread, device or socket. Tell it what
// happened, then call scheduler_advance. It answers through one callback, which must not call back.
#pragma once

#include "worker/core/actions.h"

#define SCHEDULER_NEVER INT64_MAX

enum {
    SCHEDULER_MAX_DEPTH = LIMIT_GROUP_RANKS + 1
};

struct tier_size {
    int32_t slots;
    int32_t pages;
};

struct scheduler_config {
    // The device needs 2 slots, and a page more than `context_tokens` take. The host needs none.
    struct tier_size sizes[TIER_COUNT];
    int32_t lanes;
    int32_t depth; // Steps in flight.
    // Above 1, steps go through a pipeline, which works on that many at once. A step cannot then
    // name a token that is still being drawn. Its duration is the time since the last one ended.
    int32_t stages;
    int32_t context_tokens;
    int32_t chunk_tokens;   // Prefill tokens in a step, beside one token for each other row.
    int32_t reserve_tokens; // Room for output that admission sets aside. The rest is taken later.

    int64_t step_ns;         // The time that prefill may add to a step.
    double token_ns;         // A first guess at a prompt token's time, with no attention.
    double attention_tokens; // The depth at which attention doubles that time.
    bool prefix_caching;
    int32_t checkpoint_tokens; // Between a long prompt's snapshots.

    int64_t transfer_ns; // For each phase of a pull. The get has the next two as well.
    int64_t transfer_slot_ns;
    int64_t transfer_page_ns;

    void (*act)(void *context, const struct action *action);
    void *context;
};

// The first `tokens` tokens' state, on the worker at `address` or in the file at that path.
struct run_source {
    const char *address;
    int32_t tokens; // 0 for none.
    bool file;
};

struct run_sequence {
    uint64_t id;
    uint64_t seed;
    const int32_t *output;
    int32_t output_count;
};

// See Run in proto/worker.proto. The caller has checked every value.
struct run_request {
    uint64_t session; // Not 0.
    const int32_t *prompt;
    int32_t prompt_tokens;
    const struct run_sequence *sequences;
    int32_t sequence_count;
    struct prefix_key salt;

    struct sampling sampling; // But for the seed and min_position.
    const struct token_bias *biases;
    int32_t bias_count;
    const int32_t *stop_tokens;
    int32_t stop_count;
    int32_t max_tokens;
    int32_t min_tokens;
    int32_t top_count;
    int32_t prompt_top_count;

    struct run_source source;
    bool await_resume;
    bool hold;
    bool score_prompt;
    bool begun;
    struct kept_name keep; // No name for none.
    int64_t keep_ns;
    uint64_t keep_stamp;
    const char *request_id;
};

struct scheduler_load {
    int32_t running;
    int32_t waiting;
    int32_t held;
    int32_t kept;
    int32_t jobs;               // Loans, copies and saves.
    struct tier_size used;      // On the device, evictable cache aside.
    struct tier_size host_used; // Cache included.
    int64_t backlog_tokens;
    int64_t backlog_ns;
    int64_t step_age_ns;
    uint64_t pauses;
};

struct scheduler;

struct scheduler *scheduler_create(const struct scheduler_config *config);

// Work in flight is forgotten, and no action follows.
void scheduler_destroy(struct scheduler *scheduler);

// Starts all the work that can start. Returns when to call again if nothing happens before.
int64_t scheduler_advance(struct scheduler *scheduler, int64_t now_ns);

struct scheduler_load scheduler_load(const struct scheduler *scheduler, int64_t now_ns);

// Recounts every reference to a slot or a page. False means a bug.
bool scheduler_audit(const struct scheduler *scheduler);

// ---- Coordinators' commands. Arguments are copied, and unknown names ignored. ----

void scheduler_run(struct scheduler *scheduler, const struct run_request *request);
void scheduler_resume(struct scheduler *scheduler, struct seq_name name, const int32_t *output,
                      int32_t output_count, struct run_source source);
void scheduler_prefetch(struct scheduler *scheduler, struct seq_name name,
                        struct run_source source);
// `reason` is NULL for a plain cancellation.
void scheduler_cancel(struct scheduler *scheduler, struct seq_name name,
                      const struct error *reason);
void scheduler_suspend(struct scheduler *scheduler, struct seq_name name);

// Reports the cached snapshots, the tombstones and the kept contexts to a new session.
void scheduler_attach(struct scheduler *scheduler, uint64_t session, int64_t now_ns);
void scheduler_detach(struct scheduler *scheduler, uint64_t session);

// Drops the contexts that they cover, for good. Returns whether there was one.
bool scheduler_bury(struct scheduler *scheduler, const struct tombstones *told);

// Both return false if there is no such context.
bool scheduler_drop(struct scheduler *scheduler, struct kept_name name);
bool scheduler_save(struct scheduler *scheduler, struct kept_name name);

// ---- Peers' requests ----

// Returns the loan's job. It is answered from scheduler_advance, as is a confirmation.
uint64_t scheduler_lend(struct scheduler *scheduler, const struct pin_request *pin, int64_t now_ns);
void scheduler_confirm_loan(struct scheduler *scheduler, uint64_t job);
void scheduler_end_loan(struct scheduler *scheduler, uint64_t job);

// ---- Completions. A NULL error is success. ----

void scheduler_step_done(struct scheduler *scheduler, const struct sample_result *results,
                         int64_t duration_ns, int64_t now_ns);
void scheduler_digested(struct scheduler *scheduler, uint64_t job, uint64_t digest);
void scheduler_copied(struct scheduler *scheduler, uint64_t job, bool whole);
void scheduler_saved(struct scheduler *scheduler, uint64_t job);
void scheduler_pinned(struct scheduler *scheduler, uint64_t job, const struct error *error,
                      int64_t now_ns);
// `transport` is a static string.
void scheduler_got(struct scheduler *scheduler, uint64_t job, uint64_t bytes, const char *transport,
                   const struct error *error, int64_t now_ns);
void scheduler_confirmed(struct scheduler *scheduler, uint64_t job, uint64_t digest,
                         const struct error *error);
