// A simulated coordinator: the real core and wire, with clients that check every token they get.
#pragma once

#include "tests/sim/oracle.h"
#include "tests/sim/world.h"

struct front_config {
    int32_t workers; // It dials the nodes numbered 1 to this.
    int32_t disaggregate_above_tokens;
    bool timed; // Measures the processor time of the core, the wire and the clients.
};

// The arrays must last as long as the world.
struct ask {
    const int32_t *prompt;
    int32_t prompt_tokens;
    int32_t choices;
    int32_t max_tokens;
    int32_t min_tokens;
    uint64_t seed;
    uint8_t salt;
    bool penalized;
    bool scores;
    bool keeps; // The prompt becomes a context.
    const int32_t *stop_tokens;
    int32_t stop_count;
};

enum outcome {
    OUTCOME_OPEN,
    OUTCOME_WHOLE,
    OUTCOME_FAILED,
    OUTCOME_ABANDONED, // Refused at the door, cancelled, or its coordinator died.
};

struct answer {
    struct reference reference;
    struct oracle_sampling sampling;
    bool finished;
};

struct client {
    struct front *front;
    uint64_t job;
    struct ask ask;
    enum outcome outcome;
    struct error error;
    struct answer *answers;
    struct reference scored;
    int32_t *history; // The prompt, then the first choice's tokens.
    int32_t history_tokens;
    struct front *deleter; // Of its context.
};

struct front_counts {
    int64_t tokens;
    int64_t batches;
    int64_t busy_ns;
    int64_t migrations;
    int64_t recoveries;
    int64_t transfers;
    int64_t prefetches;
    int64_t digest_failures;
};

struct front *front_start(struct world *world, struct front_config config);
void front_kill(struct front *front); // Again does nothing.
struct actor *front_actor(struct front *front);
struct front_counts front_counts(const struct front *front);
int32_t front_in_service(const struct front *front);
void front_cut(struct front *front, int32_t worker);

struct client *client_start(struct front *front, struct ask ask);
// Neither does anything to a request that has ended.
void client_cancel(struct client *client);
void client_stop_choice(struct client *client, int32_t choice);

// For a request that keeps a context.
bool client_context_is_held(const struct client *client);
bool client_context_is_known(const struct client *client, const struct front *front);
void client_delete_context(struct client *client, struct front *front);
