// The worker's shell: it carries out the scheduler's actions with threads, gRPC and UCX. All of it
// belongs to the event loop's thread, but for the jobs given to couriers.
#pragma once

#include "common/id_map.h"
#include "worker/agent/agent.h"
#include "worker/core/lockstep.h"
#include "worker/net/net.h"
#include "worker/shell/courier.h"
#include "worker/shell/engine.h"
#include "worker/shell/health.h"

#define SHELL_LEND_PATH "/deltad.worker.Worker/Lend"

struct shell {
    const struct worker_options *options;
    struct engine engine;
    struct event_base *base;
    struct mailbox *mailbox;
    struct rpc *rpc;
    struct rpc_server *server;
    struct net *net;
    struct agent *agent;
    struct scheduler *scheduler;
    struct group *group;
    uint64_t group_id; // For coordinators.
    char *meeting_address;
    struct lockstep *lockstep;
    bool group_drained;
    struct event *wake;
    int64_t leave_ns; // When the grace period ends; 0 before it starts.
    bool stopping;    // No more work is started.
    bool signalled;
    Deltad__Worker__Finding findings[NET_MAX_FINDINGS];
    Deltad__Worker__Finding *finding_list[NET_MAX_FINDINGS];
    struct health *health; // NULL unless asked for.

    struct id_map sessions; // Coordinators' calls.
    struct steps *steps;
    struct tally *tally;
    struct mover *mover;
    struct peers *peers;
    struct id_map loans;
    struct id_map tasks;
    ProtobufCBinaryData blank_offers[LIMIT_GROUP_RANKS]; // Each stage's, with no ranges.
    struct store *store;                                 // NULL with no state folder.
};

// Serves until the worker has drained.
enum status shell_run(const struct worker_options *options, struct error *error);

// Has the scheduler advanced once the events at hand have been handled.
void shell_wake(struct shell *shell);

// For a device that has failed: nothing on it can be trusted, and coordinators recover the work.
_Noreturn void shell_die(const struct error *error);

// ---- sessions.c: coordinators' calls ----

void sessions_open(struct shell *shell);
void sessions_send(void *context, uint64_t session, const Deltad__Worker__PackedEvents *events);
void sessions_finish(struct shell *shell);

// ---- ranks.c: the group ----

// Before there are other threads.
void ranks_prepare_environment(const struct worker_options *options);
enum status ranks_open(struct shell *shell, struct error *error);
void ranks_tell(void *context, const struct note *note);
// Once no step runs. `cause` is NULL unless the worker failed to start.
void ranks_leave(struct shell *shell, const struct error *cause);
// After the engine, whose exchanges need the group.
void ranks_close(struct shell *shell);

// ---- steps.c: the executor's thread ----

void steps_open(struct shell *shell);
// Call after each advance. The thread blocks on a step only once the next has been launched.
void steps_advance(struct shell *shell);
// For a stage of a pipeline, in place of the lockstep. Takes the plan.
void steps_run_stage(struct shell *shell, struct plan *plan);
void steps_stop(struct shell *shell);

// ---- tally.c: the experts' load ----

void tally_open(struct shell *shell, struct courier *courier); // The executor's.
void tally_note_step(struct shell *shell);
void tally_close(struct shell *shell); // Once the courier has stopped.

// ---- tasks.c: digests, copies and gets, which may have several parts ----

struct outcome {
    struct error error;
    uint64_t digest;
    uint64_t bytes;
    const char *transport; // Static, or NULL.
};

// A get needs a manifest that is whole.
void tasks_start(struct shell *shell, const struct action *action,
                 const Deltad__Worker__Manifest *manifest);
// False if there is no such task.
bool tasks_finish_part(struct shell *shell, uint64_t job, const struct outcome *part);
void tasks_close(struct shell *shell);

// ---- pipeline.c: the other stages. Where there are none, nothing is sent. ----

void pipeline_launch(struct shell *shell, struct plan *plan);
// Returns how many stages will answer.
int32_t pipeline_share(struct shell *shell, const struct action *action,
                       const Deltad__Worker__Manifest *manifest);
void pipeline_cancel(struct shell *shell, uint64_t job);
void pipeline_meet(struct shell *shell, const Deltad__Worker__Manifest *manifest);
void pipeline_answer(struct shell *shell, uint64_t job, const struct outcome *outcome);
void pipeline_offer(struct shell *shell, ProtobufCBinaryData blank);
void pipeline_tell(void *context, const struct note *note);
// False if no stage could have sent it.
bool pipeline_hear(struct shell *shell, int32_t from, const void *data, size_t bytes);

// ---- holdings.c: manifests ----

void holdings_open(struct shell *shell); // Together with the other stages.
void holdings_close(struct shell *shell);
// For the net's thread, when this worker's address has changed.
void holdings_renew(void *shell);
void holdings_replace(struct shell *shell, int32_t rank, ProtobufCBinaryData blank);
void holdings_offer(const struct shell *shell, struct rpc_call *call, const struct place *place);
bool holdings_are_whole(const struct shell *shell, const Deltad__Worker__Manifest *manifest);
void holdings_prepare(struct shell *shell, const Deltad__Worker__Manifest *manifest);
// Reads this worker's layers. Returns the number of parts.
int32_t holdings_get(struct shell *shell, const struct action *action,
                     const Deltad__Worker__Manifest *manifest);

// ---- mover.c: digests, and copies between tiers ----

enum status mover_open(struct shell *shell, struct error *error);
void mover_digest(struct shell *shell, const struct action *action);
void mover_copy(struct shell *shell, const struct action *action);
void mover_close(struct shell *shell);

// ---- peers.c: pulling from other workers ----

void peers_open(struct shell *shell);
void peers_meet(struct shell *shell, const char *address);
void peers_act(struct shell *shell, const struct action *action);
void peers_disconnect(struct shell *shell); // Before rpc_destroy.
void peers_close(struct shell *shell);

// ---- lending.c: being pulled from ----

void lending_accept(void *context, struct rpc_call *call, const ProtobufCMessage *request);
void lending_act(struct shell *shell, const struct action *action);

// ---- store.c: saved contexts ----

enum status store_open(struct shell *shell, struct error *error);
void store_act(struct shell *shell, const struct action *action);
void store_command(void *context, const struct file_command *command);
void store_stop(struct shell *shell);
