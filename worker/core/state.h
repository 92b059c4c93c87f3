// The scheduler's own data, and what its files call in each other.
#pragma once

#include <sys/queue.h>

#include "common/arith.h"
#include "worker/core/pace.h"
#include "worker/core/pool.h"
#include "worker/core/scheduler.h"

_Static_assert((int)PREFIX_PAGE_TOKENS == (int)PAGE_TOKENS, "keys name whole pages");

enum {
    CACHE_LEAST_TOKENS = 32,              // A shorter prefix is not worth a slot.
    SHARE_LEAST_TOKENS = 2 * PAGE_TOKENS, // Nor is a smaller gain worth a wait or an extra step.
    SHORT_TAIL_TOKENS = 2,                // So few tokens run quicker as decode steps.
};

static inline int32_t pages_for(int32_t tokens) {
    return CEIL_DIV(tokens, PAGE_TOKENS);
}

enum replica_state {
    REPLICA_ABSENT,
    REPLICA_FILLING, // Or spoilt. It goes with its last user, unless it is ready by then.
    REPLICA_READY,
};

// A snapshot's memory in one tier. It is evictable while it has no users.
struct replica {
    struct snapshot *snapshot;
    enum tier tier;
    enum replica_state state;
    bool offloaded;
    int32_t users;
    int32_t slot;
    int32_t *pages; // The sequence that it came from may still append to the last one.
};

// The state after some tokens. It never changes, and no two have the same key.
struct snapshot {
    TAILQ_ENTRY(snapshot) link;
    int32_t tokens;
    struct prefix_key key;
    struct prefix_key *page_keys;
    int32_t tail[PAGE_TOKENS]; // The tokens after its whole pages.
    uint64_t run;              // With prefix caching off, the one run that may use it.
    int32_t contexts;          // The kept ones that it serves.
    double rank;
    bool announced;
    struct replica replicas[TIER_COUNT];
};

// What the sequences of one request share. It owns all that `request` points to.
struct run {
    struct run_request request;
    uint64_t serial;
    uint64_t first_id;
    int32_t users;
    bool awaiting; // Its Resume has yet to come.
};

enum stage {
    STAGE_WAITING,   // Holds nothing.
    STAGE_RECEIVING, // Has its memory, and awaits Resume or a pull.
    STAGE_RUNNING,
    STAGE_HELD, // Has only `base`.
};

// Where a sequence goes once no step or get touches its memory.
enum goal {
    GOAL_RUN,
    GOAL_WAIT,
    GOAL_HOLD,
    GOAL_END, // Its end has been reported.
};

enum lane_state {
    LANE_STALE,
    LANE_PROBING, // Good only for draws that are thrown away.
    LANE_READY,
};

struct seq {
    TAILQ_ENTRY(seq) link;
    struct run *run;
    uint64_t id;
    uint64_t seed;
    enum stage stage;
    enum goal goal;
    bool booked;
    bool started;
    bool emitted;
    bool spoilt; // Its logits were not finite.

    int32_t *output;
    size_t output_capacity;
    int32_t token_count; // The prompt's and the output's.
    int32_t scored;      // The last prompt position whose log-probability has been reported.
    struct prefix_key *page_keys;
    size_t key_capacity;

    struct run_source source; // Owns the address.
    struct pull *pull;
    int32_t filled_pages; // While receiving: those that are shared or have come.

    int32_t lane;
    enum lane_state lane_state;
    int32_t slot;
    int32_t *pages;
    size_t page_capacity;
    int32_t page_count;
    struct replica *base; // If set, the state is there and not yet in `slot`.
    bool forking;         // The base's last page is still to be copied.

    int32_t position;  // Tokens in the steps launched.
    int32_t consumed;  // Tokens in the steps finished.
    int32_t rows;      // In flight.
    int32_t draws;     // In flight.
    bool after_chunk;  // Its last row was a prefill chunk.
    int32_t diverges;  // Where its prompt parts from a cached one.
    int32_t wanted_at; // Where a waiting sequence would fork from it.

    int64_t started_ns;
    int64_t served_ns;
};

struct step_row {
    struct seq *seq;
    int32_t count;
    int32_t scored_count;
    bool draws; // Otherwise its draw only shows that the state is finite.
    struct replica *reads;
    struct replica *makes;
};

struct step {
    struct step_row *rows;
    int32_t row_count;
    double work;
    int64_t launched_ns;
};

// A copy between tiers, or a save, which has no `to`.
struct copy {
    TAILQ_ENTRY(copy) link;
    uint64_t job;
    struct replica *from;
    struct replica *to;
};

struct loan {
    TAILQ_ENTRY(loan) link;
    uint64_t job;
    struct pin_request pin;
    int64_t deadline_ns;
    bool offered;
    bool digested;
    bool asked;
    uint64_t digest;
    struct replica *replica;
    int32_t *pages; // Held in place of a replica, for a prefetch.
};

struct kept {
    TAILQ_ENTRY(kept) link;
    struct run *run; // For its name, tokens and salt.
    struct replica *replica;
    int64_t expires_ns;
};

struct tier_pools {
    struct pool slots;
    struct pool pages;
};

TAILQ_HEAD(seq_list, seq);

struct scheduler {
    struct scheduler_config config;
    int64_t now_ns;
    uint64_t last_serial;
    struct pool lanes;
    struct tier_pools tiers[TIER_COUNT];
    struct seq_list seqs;             // Oldest first.
    TAILQ_HEAD(, snapshot) snapshots; // By rank: the next to be evicted is first.
    TAILQ_HEAD(, copy) copies;
    TAILQ_HEAD(, loan) loans;
    TAILQ_HEAD(, kept) kept;
    struct tombstones tombstones;
    struct step steps[SCHEDULER_MAX_DEPTH];
    uint64_t steps_launched;
    uint64_t steps_finished;
    int64_t step_finished_ns;
    struct pace pace;
    uint64_t pauses;
    uint64_t touches;
};

static inline void scheduler_act(const struct scheduler *scheduler, struct action action) {
    scheduler->config.act(scheduler->config.context, &action);
}

static inline void scheduler_report(const struct scheduler *scheduler, struct report report) {
    scheduler_act(scheduler, (struct action){.kind = ACTION_REPORT, .report = &report});
}

// ---- seq.c: a sequence's tokens ----

struct run *run_create(struct scheduler *scheduler, const struct run_request *request);
void run_release(struct run *run);
// `sibling` is another of the run, or NULL.
struct seq *seq_create(struct run *run, const struct run_sequence *sequence,
                       const struct seq *sibling);
void seq_destroy(struct seq *seq);
void seq_append(struct seq *seq, int32_t token);
void seq_read(const struct seq *seq, int32_t position, int32_t count, int32_t *tokens);
struct prefix_key seq_key(const struct seq *seq, int32_t tokens);
void seq_set_source(struct seq *seq, struct run_source source);
// How many tokens two sequences have in common, salt included.
int32_t seq_common(const struct seq *a, const struct seq *b);
// How many pages two chains have in common, at most `most`; -1 under different salts.
int32_t keys_common(const struct prefix_key *a, const struct prefix_key *b, int32_t most);
// The length at which it finishes.
int32_t seq_limit(const struct scheduler *scheduler, const struct seq *seq);
// The most tokens that it will consume here.
int32_t seq_last_position(const struct scheduler *scheduler, const struct seq *seq);
// The longest state that it could start from.
int32_t seq_reusable(const struct scheduler *scheduler, const struct seq *seq);
void seq_report(const struct scheduler *scheduler, const struct seq *seq, struct report report);

// ---- life.c: a sequence's stages ----

void seq_start(struct scheduler *scheduler, struct seq *seq, int32_t position);
void seq_finish(struct scheduler *scheduler, struct seq *seq, enum seq_finish finish);
void seq_fail(struct scheduler *scheduler, struct seq *seq, const struct error *error);
// Sets the goal of a sequence that has nothing left to consume here.
void seq_complete(struct scheduler *scheduler, struct seq *seq);
// Gives its slot to a new snapshot at `position`, and takes another. Returns the replica, filling
// and now its base, or NULL if there is no need or no room.
struct replica *seq_checkpoint(struct scheduler *scheduler, struct seq *seq);
// Moves every idle sequence to its goal. Returns whether any moved.
bool seqs_settle(struct scheduler *scheduler);

// ---- admit.c, planner.c, results.c ----

void seqs_admit(struct scheduler *scheduler);
void steps_launch(struct scheduler *scheduler);

// ---- snapshot.c ----

struct snapshot *snapshot_find(const struct scheduler *scheduler, const struct prefix_key *key);
// The longest that `seq` can start from. With `filling`, one that is not ready yet will do.
struct snapshot *snapshot_best(const struct scheduler *scheduler, const struct seq *seq,
                               bool filling);
// The replica in `tier` that has most of the chain's first `most` pages, and how many it has.
int32_t snapshot_shared_pages(const struct scheduler *scheduler, enum tier tier,
                              const struct prefix_key *keys, int32_t most,
                              const struct replica **holder);
// The snapshot of the sequence's first `position` tokens, made with no replica if there is none.
struct snapshot *snapshot_of(struct scheduler *scheduler, const struct seq *seq);
// Notes a use, which puts off its eviction.
void snapshot_touch(struct scheduler *scheduler, struct snapshot *snapshot);
void snapshot_announce(const struct scheduler *scheduler, const struct snapshot *snapshot,
                       enum report_kind kind, uint64_t session);
// Tells the coordinators if it has begun or ceased to be of use to their requests.
void snapshot_publish(const struct scheduler *scheduler, struct snapshot *snapshot);
// Takes holds of its own on the slot and the pages. It starts filling, with one user.
void replica_fill(struct scheduler *scheduler, struct replica *replica, int32_t slot,
                  const int32_t *pages);
void replica_set_ready(struct scheduler *scheduler, struct replica *replica, bool ready);
struct replica *replica_use(struct scheduler *scheduler, struct replica *replica);
void replica_leave(struct scheduler *scheduler, struct replica *replica); // NULL is ignored.
void replica_evict(struct scheduler *scheduler, struct replica *replica);
struct place replica_place(const struct replica *replica, int32_t first_page);

// ---- tiers.c ----

// Evicts until that much is free on the device. A `patient` caller is refused while what must go
// is still being copied to the host, and should ask again later.
bool tiers_make_room(struct scheduler *scheduler, struct tier_size need, bool patient);
// Starts to copy a snapshot back from the host, if there is room for it and `extra` more.
bool tiers_reload(struct scheduler *scheduler, struct snapshot *snapshot, struct tier_size extra);
bool tiers_offloading(const struct scheduler *scheduler);
// Copies the next victim to the host ahead of need, when the device is nearly full.
void tiers_write_back(struct scheduler *scheduler);
uint64_t copy_create(struct scheduler *scheduler, struct replica *from, struct replica *to);

// ---- pull.c, loan.c, kept.c. A time that comes back is the next deadline. ----

void pull_start(struct scheduler *scheduler, struct seq *seq, struct run_source source,
                bool prefetch);
void pulls_advance(struct scheduler *scheduler);
// Starts the prefetches that have been asked for. Returns the next deadline of any pull.
int64_t pulls_prefetch(struct scheduler *scheduler);
bool pull_digested(struct scheduler *scheduler, uint64_t job, uint64_t digest);
int64_t transfer_allowance_ns(const struct scheduler *scheduler, const struct pin_request *pin);

int64_t loans_advance(struct scheduler *scheduler);
void loan_digested(struct scheduler *scheduler, uint64_t job, uint64_t digest);

// Whether one more context may be kept. `replica` is NULL before it has been computed.
enum status kept_check(const struct scheduler *scheduler, const struct run_request *request,
                       const struct replica *replica, struct error *error);
void kept_add(struct scheduler *scheduler, struct run *run, struct replica *replica);
void kept_introduce(const struct scheduler *scheduler, uint64_t session);
// Turns the shortest context into ordinary cache. False if there is none.
bool kept_displace(struct scheduler *scheduler);
int64_t kept_advance(struct scheduler *scheduler);
