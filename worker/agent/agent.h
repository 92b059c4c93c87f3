// The scheduler as coordinators see it: commands in and events out, in the messages of
// proto/worker.proto. It is pure too, so the simulator runs it as it is.
#pragma once

#include "proto/worker.pb-c.h"
#include "worker/core/scheduler.h"

// One coordinator's command about a file, to be answered by agent_reply or agent_restore. A save
// comes straight after its ACTION_SAVE.
struct file_command {
    struct seq_name from;
    Deltad__Worker__ContextCommand__Verb verb;
    struct kept_name name;
    int64_t keep_ns;
    uint64_t stamp;
    int32_t most_tokens;
};

// None may call back into the agent. Arguments are borrowed.
struct agent_handlers {
    void (*act)(void *context, const struct action *action); // All but reports.
    void (*send)(void *context, uint64_t session, const Deltad__Worker__PackedEvents *events);
    void (*meet)(void *context, const char *address);
    void (*file)(void *context, const struct file_command *command); // NULL with no state folder.
};

struct agent_config {
    struct scheduler_config scheduler; // But for its callback.
    // What the scheduler's config does not say. Its strings and bytes must outlive the agent.
    Deltad__Worker__Hello hello;
    struct agent_handlers handlers;
    void *context;
};

struct agent;

struct agent *agent_create(const struct agent_config *config);
void agent_destroy(struct agent *agent);

// For completions and peers' requests.
struct scheduler *agent_scheduler(struct agent *agent);
const Deltad__Worker__Hello *agent_hello(const struct agent *agent);

// Returns the new coordinator's session.
uint64_t agent_attach(struct agent *agent, int64_t now_ns);
void agent_detach(struct agent *agent, uint64_t session);
void agent_command(struct agent *agent, uint64_t session, const Deltad__Worker__Commands *commands);

// `error` is NULL for success.
void agent_reply(struct agent *agent, struct seq_name to, const struct error *error,
                 Deltad__Worker__SavedContext **saved, size_t saved_count);

// Runs a request with a file for its source, and replies when it ends.
void agent_restore(struct agent *agent, struct seq_name to, struct run_request request);

// Advances the scheduler and sends what there is to say. Returns when to call again.
int64_t agent_advance(struct agent *agent, int64_t now_ns);

// Goes to every coordinator with the next advance.
void agent_tell_experts(struct agent *agent, Deltad__Worker__ExpertLoad *experts, int64_t now_ns);

void agent_drain(struct agent *agent);
bool agent_draining(const struct agent *agent);
// Whether it is draining and has nothing left to wait for.
bool agent_drained(const struct agent *agent, int64_t now_ns);
