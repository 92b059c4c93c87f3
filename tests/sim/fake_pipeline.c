// A simulated pipeline. Rank 0 has the scheduler and all the memory. Each of its steps waits for
// every stage in turn, so several are in flight, and a stage that freezes or dies holds them up.
#include "tests/sim/node_state.h"

struct passage {
    struct sim_group *group;
    int32_t stage;
    int64_t stage_ns;
};

static struct node *node_of(const struct passage *passage) {
    return passage->group->nodes[(passage->stage + 1) % passage->group->size];
}

static void finish(struct node *leader, int64_t started_ns) {
    struct plan *plan = leader->plans[leader->delivered++ % SCHEDULER_MAX_DEPTH];
    fake_device_run(leader, plan, leader->world->now_ns - MAX(started_ns, leader->finished_ns));
    leader->finished_ns = leader->world->now_ns;
    plan_free(plan);
    node_wake(leader);
}

static void enter(struct passage *passage);

static void leave(void *argument) {
    struct passage *passage = argument;
    struct node *leader = passage->group->nodes[0];
    if (++passage->stage < passage->group->size) {
        enter(passage);
    } else {
        finish(leader, leader->launches_ns[leader->delivered % SCHEDULER_MAX_DEPTH]);
    }
}

static void enter(struct passage *passage) {
    struct node *node = node_of(passage);
    int64_t now_ns = node->world->now_ns;
    node->busy_ns = MAX(MAX(node->busy_ns, now_ns), node->actor.thaw_ns) + passage->stage_ns;
    world_after(node->world, node->busy_ns - now_ns, &node->actor, leave, passage);
}

void fake_pipeline_launch(struct node *node, struct plan *plan) {
    for (int32_t i = 0; i < plan->row_count; i++) {
        if (plan->rows[i].tokens == NULL) {
            world_violate(node->world, "worker %d's first stage lacks a token", node->number);
        }
    }
    node->counts.deep_steps += node->sent - node->delivered >= 2;
    node->launches_ns[node->sent % SCHEDULER_MAX_DEPTH] = node->world->now_ns;
    node->plans[node->sent++ % SCHEDULER_MAX_DEPTH] = plan;
    struct passage passage = {node->group, 0, fake_device_step_ns(node, plan) / node->group->size};
    enter(world_copy(node->world, &passage, 1, sizeof passage));
}
