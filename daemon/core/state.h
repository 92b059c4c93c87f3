// The core's insides, shared by its files.
#pragma once

#include <sys/queue.h>

#include "common/id_map.h"
#include "daemon/core/coordinator.h"

enum {
    MOST_LOST_WORKERS = 3 // In a row, with no token between: the request may be what kills them.
};

// One sequence on one worker.
struct leg {
    uint64_t id;
    struct member *member;
    struct choice *choice;
    LIST_ENTRY(leg) link;
    int32_t backlog_tokens; // Still to prefill, as far as we know.
    bool started;
    bool produced;
    bool suspended;
};

struct member {
    uint64_t id;
    char *address;
    struct member_view view;
    int64_t silent_ns;
    bool settled; // It has told us all that it had when it joined.
    bool crowded; // It had no room for a context, and has dropped none since.
    bool told_alone;
    uint64_t last_turn; // When it was last chosen, to break ties.

    // Its reports lag behind our orders, so we count our own share and add the rest from them.
    LIST_HEAD(, leg) legs;
    int32_t leg_count;
    int64_t backlog_tokens;
    int32_t foreign_sequences;
    int64_t foreign_backlog_tokens;

    LIST_HEAD(, holding) holdings;
    int32_t cached_tokens; // The answer of the last cache_index_match.
};

enum stage {
    STAGE_WAITING,
    STAGE_BOOKING,  // The runner is reserving room.
    STAGE_FILLING,  // The source is reading the prompt.
    STAGE_STARTING, // The runner may go ahead, and is queueing or pulling.
    STAGE_RUNNING,
    STAGE_MOVE_BOOKING, // The source still generates, while the runner reserves room.
    STAGE_MOVE_HOLDING, // The source has been told to stop.
    STAGE_DONE,
};

// Choices that are placed together share one prefill. Their lead goes through the stages above,
// and the others stay in STAGE_STARTING.
struct choice {
    struct job *job;
    struct choice *lead; // Itself, once it has started.
    enum stage stage;
    struct leg *runner; // The sequence that is meant to finish it.
    struct leg *source; // The sequence whose state the runner takes over.
    bool source_draws;
    bool moving;
    int32_t prefetched_tokens;

    int32_t *output;
    size_t output_capacity;
    int32_t output_tokens;
    int32_t booked_output_tokens; // How many of them the runner has been given.

    int32_t setbacks;
    int32_t failed_pulls; // This and the next count from the last token.
    int32_t lost_workers;
    uint64_t lost_groups[MOST_LOST_WORKERS]; // Of each of them.
};

struct job {
    uint64_t id; // 0 for the core's own jobs, which keep contexts alive.
    struct job_spec spec;
    struct choice *choices;
    int32_t unfinished;
    int32_t scored_tokens;
    bool failed;
    LIST_ENTRY(job) link;

    bool queued; // Some choice is waiting.
    TAILQ_ENTRY(job) queue_link;
    int64_t stranded_ns; // How long no worker could have run it.

    int64_t arrival_ns;
    int64_t started_ns; // This and the next are -1 until then.
    int64_t first_token_ns;
    struct job_report report;
};

struct context {
    struct context_view view; // First, so that a view leads back here.
    TAILQ_ENTRY(context) link;
    uint64_t key; // This and the next are what tombstones go by.
    uint64_t stamp;
    struct member **holders;
    size_t holder_count;
    bool made;          // Some worker has held it.
    struct job *keeper; // The job that is putting it on a worker.
    int32_t failures;
    int64_t retry_ns;
};

struct cache_index {
    struct id_map lengths;  // By page key: which lengths are cached within the next page.
    struct id_map holdings; // By key: who has it.
};

struct coordinator {
    struct coordinator_options options;
    int64_t now_ns;
    int64_t ticked_ns;
    bool worker_expected;

    struct member **members;
    size_t member_count;
    struct id_map members_by_id;
    struct member_hello model;
    uint64_t turn;
    struct cache_index cache;

    LIST_HEAD(, job) jobs;
    struct id_map jobs_by_id;
    TAILQ_HEAD(, job) queue;
    int64_t prompt_tokens;
    struct id_map legs;
    uint64_t last_leg_id;
    TAILQ_HEAD(, context) contexts;
    struct tombstones tombstones;
    uint64_t migrations;
    uint64_t recoveries;

    struct action *actions;
    size_t action_count;
    size_t action_capacity;
    size_t actions_taken;
    void **garbage; // What actions may point to. It is freed once all have been taken.
    size_t garbage_count;
    size_t garbage_capacity;
};

// actions.c
void actions_push(struct coordinator *core, struct action action);
void actions_order(struct coordinator *core, const struct member *member, struct order order);
void actions_discard(struct coordinator *core, const void *memory);
const void *actions_copy(struct coordinator *core, const void *items, size_t count,
                         size_t item_bytes);

// cache_index.c
void cache_index_add(struct cache_index *index, struct member *member,
                     const struct cache_entry *entry);
void cache_index_remove(struct cache_index *index, struct member *member,
                        const struct cache_entry *entry);
void cache_index_forget(struct cache_index *index, struct member *member);
// Raises each holder's cached_tokens to its longest snapshot of at most `most_tokens`.
void cache_index_match(const struct cache_index *index, const struct job_spec *spec,
                       int32_t most_tokens);

// fleet.c
void fleet_hear_load(struct coordinator *core, struct member *member,
                     const struct member_load *load);
void fleet_tick(struct coordinator *core, int64_t elapsed_ns);
bool fleet_in_service(const struct coordinator *core);

// jobs.c
struct job *job_create(struct coordinator *core, uint64_t id, const struct job_spec *spec);
void job_destroy(struct coordinator *core, struct job *job);
void job_fail(struct coordinator *core, struct job *job, const struct error *cause);
bool job_is_scoring(const struct job *job);
bool job_keeps(const struct job_spec *spec);
// Whether its client has any of the answer.
bool job_has_begun(const struct job *job);
void job_update_queue(struct coordinator *core, struct job *job);
void choice_end(struct coordinator *core, struct choice *choice);
// Back to the queue, with the choices that it was placed with and that have not started.
void choice_withdraw(struct coordinator *core, struct choice *choice);

// legs.c
struct leg *leg_create(struct coordinator *core, struct member *member, struct choice *choice);
void leg_set_backlog(struct leg *leg, int32_t tokens);
// The sequence, with its choice's output from `first_token` on, for an order.
struct order_sequence leg_describe(struct coordinator *core, const struct leg *leg,
                                   int32_t first_token);
void leg_order(struct coordinator *core, const struct leg *leg, enum order_kind kind,
               int32_t first_token, struct order_source source);
// Cancels and frees `*leg`, if there is one.
void leg_drop(struct coordinator *core, struct leg **leg);

// placement.c
void placement_run(struct coordinator *core);
void placement_tick(struct coordinator *core, int64_t elapsed_ns);
void placement_fill(struct coordinator *core, struct choice *lead);

// sequences.c
void sequence_hear(struct coordinator *core, struct leg *leg, const struct news *news);
void sequence_resume(struct coordinator *core, struct choice *choice, struct order_source source);
void sequence_lose(struct coordinator *core, struct leg *leg);

// deletions.c
void deletions_add(struct coordinator *core, uint64_t key, uint64_t stamp);
void deletions_hear(struct coordinator *core, const struct member *member,
                    const struct tombstones *told);
void deletions_tell(struct coordinator *core, const struct member *newcomer);

// contexts.c
void contexts_begin(struct coordinator *core, struct job *keeper);
void contexts_end_keeper(struct coordinator *core, const struct job *keeper);
void contexts_hear(struct coordinator *core, struct member *member, const struct news *news);
void contexts_bury(struct coordinator *core, const struct tombstones *list);
void contexts_retry(struct coordinator *core);
void contexts_lose(struct coordinator *core, const struct member *member);
void contexts_tick(struct coordinator *core);
void contexts_release(struct coordinator *core);
