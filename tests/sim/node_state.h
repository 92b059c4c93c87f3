// What a simulated worker's files share.
#pragma once

#include <sys/queue.h>

#include "common/arith.h"
#include "tests/sim/node.h"
#include "tests/sim/oracle.h"
#include "worker/agent/agent.h"

struct memory {
    uint64_t *slots;
    uint32_t (*pages)[PAGE_TOKENS];
};

struct lane {
    struct oracle_sampling sampling;
    uint64_t counts;
    int32_t token;
};

struct node {
    struct world *world;
    struct actor actor;
    int32_t number;
    struct node_config config;
    struct node_counts counts;
    struct agent *agent; // NULL once dead.
    struct scheduler *scheduler;
    bool awake;
    int64_t alarm_ns;

    struct memory tiers[TIER_COUNT];
    struct lane *lanes;
    struct plan *plans[SCHEDULER_MAX_DEPTH];
    int32_t plan_count;
    int64_t step_ns; // Of the first of them.

    LIST_HEAD(, line) lines;
    struct id_map pulls;
    struct id_map loans;
    LIST_HEAD(, call) lendings;
};

void node_wake(struct node *node);
// A copy that outlives the action.
struct place node_keep_place(struct node *node, struct place place);

// fake_device.c
void fake_device_open(struct node *node);
void fake_device_close(struct node *node);
// As the next owner would, but at once.
void fake_device_spoil_free_memory(struct node *node);
void fake_device_act(struct node *node, const struct action *action);
uint64_t memory_digest(const struct node *node, const struct place *place);
void memory_copy(struct node *to_node, const struct place *to, const struct node *from_node,
                 const struct place *from);

// fake_peers.c
void fake_peers_act(struct node *node, const struct action *action);
void fake_peers_close(struct node *node);
